"""What a folder and a hub repository have in common."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.progress import Track
from layerswarm.common.system.files import is_device_name

log = logging.getLogger(__name__)

ADAPTER_FILE = "adapter_config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# Every file that the product reads of a model, beside its weights. A bundle's hash depends on the order.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "additional_chat_templates/tool_use.jinja",
)
_STRICT_FILE = "tokenizer.json"  # the tokenizers library reads it, and takes only standard JSON


@dataclass(frozen=True, slots=True)
class WeightFile:
    """One safetensors or GGUF file of a model: on this machine, on the hub, or both."""

    name: str
    size: int
    sha256: str
    path: Path | None = None  # where it lies on this machine
    url: str | None = None


class MissingWeightsError(LocalError):
    """The weights cannot be listed. A client does without."""


class HubError(LocalError):
    """The hub could not be asked or refused the token, which says nothing about the model."""


class Source(Protocol):
    """A place that holds a model's files."""

    name: str  # the label under which nodes offer the model
    location: str  # for messages

    def small_file(self, name: str) -> Path | None:
        """Return a local copy of a config or tokenizer file, if the model has it."""

    def refetch(self, name: str) -> bool:
        """Replace the local copy of a small file, if there is somewhere to fetch it from."""

    def file_names(self) -> list[str]:
        """List the model's files, as far as that is possible."""

    def weight_files(self, track: Track) -> list[WeightFile]: ...


def read_text(source: Source, name: str) -> str | None:
    path = source.small_file(name)
    if path is None:
        return None
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise LocalError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise LocalError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(
    source: Source, name: str, *, may_refetch: bool = True, parse: Callable[[str], dict[str, Any]] | None = None
) -> dict[str, Any] | None:
    text = read_text(source, name)
    if text is None:
        return None
    try:
        if parse is not None:
            return parse(text)
        return msgspec.json.decode(text, type=dict[str, Any]) if name == _STRICT_FILE else _parse_as_python(text)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        problem = f"{source.small_file(name)} is damaged: {error}."
    if not (may_refetch and source.refetch(name)):
        raise LocalError(f"{problem} Mend it, or copy or download it again.")
    log.warning("%s It was fetched again.", problem)
    return read_json(source, name, may_refetch=False, parse=parse)


def _parse_as_python(text: str) -> dict[str, Any]:
    """Read JSON as transformers does, with `Infinity` and `NaN`. A lone surrogate, which is no text, becomes ?."""
    encoded = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
    return msgspec.convert(json.loads(encoded, object_hook=_untag_float), dict[str, Any])


def _untag_float(members: dict[str, Any]) -> object:
    """transformers 5 writes such a number as {"__float__": "Infinity"}."""
    if len(members) == 1 and members.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(members["__float__"])
    return members


def weight_file_names(source: Source) -> list[str]:
    index = read_json(source, INDEX_FILE)
    if index is None:
        return [SINGLE_FILE]
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise LocalError(f"{source.small_file(INDEX_FILE)} is damaged: it has no weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or is_device_name(name):
            raise LocalError(f"{source.small_file(INDEX_FILE)} names '{printable(str(name))}', which is no file name.")
    return sorted(set(weight_map.values()))


def explain_adapter(location: str) -> str:
    """transformers applies a PEFT adapter that lies in a model's folder. layerswarm refuses the model."""
    return (
        f"{location} holds a PEFT adapter ({ADAPTER_FILE}), which is no model. Name its base model, and give this as "
        "--adapter to chat or gateway. Or merge the two with PEFT's merge_and_unload(), and serve the result. "
        "For the base model alone, use a copy without the adapter's files."
    )


def explain_missing(source: Source, name: str) -> str:
    """Say that a needed file is missing, and what to do about it."""

    def has(suffixes: Iterable[str]) -> bool:
        return any(file.endswith(tuple(suffixes)) for file in files)

    files = source.file_names()
    if ADAPTER_FILE in files:
        return explain_adapter(source.location)
    if not has([".safetensors"]) and has([".gguf"]):
        return f"{source.location} has only GGUF weights. To use those, give the .gguf file itself."
    if name == SINGLE_FILE and has([".bin", ".pt", ".pth", ".ckpt"]) and not has([".safetensors"]):
        return (
            f"{source.location} has only pickled weights, which layerswarm never loads because they can run code. "
            "Use a safetensors copy; transformers' save_pretrained writes one."
        )
    if name == "tokenizer.json" and "tiktoken.model" in files:
        return f"{source.location} has a tiktoken vocabulary and no {name}. Use a GGUF file of it, or add a {name}."
    return f"{source.location} has no {name}. layerswarm needs a whole Hugging Face checkpoint in safetensors format."
