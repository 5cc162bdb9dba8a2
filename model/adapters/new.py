"""An adapter that changes nothing yet, as PEFT would begin one for the same model."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from layerswarm.common.errors import LocalError, printable
from layerswarm.model.adapters.config import LoraConfig
from layerswarm.model.adapters.lora import DOWN, PEFT_PREFIX, UP, Lora
from layerswarm.model.adapters.targets import Target, targets_of
from layerswarm.model.checkpoint import Checkpoint
from layerswarm.model.families.registry import FAMILIES
from layerswarm.model.formats import is_routed
from layerswarm.model.sources.source import read_json

_WRAPPED = "model.language_model.layers"


def _is_trainable(target: Target) -> bool:
    """Routed experts would make an adapter huge, an indexer has no gradient, and gates are better left alone."""
    role = target.runs[0].role
    is_gate = role in ("router", "shared_gate") or "_mix_" in role
    return not is_routed(role) and not is_gate and not role.startswith(("index_", "ngram_"))


def _layers_path(checkpoint: Checkpoint) -> str:
    """Return where transformers' model for text keeps its layers. For Qwen3.5 that one has no vision tower."""
    if checkpoint.spec.family == "gpt2":
        return "transformer.h"
    config = {} if checkpoint.header else read_json(checkpoint.source, "config.json") or {}
    is_wrapped = "text_config" in config and not checkpoint.spec.family.startswith("qwen")
    return _WRAPPED if is_wrapped else "model.layers"


def _choose_targets(checkpoint: Checkpoint, modules: Collection[str]) -> dict[tuple[int, str], Target]:
    spec = checkpoint.spec
    trainable = {
        (index, name): target
        for index in range(spec.layer_count)
        for name, target in targets_of(spec, index).items()
        if _is_trainable(target)
    }
    known = dict.fromkeys(name.rpartition(".")[2] for _, name in trainable)
    for module in modules:
        if module not in known:
            raise LocalError(f"This model has no module {printable(module, 80)} to train. It has {', '.join(known)}.")
    return {key: each for key, each in trainable.items() if not modules or key[1].rpartition(".")[2] in modules}


def new_adapter(
    checkpoint: Checkpoint, rank: int, alpha: float, modules: Collection[str], seed: int
) -> tuple[Lora, dict[str, Any]]:
    """Return it with its `adapter_config.json`. Without `modules`, it has all that can be trained."""
    path = _layers_path(checkpoint)
    rng = np.random.default_rng(seed)
    tensors = {}
    names = set()
    for (index, name), target in _choose_targets(checkpoint, modules).items():
        whole_name = f"{path}.{index}.{name}"
        bound = 1 / math.sqrt(target.inputs)
        tensors[PEFT_PREFIX + whole_name + DOWN] = rng.uniform(-bound, bound, (rank, target.inputs)).astype(np.float32)
        tensors[PEFT_PREFIX + whole_name + UP] = np.zeros((target.outputs, rank), np.float32)
        names.add(whole_name if path == _WRAPPED else name)  # a vision tower has modules of the same names
    base = checkpoint.source.name
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.partition("@")[0],
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": FAMILIES[checkpoint.spec.family].transposed,
        "target_modules": sorted(names),
    }
    return Lora("in training", LoraConfig(rank, alpha, base), tensors, checkpoint.spec), config
