"""Typed reading of a `config.json`, which remembers the keys that nobody asked for."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec

from layerswarm.common.errors import LocalError, printable

log = logging.getLogger(__name__)

T = TypeVar("T")

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]  # float32 must hold it


def warn_of_unknown_keys(file: str, keys: Sequence[str]) -> None:
    if keys:
        log.warning(
            "%s has keys that layerswarm does not know and does not apply: %s. "
            "If one of them changes the model's maths, the answers will be wrong.",
            file,
            printable(", ".join(keys)),
        )


def _is_finite(value: object) -> bool:
    """A section is not looked into, since only the keys that are read matter."""
    numbers = value if isinstance(value, list) else [value]
    return all(math.isfinite(number) for number in numbers if isinstance(number, float))


class Config:
    """The keys of a `config.json`, or of a section of it. A key that is null counts as missing, except to `has`."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()
        self._sections: dict[str, Config] = {}

    def has(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: Any, default: T) -> Any | T:
        self._read.add(key)
        if self._values.get(key) is None:
            return default
        if kind is not Any and not _is_finite(self._values[key]):
            self.refuse(key, "only finite numbers")
        try:
            return msgspec.convert(self._values[key], kind)
        except msgspec.ValidationError as error:
            raise LocalError(f"config.json has a wrong value for {self._prefix}{key}: {error}.") from None

    def _required(self, key: str, kind: Any, default: object) -> Any:
        value = self.get(key, kind, default)
        if value is None:
            raise LocalError(f"config.json lacks {self._prefix}{key}.")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._required(key, Size, default))

    def count(self, key: str, default: int) -> int:
        """Read a size that may be 0."""
        return int(self.get(key, Count, default))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._required(key, _Positive, default))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, bool, default))

    def section(self, key: str) -> "Config":
        if key not in self._sections:
            self._sections[key] = Config(self.get(key, dict[str, Any], {}), f"{self._prefix}{key}.")
        return self._sections[key]

    def require(self, key: str, supported: object) -> None:
        """Refuse any value but the one that the engine implements."""
        if self.get(key, Any, supported) != supported:
            self.refuse(key, f"only {msgspec.json.encode(supported).decode()}")

    def refuse(self, key: str, supported: str) -> NoReturn:
        value = printable(json.dumps(self._values.get(key), ensure_ascii=False, separators=(",", ":")), 80)
        raise LocalError(
            f"config.json sets {self._prefix}{key} to {value}, but layerswarm supports {supported}. "
            "Choose another model; docs/models.md lists those that work."
        )

    def overrule(self, key: str, value: object) -> None:
        """Take this value whatever the file says, as transformers does for some keys."""
        self._values = {**self._values, key: value}

    def pass_over(self, *keys: str) -> None:
        self._read.update(keys)

    def unread_keys(self) -> list[str]:
        keys = [
            self._prefix + key for key, value in self._values.items() if key not in self._read and value is not None
        ]
        for section in self._sections.values():
            keys += section.unread_keys()
        return keys
