"""Typed reading of a GGUF's hyperparameters, which remembers the keys that nobody asked for."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import msgspec
import numpy as np

from layerswarm.common.errors import LocalError, printable
from layerswarm.model.families.config import Count, Size
from layerswarm.model.gguf.header import Header
from layerswarm.protocol.messages import MAX_LAYERS

ReadTensor = Callable[[str], bytes]

_Number = Annotated[float, msgspec.Meta(ge=0, lt=1e38)]
_MAX_FACTORS = 4096


class Hyperparameters:
    """The keys of one architecture, without its name in front, and what the tensors add to them."""

    def __init__(self, header: Header, architecture: str, read_tensor: ReadTensor) -> None:
        self.tensors = header.tensors
        self.used_tensors: set[str] = set()
        self._prefix = f"{architecture}."
        self._metadata = header.metadata
        self._read_tensor = read_tensor
        self._read: set[str] = set()
        self.block_count = self.size("block_count")
        # Layers that predict further tokens follow the last, and are left out.
        self.layer_count = self.block_count - self.count("nextn_predict_layers")
        if self.block_count > MAX_LAYERS or self.layer_count < 1:
            self.refuse("block_count", f"1 to {MAX_LAYERS} layers")

    def has(self, key: str) -> bool:
        return self._prefix + key in self._metadata

    def get(self, key: str, kind: Any, default: object = None) -> Any:
        """Without a default, the key is required."""
        name = self._prefix + key
        self._read.add(name)
        if name not in self._metadata:
            if default is None:
                raise LocalError(f"The GGUF file lacks the key {name}.")
            return default
        try:
            return msgspec.convert(self._metadata[name], kind)
        except msgspec.ValidationError as error:
            raise LocalError(f"The GGUF file has a wrong value for {name}: {error}.") from None

    def size(self, key: str, default: int | None = None) -> int:
        return int(self.get(key, Size, default))

    def count(self, key: str) -> int:
        return int(self.get(key, Count, 0))

    def number(self, key: str, default: float | None = None) -> float:
        """Return the shortest decimal that the stored float32 stands for, which is what the config had."""
        return float(str(np.float32(self.get(key, _Number, default))))

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """Read a key that has one value for all layers, or one for each."""
        found = self.get(key, Count | list[Count | bool], default)
        if not isinstance(found, list):
            return [found] * self.layer_count
        if len(found) not in (self.layer_count, self.block_count):
            self.refuse(key, "only one value for each layer")
        return [int(value) for value in found[: self.layer_count]]

    def shared_size(self, key: str, default: int | None = None) -> int:
        """Read a key that could differ by layer, and must not."""
        first, *others = self.per_layer(key, default)
        if not first or any(other != first for other in others):
            self.refuse(key, "only one size for all layers")
        return first

    def limit(self, key: str, most: int) -> None:
        if max(self.per_layer(key, 0)) > most:
            self.refuse(key, f"at most {most}")

    def require(self, key: str, supported: object) -> None:
        if self.get(key, Any, supported) != supported:
            self.refuse(key, f"only {supported}")

    def refuse(self, key: str, supported: str) -> NoReturn:
        value = printable(str(self._metadata.get(self._prefix + key)), 80)
        raise LocalError(
            f"The GGUF file sets {self._prefix}{key} to {value}, but layerswarm supports {supported}. "
            "Choose another model; docs/gguf.md lists those that work."
        )

    def pass_over(self, *keys: str) -> None:
        self._read.update(self._prefix + key for key in keys)

    def unread_keys(self) -> list[str]:
        return [key for key in self._metadata if key.startswith(self._prefix) and key not in self._read]

    def in_layers(self, tensor: str) -> bool:
        """Say whether any layer has this tensor."""
        return any(f"blk.{index}.{tensor}" in self.tensors for index in range(self.layer_count))

    def factors(self, tensor: str, count: int) -> list[float]:
        """Read a tensor that has one factor for each of RoPE's frequencies."""
        span = self.tensors.get(tensor)
        if span is None or (span.dtype, span.shape) != ("F32", (count,)) or count > _MAX_FACTORS:
            raise LocalError(f"The GGUF file needs a tensor {tensor} of {count} F32 values.")
        self.used_tensors.add(tensor)
        values = [float(str(value)) for value in np.frombuffer(self._read_tensor(tensor), "<f4")]
        if not all(0 < value < math.inf for value in values):
            raise LocalError(f"The GGUF file is damaged: {tensor} holds values that are not positive numbers.")
        return values
