"""The one transformer. Families differ only in their `ModelSpec`, and backends only in their operations."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from layerswarm.engine.weights.packing import Matrix
from layerswarm.engine.weights.units import Unit, Weights
from layerswarm.model.layout import layer_unit
from layerswarm.model.spec import Activation, Experts, ModelSpec, Rope
from layerswarm.protocol.tensors import Floats, from_bf16, to_bf16

X = TypeVar("X")  # [tokens, width] float32
C = TypeVar("C")  # the experts that each token chose


class Operations(Protocol[X, C]):
    """The steps of a layer, as a backend computes or records them."""

    def norm(self, x: X, weight: Floats, bias: Floats | None) -> X:
        """Norm each run of values as long as `weight`: an RMSNorm, or with a bias a LayerNorm."""

    def linear(self, x: X, matrix: Matrix, bias: Floats | None, choices: C | None = None) -> X: ...

    def split(self, x: X, widths: Sequence[int]) -> Sequence[X]: ...

    def rotate(self, x: X, rope: Rope) -> X: ...

    def attend(self, q: X, k: X, v: X, layer: int, sinks: Floats | None) -> X:
        """Add keys and values to each stream's cache, and attend to what it then holds."""

    def activate(self, x: X, up: X | None, activation: Activation) -> X: ...

    def soft_cap(self, x: X, cap: float) -> X: ...

    def add(self, x: X, y: X) -> X: ...

    def settle(self, x: X) -> X:
        """Round the residual to the type of the wire, so that a cut here would change nothing."""

    def choose(self, scores: X, experts: Experts) -> C: ...

    def spread(self, x: X, choices: C) -> X:
        """Give each token one row for each of its experts."""

    def mix(self, x: X, choices: C) -> X:
        """Add up each token's rows, weighted by its experts' shares."""


def score_scale(spec: ModelSpec) -> float:
    return 1 / math.sqrt(spec.score_divisor_squared or spec.head_dim)


def embed(weights: Weights, ids: NDArray[np.intp], positions: NDArray[np.intp]) -> Floats:
    spec = weights.spec
    hidden = weights.units["embedding"].matrices["embedding"].unpack(ids)
    if spec.scaled_embedding:
        scale = np.array([math.sqrt(spec.hidden_size)], np.float32)
        if weights.precision != "float32":
            scale = from_bf16(to_bf16(scale))
        hidden = hidden * scale
    if spec.learned_positions:
        hidden = hidden + weights.units["positions"].matrices["positions"].unpack(positions)
    return hidden


def run_layer(ops: Operations[X, C], weights: Weights, index: int, x: X) -> X:
    spec = weights.spec
    unit = weights.units[layer_unit(index)]
    attended = _attention(ops, spec, unit, index, _norm(ops, unit, "attention_norm", x))
    if spec.output_norms:
        attended = _norm(ops, unit, "attention_output_norm", attended)
    x = ops.add(x, attended)
    mixed = _mlp(ops, spec, unit, spec.layers[index].experts, _norm(ops, unit, "mlp_norm", x))
    if spec.output_norms:
        mixed = _norm(ops, unit, "mlp_output_norm", mixed)
    return ops.settle(ops.add(x, mixed))


def run_head(ops: Operations[X, C], weights: Weights, x: X) -> X:
    spec = weights.spec
    role = "embedding" if spec.tied_head else "head"
    normed = _norm(ops, weights.units["head"], "final_norm", x)
    logits = _linear(ops, weights.units[role], role, normed)
    return ops.soft_cap(logits, spec.logit_cap) if spec.logit_cap else logits


def _attention(ops: Operations[X, C], spec: ModelSpec, unit: Unit, index: int, x: X) -> X:
    widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    q, k, v = ops.split(_linear(ops, unit, "qkv", x), widths)
    if spec.qk_norm:
        q = _norm(ops, unit, "q_norm", q)
        k = _norm(ops, unit, "k_norm", k)
    rope = spec.layers[index].rope
    if rope is not None:
        q = ops.rotate(q, rope)
        k = ops.rotate(k, rope)
    attended = ops.attend(q, k, v, index, unit.vectors.get("sinks"))
    return _linear(ops, unit, "out", attended)


def _mlp(ops: Operations[X, C], spec: ModelSpec, unit: Unit, experts: Experts | None, x: X) -> X:
    def feed_forward(x: X, prefix: str, width: int, choices: C | None) -> X:
        widths = [width, width] if spec.gated else [width]
        halves = ops.split(_linear(ops, unit, f"{prefix}up", x, choices), widths)
        up = halves[1] if spec.gated else None
        activated = ops.activate(halves[0], up, spec.activation)
        return _linear(ops, unit, f"{prefix}down", activated, choices)

    if experts is None:
        return feed_forward(x, "", spec.mlp_width, None)
    choices = ops.choose(_linear(ops, unit, "router", x), experts)
    outputs = feed_forward(ops.spread(x, choices), "experts_", experts.width, choices)
    return ops.mix(outputs, choices)


def _norm(ops: Operations[X, C], unit: Unit, role: str, x: X) -> X:
    return ops.norm(x, unit.vectors[role], unit.vectors.get(f"{role}.bias"))


def _linear(ops: Operations[X, C], unit: Unit, role: str, x: X, choices: C | None = None) -> X:
    return ops.linear(x, unit.matrices[role], unit.vectors.get(f"{role}.bias"), choices)
