"""What the one transformer needs to know about a model. A family is only a way to fill this in.

A spec is part of a model's fingerprint, without the fields that have their default. So a new field needs a default
that means what earlier releases did, and no field may be renamed.
"""

from typing import Literal

from msgspec import Struct

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]


class Rope(Struct, frozen=True, omit_defaults=True):
    theta: float
    dims: int  # how much of a head is rotated
    kind: Literal["default", "linear", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_context: int = 0
    slow_turns: float = 0.0  # llama3 and yarn divide frequencies that turn less often than this in that context,
    fast_turns: float = 0.0  # keep those that turn more often than this, and blend those between
    truncate: bool = True
    attention_factor: float | None = None  # scales cosine and sine; None takes the kind's own formula
    mscales: tuple[float, float] | None = None
    divisors: tuple[float, ...] = ()  # longrope's, one per frequency


class Experts(Struct, frozen=True, omit_defaults=True):
    count: int
    chosen: int
    width: int
    renormalised: bool  # the chosen experts' shares add up to one
    mxfp4: bool = False


class LayerSpec(Struct, frozen=True, omit_defaults=True):
    rope: Rope | None
    window: int = 0  # a token sees itself and the `window - 1` before it; 0 is no limit
    experts: Experts | None = None


class ModelSpec(Struct, frozen=True, omit_defaults=True):
    family: str
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    context: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    tied_head: bool
    activation: Activation = "silu"
    gated: bool = True
    score_divisor_squared: float | None = None  # None means `head_dim`
    layer_norm: bool = False  # norms subtract the mean and add a bias
    norm_offset: float = 0.0  # added to every norm weight
    qk_norm: bool = False
    output_norms: bool = False  # attention and MLP outputs are normed before they join the residual
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False  # on the router and experts too
    sinks: bool = False
    scaled_embedding: bool = False
    learned_positions: bool = False
    logit_cap: float = 0.0

    @property
    def layer_count(self) -> int:
        return len(self.layers)
