"""`adapter_config.json`: the settings that change what an adapter computes, and the refusal of those we lack."""

import json
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec

from layerswarm.common.errors import LocalError, printable
from layerswarm.model.families.long_context import LONG_SUFFIX
from layerswarm.model.sources.hub_names import HubName
from layerswarm.model.sources.source import ADAPTER_FILE
from layerswarm.protocol.attachments import MAX_RANK

log = logging.getLogger(__name__)

T = TypeVar("T")

_Rank = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANK)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_MERGE = "Merge it into its base model with PEFT's merge_and_unload(), and serve that."

# With any of these, PEFT computes more than a low-rank update of linear layers.
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora")  # other initializations change it
# These concern training and bookkeeping, or say which modules have weights, which the weights' names say too.
_HARMLESS = frozenset(
    {"auto_mapping", "inference_mode", "peft_version", "revision", "task_type", "lora_dropout", "fan_in_fan_out"}
    | {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"megatron_config", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"}
    | {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"}
)
# What republishers add to a model's name.
_PACKAGING = re.compile(r"^meta-|([-_.](unsloth|bnb|[48]bit|gguf|i1|awq|gptq|int[48]|fp8|bf16|fp16|hf|dynamic))+$")


class _Known(msgspec.Struct):
    peft_type: str
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    base_model_name_or_path: str | None = None
    bias: str = "none"
    init_lora_weights: bool | str | None = True


@dataclass(frozen=True)
class LoraConfig:
    """The rank and the scale of each adapted module. The patterns are regular expressions, as in PEFT."""

    rank: int
    alpha: float
    base: str = ""  # the model that it was trained on, if it says
    is_rank_stabilized: bool = False
    ranks: Mapping[str, int] = field(default_factory=dict)
    alphas: Mapping[str, float] = field(default_factory=dict)

    def rank_of(self, module: str) -> int:
        return _by_pattern(self.ranks, module, self.rank)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _by_pattern(self.alphas, module, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def _expression(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


def _by_pattern(patterns: Mapping[str, T], module: str, default: T) -> T:
    return next((value for pattern, value in patterns.items() if _expression(pattern).match(module)), default)


def read_config(values: Mapping[str, Any], adapter: str) -> LoraConfig:
    """`adapter` names it in messages."""
    if values.get("peft_type", "LORA") != "LORA":
        raise _unsupported(values, "peft_type", adapter)
    try:
        known = msgspec.convert(values, _Known)
        for pattern in (*(known.rank_pattern or ()), *(known.alpha_pattern or ())):
            _expression(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise LocalError(f"{ADAPTER_FILE} of {adapter} is not valid: {printable(str(error))}.") from None
    lacking = [key for key in _UNSUPPORTED if values.get(key)]
    if known.bias != "none":
        lacking.append("bias")
    if known.init_lora_weights not in _KEEP_THE_BASE:
        lacking.append("init_lora_weights")
    if lacking:
        raise _unsupported(values, lacking[0], adapter)
    unknown = [key for key, value in values.items() if value and key not in (*_HARMLESS, *_Known.__struct_fields__)]
    if unknown:
        log.warning(
            "%s has keys that layerswarm does not know and does not apply: %s. "
            "If one of them changes the adapter's maths, the answers will be wrong.",
            ADAPTER_FILE,
            printable(", ".join(unknown)),
        )
    return LoraConfig(
        rank=known.r,
        alpha=known.lora_alpha,
        base=known.base_model_name_or_path or "",
        is_rank_stabilized=bool(known.use_rslora),
        ranks=known.rank_pattern or {},
        alphas=known.alpha_pattern or {},
    )


def _unsupported(values: Mapping[str, Any], key: str, adapter: str) -> LocalError:
    value = printable(json.dumps(values[key], ensure_ascii=False), 80)
    advice = "Only LoRA is." if key == "peft_type" else _MERGE
    return LocalError(f"The adapter {adapter} sets {key} to {value}, which is not supported. {advice}")


def _model_name(name: str) -> str:
    """Return what is left without the owner, the revision and the format."""
    last_part = re.split(r"[/\\]", re.sub(r"[@:][^/\\]*$", "", name).rstrip("/\\"))[-1]
    return _PACKAGING.sub("", last_part.lower())


def _is_hub_name(name: str) -> bool:
    parsed = HubName.parse(name)
    return parsed is not None and "/" in parsed.repository


def names_base(config: LoraConfig, model: str) -> bool:
    """Some republishers put the first owner into the name, as in `bartowski/Qwen_Qwen3-8B-GGUF`."""
    spellings = (_model_name(config.base), _model_name(config.base.replace("/", "_")))
    return bool(config.base) and _model_name(model.removesuffix(LONG_SUFFIX)) in spellings


def check_base(config: LoraConfig, adapter: str, model: str) -> None:
    """Refuse an adapter for another model of the hub. A folder can have any name, so that earns only a warning."""
    if not config.base or names_base(config, model):
        return
    mismatch = f"The adapter {adapter} was made for {printable(config.base, 200)}, not for {model}."
    if _is_hub_name(config.base) and _is_hub_name(model):
        raise LocalError(f"{mismatch} If they are the same, change base_model_name_or_path in its {ADAPTER_FILE}.")
    log.warning("%s If those differ, its answers will be poor.", mismatch)
