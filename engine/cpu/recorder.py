"""Gives the transformer operations that compute nothing, and write down a program instead."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerswarm.engine.buffers import address_of, allocate
from layerswarm.engine.cpu.kernels.experts import table_bytes
from layerswarm.engine.cpu.kernels.tiles import FORMATS, INPUT_BYTES
from layerswarm.engine.cpu.program import INSTRUCTION, MAX_ROWS, Curve, Op
from layerswarm.engine.rope import frequencies, magnitude
from layerswarm.engine.transformer import score_scale
from layerswarm.engine.weights.packing import Matrix
from layerswarm.model.formats import BLOCK, round_up
from layerswarm.model.spec import Activation, Experts, ModelSpec, Rope, StateKind
from layerswarm.protocol.tensors import Floats


@dataclass(frozen=True)
class Buffer:
    """Float32 rows in scratch memory: `fanout` of them for each token."""

    address: int
    stride: int
    width: int
    fanout: int = 1

    def fields(self, name: str) -> dict[str, int]:
        return {name: self.address, f"{name}_stride": self.stride}


@dataclass(frozen=True)
class Choices:
    """The table in scratch memory that says which experts each token chose."""

    address: int
    experts: Experts

    def fields(self) -> dict[str, int]:
        return {"choices": self.address, "experts": self.experts.count, "fanout": self.experts.chosen}


def row_stride(width: int) -> int:
    # The extra line keeps rows from sharing cache sets, and gives sums something to read past the end.
    return 4 * round_up(width, BLOCK) + 64


class Recorder:
    """The transformer's `Operations`, as instructions for the CPU kernels."""

    def __init__(self, spec: ModelSpec, residual: Buffer, state_kinds: Sequence[StateKind]) -> None:
        self._spec = spec
        self._residual = residual
        self._state_kinds = state_kinds
        self._steps: list[dict[str, Any]] = []
        self._scratch: dict[tuple[int, int], NDArray[np.uint8]] = {}  # by size and ordinal; every program reuses it
        self._taken: list[int] = []

    def finish(self) -> NDArray[Any]:
        """Return what was recorded since the last call. It is valid while the recorder lives."""
        names = INSTRUCTION.names or ()
        program = np.array([tuple(step.get(name, 0) for name in names) for step in self._steps], INSTRUCTION)
        self._steps = []
        self._taken = []
        return program

    def view(self, buffer: Buffer) -> Floats:
        memory = next(each for each in self._scratch.values() if address_of(each) == buffer.address)
        return memory.view(np.float32).reshape(-1, buffer.stride // 4)[:, : buffer.width]

    def _memory(self, size: int) -> int:
        key = size, self._taken.count(size)
        self._taken.append(size)
        if key not in self._scratch:
            self._scratch[key] = allocate(size)
        return address_of(self._scratch[key])

    def _buffer(self, width: int, fanout: int) -> Buffer:
        return Buffer(self._memory(MAX_ROWS * fanout * row_stride(width)), row_stride(width), width, fanout)

    def _emit(self, op: Op, x: Buffer, out: Buffer | None = None, y: Buffer | None = None, **fields: Any) -> Buffer:
        out = out or self._buffer(x.width, x.fanout)
        operands = x.fields("x") | out.fields("out") | (y.fields("y") if y else {})
        self._steps.append({"op": op, "width": out.width, "fanout": out.fanout} | operands | fields)
        return out

    def norm(self, x: Buffer, weight: Floats, bias: Floats | None) -> Buffer:
        vectors = {"weight": address_of(weight), "bias": address_of(bias)}
        return self._emit(Op.NORM, x, None, None, depth=weight.shape[-1], scalar=self._spec.norm_eps, **vectors)

    def linear(self, x: Buffer, matrix: Matrix, bias: Floats | None, choices: Choices | None = None) -> Buffer:
        kind = FORMATS.index(matrix.format)
        blocks = round_up(x.width, BLOCK) // BLOCK
        prepared = self._buffer(blocks * INPUT_BYTES[kind] // 4, x.fanout)
        self._emit(Op.PREPARE, x, prepared, variant=kind, depth=x.width)
        fields = {"weight": address_of(matrix.packed), "bias": address_of(bias)}
        if choices:
            fields |= choices.fields()
        out = self._buffer(matrix.rows, x.fanout)
        return self._emit(Op.MULTIPLY, prepared, out, None, variant=kind, depth=x.width, **fields)

    def split(self, x: Buffer, widths: Sequence[int]) -> list[Buffer]:
        return [replace(x, address=x.address + 4 * sum(widths[:n]), width=width) for n, width in enumerate(widths)]

    def rotate(self, x: Buffer, rope: Rope) -> Buffer:
        turning = {"weight": address_of(frequencies(rope)), "scalar": magnitude(rope)}
        return self._emit(Op.ROTATE, x, x, None, depth=rope.dims, head_dim=self._spec.head_dim, **turning)

    def attend(self, q: Buffer, k: Buffer, v: Buffer, layer: int, sinks: Floats | None) -> Buffer:
        spec = self._spec
        shape = {
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "state": self._state_kinds.index(spec.layers[layer].state_kind),
            "layer": spec.state_rank(layer),
        }
        self._emit(Op.REMEMBER, k, k, v, **shape)
        scoring = {"window": spec.layers[layer].window, "scalar": score_scale(spec), "bias": address_of(sinks)}
        return self._emit(Op.ATTEND, q, None, None, **scoring, **shape)

    def activate(self, x: Buffer, up: Buffer | None, activation: Activation) -> Buffer:
        return self._emit(Op.ACTIVATE, x, y=up, variant=Curve[activation.upper()])

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        return self._emit(Op.ACTIVATE, x, x, variant=Curve.SOFT_CAP, scalar=cap)

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        return self._emit(Op.ADD, x, y=y)

    def settle(self, x: Buffer) -> Buffer:
        return self._emit(Op.SETTLE, x, self._residual)

    def choose(self, scores: Buffer, experts: Experts) -> Choices:
        choices = Choices(self._memory(table_bytes(experts.count, experts.chosen)), experts)
        self._emit(Op.CHOOSE, scores, scores, None, variant=experts.renormalised, **choices.fields())
        return choices

    def spread(self, x: Buffer, choices: Choices) -> Buffer:
        return self._emit(Op.SPREAD, x, self._buffer(x.width, choices.experts.chosen), None, **choices.fields())

    def mix(self, x: Buffer, choices: Choices) -> Buffer:
        return self._emit(Op.MIX, x, self._buffer(x.width, 1), None, **choices.fields())
