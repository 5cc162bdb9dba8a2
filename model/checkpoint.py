"""A model as a user names it, with its spec and fingerprint."""

import hashlib
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from layerswarm.common.errors import LocalError, explaining_os_errors, printable
from layerswarm.common.progress import Track, track_silently
from layerswarm.model.bundle.source import is_bundle_folder, open_bundle
from layerswarm.model.families.config import warn_of_unknown_keys
from layerswarm.model.families.long_context import LONG_SUFFIX, with_long_context
from layerswarm.model.families.quantization import is_fp8
from layerswarm.model.families.registry import read_spec
from layerswarm.model.fingerprint import config_key
from layerswarm.model.gguf import architectures
from layerswarm.model.gguf.header import Header
from layerswarm.model.gguf.local import LocalGguf, find_in_folder, is_gguf_file
from layerswarm.model.gguf.names import holds_only_gguf, is_gguf_name
from layerswarm.model.gguf.source import GgufSource
from layerswarm.model.sources.folder import Folder
from layerswarm.model.sources.hub_names import HUB_NAME as HUB_NAME
from layerswarm.model.sources.hub_names import HubName, explain_web_address
from layerswarm.model.sources.source import (
    ADAPTER_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    HubError,
    Source,
    WeightFile,
    explain_adapter,
    explain_missing,
    read_json,
)
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import Fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """An opened model: what its small files say, and the source from which its weights can be had."""

    source: Source
    spec: ModelSpec
    config_key: str  # the first part of the fingerprint
    end_ids: frozenset[int]  # as far as the configs name them
    header: Header | None = None  # of a GGUF model

    def weights(self, track: Track = track_silently) -> tuple[Fingerprint, list[WeightFile]]:
        files = self.source.weight_files(track)
        joined = "".join(sorted(file.sha256 for file in files))
        return Fingerprint(self.config_key, hashlib.sha256(joined.encode()).hexdigest()), files


@explaining_os_errors()
def open_checkpoint(model: str | os.PathLike[str], cache: Path) -> Checkpoint:
    """Read a model's small files or GGUF header, from disk or the hub. No weights are read or fetched."""
    source, is_long = _open_as_chosen(os.fspath(model), cache)
    if isinstance(source, GgufSource):
        return _open_gguf(source, is_long)
    config = _read_config(source)
    spec, unknown_keys = _read_spec(config, is_long)
    warn_of_unknown_keys("config.json", unknown_keys)
    key = config_key(spec, _required_json(source, "tokenizer.json"))
    configs = [config, config.get("text_config") or {}, read_json(source, "generation_config.json") or {}]
    return Checkpoint(source, spec, key, _end_ids(configs))


def _open_as_chosen(model: str, cache: Path) -> tuple[Source, bool]:
    """Return the source, and whether the long context is asked for."""
    plain, suffix = split_long_suffix(model)
    source = open_source(plain, cache)
    source.name += suffix  # nodes offer this name, and a client that opens it gets the same spec
    return source, bool(suffix)


def split_long_suffix(model: str) -> tuple[str, str]:
    """Return a model without `+long`, and that suffix or nothing. A path that exists is taken as it is."""
    if model.endswith(LONG_SUFFIX) and not os.path.exists(os.path.expanduser(model)):
        return model.removesuffix(LONG_SUFFIX), LONG_SUFFIX
    return model, ""


def _read_spec(config: dict[str, Any], is_long: bool) -> tuple[ModelSpec, list[str]]:
    spec, unknown_keys = read_spec(config)
    return with_long_context(spec, config) if is_long else spec, unknown_keys


def _open_gguf(source: GgufSource, is_long: bool) -> Checkpoint:
    spec = architectures.read_spec(source.header, source.read_tensor, is_long)
    key = config_key(spec, source.vocabulary.identity())
    return Checkpoint(source, spec, key, _end_ids([_required_json(source, "generation_config.json")]), source.header)


def _end_ids(configs: Iterable[dict[str, Any]]) -> frozenset[int]:
    end_ids = []
    for each in configs:
        named = each.get("eos_token_id")
        tokens = named if isinstance(named, list) else [named]
        end_ids += [token for token in tokens if isinstance(token, int)]
    return frozenset(end_ids)


class Layout(NamedTuple):
    """What is known of a model's weights before any are looked at."""

    spec: ModelSpec
    header: Header | None = None  # of a GGUF model
    is_fp8: bool = False


def open_spec(model: str | os.PathLike[str], cache: Path) -> ModelSpec:
    """Read only the config."""
    return open_layout(model, cache).spec


@explaining_os_errors()
def open_layout(model: str | os.PathLike[str], cache: Path) -> Layout:
    """Read only the config, or a GGUF model's header, which also has the size of each tensor."""
    source, is_long = _open_as_chosen(os.fspath(model), cache)
    if isinstance(source, GgufSource):
        return Layout(architectures.read_spec(source.header, source.read_tensor, is_long), source.header)
    config = _read_config(source)
    return Layout(_read_spec(config, is_long)[0], is_fp8=is_fp8(config))


def _read_config(source: Source) -> dict[str, Any]:
    """Refuse a model for which transformers would load other weights than we do."""
    if source.small_file(ADAPTER_FILE) is not None:
        raise LocalError(explain_adapter(source.location))
    config = _required_json(source, "config.json")
    named = config.get("transformers_weights")
    if named is not None and named != (INDEX_FILE if source.small_file(INDEX_FILE) else SINGLE_FILE):
        raise LocalError(
            f"config.json sets transformers_weights to '{printable(str(named), 80)}', but layerswarm reads only "
            f"{SINGLE_FILE}, or else {INDEX_FILE}. Give the weights that name, and remove the key."
        )
    return config


def _required_json(source: Source, name: str) -> dict[str, Any]:
    content = read_json(source, name)
    if content is None:
        raise LocalError(explain_missing(source, name))
    return content


def open_source(model: str, cache: Path) -> Source:
    """A path that exists comes before a name on the hub, and safetensors before GGUF unless a file is named."""
    path = os.path.expanduser(model)
    shown = printable(model)
    if os.path.isdir(path):
        return _in_folder(Path(path), cache)
    if os.path.isfile(path):
        if not is_gguf_file(Path(path)):
            raise LocalError(
                f"{shown} is a file. Give the folder that holds config.json and safetensors weights, or a GGUF file."
            )
        return GgufSource(LocalGguf(Path(path), cache), cache)
    advice = explain_web_address(model)
    if advice is not None:
        raise LocalError(advice)
    name = HubName.parse(model)
    if is_gguf_name(model) and not _can_be_on_hub(name):
        raise LocalError(f"There is no file {shown}. For a file on the hub, give OWNER/REPO:QUANTIZATION.")
    if name is None:
        raise LocalError(
            f"'{shown}' is neither a folder nor a model name such as HuggingFaceTB/SmolLM2-135M-Instruct. "
            "A GGUF model is FILE.gguf or OWNER/REPO:QUANTIZATION."
        )
    return _on_hub(name, cache)


def _can_be_on_hub(name: HubName | None) -> bool:
    """Some repositories' names end in `.gguf`, and `models/x.gguf` looks like one."""
    if name is None or "/" not in name.repository:
        return False
    return name.quantization is not None or not os.path.isdir(name.repository.partition("/")[0])


def _in_folder(path: Path, cache: Path) -> Source:
    if is_bundle_folder(path):
        return open_bundle(path.resolve(), cache)
    folder = Folder(path, cache)
    serves_a_client = folder.small_file("config.json") and folder.small_file("tokenizer.json")
    if holds_only_gguf(folder.file_names()) and not serves_a_client:
        return GgufSource(LocalGguf(find_in_folder(path), cache), cache)
    return folder


def _on_hub(name: HubName, cache: Path) -> Source:
    """What is cached says which kind to try first, so that a model opens without the hub in one short wait."""
    # These are slow to import, and a model on disk does not need them.
    from layerswarm.model.gguf.hub import is_cached_as_gguf, open_on_hub
    from layerswarm.model.sources.hub import HubModel, NoConfigError

    if name.quantization is None and not is_cached_as_gguf(name, cache):
        try:
            source = HubModel(str(name), cache)
            if not holds_only_gguf(source.file_names()):
                return source
        except NoConfigError as error:
            if not holds_only_gguf(error.files):
                raise
    files = open_on_hub(name, cache)
    return HubModel(str(name), cache) if files is None else GgufSource(files, cache)


def explain_not_on_hub(names: Iterable[str]) -> str:
    return (
        f"The swarm serves {', '.join(printable(name, 100) for name in names)}, whose tokenizer the hub does not give. "
        "Give --model FOLDER; the folder needs the model's config and tokenizer, but no weights. "
        "For a GGUF model, give its file or OWNER/REPO:QUANTIZATION."
    )


def is_on_hub(name: str, config_key: str, cache: Path) -> bool:
    """Say whether a name that a peer gave is a hub model with this config and tokenizer. It is never used as a path."""
    try:
        plain = name.removesuffix(LONG_SUFFIX)
        hub_like = HubName.parse(plain) is not None and not os.path.exists(plain) and not os.path.exists(name)
        return hub_like and open_checkpoint(name, cache).config_key == config_key
    except HubError as error:
        log.warning("%s", error)
        return False
    except LocalError:
        return False
