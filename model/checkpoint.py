"""A model as a user names it, with its spec and fingerprint."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerswarm.common.errors import LocalError, explaining_os_errors, printable
from layerswarm.common.progress import Track, track_silently
from layerswarm.model.adapters import ADAPTER_FILE, explain_adapter
from layerswarm.model.families.registry import read_spec
from layerswarm.model.fingerprint import config_key
from layerswarm.model.sources.folder import Folder
from layerswarm.model.sources.source import (
    INDEX_FILE,
    SINGLE_FILE,
    HubError,
    Source,
    WeightFile,
    explain_missing,
    read_json,
)
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import Fingerprint

log = logging.getLogger(__name__)

HUB_NAME = re.compile(r"(?!.*(?:--|\.\.))(?:\w[\w.-]{0,95}/)?\w(?:[\w.-]{0,94}\w)?(?:@\w[\w./-]*)?", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    """An opened model: what its small files say, and the source from which its weights can be had."""

    source: Source
    spec: ModelSpec
    config_key: str  # the first part of the fingerprint
    end_ids: frozenset[int]  # as far as the configs name them

    def weights(self, track: Track = track_silently) -> tuple[Fingerprint, list[WeightFile]]:
        files = self.source.weight_files(track)
        joined = "".join(sorted(file.sha256 for file in files))
        return Fingerprint(self.config_key, hashlib.sha256(joined.encode()).hexdigest()), files


@explaining_os_errors()
def open_checkpoint(model: str | os.PathLike[str], cache: Path) -> Checkpoint:
    """Read a model's small files, from a folder or the hub. No weights are read or fetched."""
    source = _source(os.fspath(model), cache)
    config = _read_config(source)
    spec, unknown_keys = read_spec(config)
    if unknown_keys:
        log.warning(
            "config.json has keys that layerswarm does not know and does not apply: %s. "
            "If one of them changes the model's maths, the answers will be wrong.",
            printable(", ".join(unknown_keys)),
        )
    key = config_key(spec, _required_json(source, "tokenizer.json"))
    configs = [config, config.get("text_config") or {}, read_json(source, "generation_config.json") or {}]
    end_ids = []
    for each in configs:
        named = each.get("eos_token_id")
        tokens = named if isinstance(named, list) else [named]
        end_ids += [token for token in tokens if isinstance(token, int)]
    return Checkpoint(source, spec, key, frozenset(end_ids))


@explaining_os_errors()
def open_spec(model: str | os.PathLike[str], cache: Path) -> ModelSpec:
    """Read only the config."""
    return read_spec(_read_config(_source(os.fspath(model), cache)))[0]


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


def _source(model: str, cache: Path) -> Source:
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Folder(Path(path), cache)
    shown = printable(model)
    if os.path.isfile(path):
        kind = "a GGUF file, which layerswarm cannot read" if model.endswith(".gguf") else "a file"
        raise LocalError(f"{shown} is {kind}. Give the folder that holds config.json and safetensors weights.")
    url = re.match(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+(?:/(?!(?:tree|blob)/)[\w.-]+)?)", model)
    if url:
        alternative = "" if "/" in url[1] else " or OWNER/NAME"
        raise LocalError(f"Give the model's name, not its web address: {url[1]}{alternative}")
    if not HUB_NAME.fullmatch(model):
        raise LocalError(f"'{shown}' is neither a folder nor a model name such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    from layerswarm.model.sources.hub import HubModel  # slow to import, and a folder does not need it

    return HubModel(model, cache)


def explain_not_on_hub(names: Iterable[str]) -> str:
    return (
        f"The swarm serves {', '.join(printable(name, 100) for name in names)}, whose tokenizer the hub does not give. "
        "Give --model FOLDER; the folder needs the model's config and tokenizer, but no weights."
    )


def is_on_hub(name: str, config_key: str, cache: Path) -> bool:
    """Say whether a name that a peer gave is a hub model with this config and tokenizer. It is never used as a path."""
    try:
        hub_like = HUB_NAME.fullmatch(name) and not os.path.exists(name)
        return bool(hub_like) and open_checkpoint(name, cache).config_key == config_key
    except HubError as error:
        log.warning("%s", error)
        return False
    except LocalError:
        return False
