"""Rotary position settings, from either generation of config keys."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.model.families.config import Config
from layerswarm.model.spec import Rope

_KINDS = {kind: kind for kind in ("default", "linear", "llama3", "yarn", "longrope", "proportional")}
_Positive = Annotated[float, Meta(gt=0)]


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling", Any, None) else "rope_parameters")


def require_rope_section(config: Config) -> None:
    """For a family whose default in transformers is a scaled RoPE."""
    if not config.get("rope_scaling", Any, None) and not config.get("rope_parameters", Any, None):
        raise LocalError("config.json lacks rope_parameters.")


def read_rope(
    config: Config,
    section: Config,
    head_dim: int,
    context: int,
    theta: float,
    aliases: dict[str, str] | None = None,
    rotated_share: float = 1.0,
) -> Rope:
    """`theta` and `rotated_share` apply if the config names none. `aliases` holds a family's own names for kinds."""
    share = section.number("partial_rotary_factor", config.number("partial_rotary_factor", rotated_share))
    rope = Rope(section.number("rope_theta", theta), int(head_dim * share))
    if rope.dims % 2 or not 0 < rope.dims <= head_dim:
        raise LocalError(f"config.json asks to rotate {rope.dims} values of a head of {head_dim}, which is impossible.")
    named = section.get("rope_type", str, section.get("type", str, "default"))
    kind = (_KINDS | (aliases or {})).get(named)
    key = "original_max_position_embeddings"
    original = config.size(key, section.size(key, context))
    match kind:
        case "default":
            return rope
        case "linear":
            return replace(rope, kind=kind, factor=section.number("factor"))
        case "proportional":  # frequencies and pairs are those of the whole head
            whole = Rope(rope.theta, head_dim, still_pairs=(head_dim - rope.dims) // 2)
            factor = section.number("factor", 1.0)
            return whole if factor == 1 else replace(whole, kind="linear", factor=factor)
        case "llama3":
            slow = section.number("low_freq_factor")
            fast = section.number("high_freq_factor")
            rope = replace(rope, factor=section.number("factor"), slow_turns=slow, fast_turns=fast)
            return replace(rope, kind=kind, original_context=original)
        case "yarn":
            mscales = section.get("mscale", float, 0.0), section.get("mscale_all_dim", float, 0.0)
            rope = replace(
                rope,
                slow_turns=section.number("beta_slow", 1.0),
                fast_turns=section.number("beta_fast", 32.0),
                truncate=section.flag("truncate", True),
                mscales=mscales if all(mscales) else None,
            )
        case "longrope":
            section.pass_over("long_factor")  # only a model that is opened for its long context has it
            rope = replace(rope, divisors=section.get("short_factor", tuple[_Positive, ...], ()))
            if len(rope.divisors) != rope.dims // 2:
                raise LocalError(f"config.json needs {rope.dims // 2} values in its RoPE short_factor.")
        case _:
            section.refuse("rope_type" if section.has("rope_type") else "type", f"the RoPE kinds {', '.join(_KINDS)}")
    return replace(
        rope,
        kind=kind,
        original_context=original,
        factor=section.number("factor", context / original),
        attention_factor=section.get("attention_factor", _Positive, None),
    )
