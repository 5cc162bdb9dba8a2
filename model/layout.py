"""The weights that the transformer needs, and which tensors of a checkpoint they come from.

Weights come in units, which are fetched, packed and stored one by one: `embedding`, `positions`, `layer-N`, `head`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from layerswarm.common.units import Range
from layerswarm.model.families.registry import FAMILIES
from layerswarm.model.spec import Experts, ModelSpec


@dataclass(frozen=True, slots=True)
class Piece:
    """A run of a part's rows, as one tensor holds them."""

    tensor: str  # without the checkpoint's prefix, such as `model.`
    shape: tuple[int, ...]  # of the whole tensor
    rows: int
    index: int | None = None  # into a tensor that stacks the experts
    transposed: bool = False
    interleaved: bool = False  # gate and up rows alternate; the engine wants all gate rows first
    scales: str | None = None  # names the second tensor of an MXFP4 matrix


@dataclass(frozen=True, slots=True)
class Part:
    """A vector, or a matrix of `rows` outputs by `columns` inputs. With experts there is one copy for each."""

    role: str
    kind: Literal["vector", "matrix"]
    rows: int
    columns: int
    copies: tuple[tuple[Piece, ...], ...]
    offset: float = 0.0  # added to every value


def layer_unit(index: int) -> str:
    return f"layer-{index}"


def units_for(spec: ModelSpec, layers: Range) -> list[str]:
    first = layers[0] == 0
    last = layers[1] == spec.layer_count
    units = []
    if first or (last and spec.tied_head):
        units.append("embedding")
    if first and spec.learned_positions:
        units.append("positions")
    units += [layer_unit(index) for index in range(*layers)]
    if last:
        units.append("head")
    return units


def parts_of(spec: ModelSpec, unit: str) -> list[Part]:
    whole = _Parts(spec, prefix="", transposed=False)
    match unit:
        case "embedding":
            return list(whole.linear("embedding", [spec.vocab_size], spec.hidden_size))
        case "positions":
            return list(whole.linear("positions", [spec.context], spec.hidden_size))
        case "head":
            head = () if spec.tied_head else whole.linear("head", [spec.vocab_size], spec.hidden_size)
            return [*whole.norm("final_norm", spec.hidden_size), *head]
    return list(_layer_parts(spec, int(unit.removeprefix("layer-"))))


def _layer_parts(spec: ModelSpec, index: int) -> Iterator[Part]:
    family = FAMILIES[spec.family]
    hidden = spec.hidden_size
    parts = _Parts(spec, f"{family.names('layer')[0]}.{index}.", family.transposed)
    q_width = spec.heads * spec.head_dim
    kv_width = spec.kv_heads * spec.head_dim
    yield from parts.norm("attention_norm", hidden)
    yield from parts.linear("qkv", [q_width, kv_width, kv_width], hidden, spec.qkv_bias)
    if spec.qk_norm:
        yield from parts.norm("q_norm", spec.head_dim)
        yield from parts.norm("k_norm", spec.head_dim)
    if spec.sinks:
        yield parts.vector("sinks", parts.names("sinks")[0], spec.heads)
    yield from parts.linear("out", [hidden], q_width, spec.out_bias)
    yield from parts.norm("mlp_norm", hidden)
    if spec.output_norms:
        yield from parts.norm("attention_output_norm", hidden)
        yield from parts.norm("mlp_output_norm", hidden)
    experts = spec.layers[index].experts
    if experts is None:
        up_widths = [spec.mlp_width, spec.mlp_width] if spec.gated else [spec.mlp_width]
        yield from parts.linear("up", up_widths, hidden, spec.mlp_bias)
        yield from parts.linear("down", [hidden], spec.mlp_width, spec.mlp_bias)
    else:
        yield from parts.linear("router", [experts.count], hidden, spec.mlp_bias)
        yield from parts.experts("experts_up", [experts.width] * 2, hidden, experts)
        yield from parts.experts("experts_down", [hidden], experts.width, experts)


@dataclass(frozen=True)
class _Parts:
    spec: ModelSpec
    prefix: str
    transposed: bool

    def names(self, role: str) -> list[str]:
        return [self.prefix + name for name in FAMILIES[self.spec.family].names(role)]

    def vector(self, role: str, tensor: str, size: int, offset: float = 0.0) -> Part:
        return Part(role, "vector", size, 1, ((Piece(tensor, (size,), size),),), offset)

    def norm(self, role: str, size: int) -> Iterator[Part]:
        (name,) = self.names(role)
        yield self.vector(role, f"{name}.weight", size, self.spec.norm_offset)
        if self.spec.layer_norm:
            yield self.vector(f"{role}.bias", f"{name}.bias", size)

    def linear(self, role: str, widths: list[int], columns: int, bias: bool = False, count: int = 1) -> Iterator[Part]:
        names = self.names(role)
        sized = list(zip(names, widths, strict=True)) if len(names) > 1 else [(names[0], sum(widths))]

        def weight(name: str, rows: int) -> Piece:
            shape = (columns, rows) if self.transposed else (rows, columns)
            return Piece(f"{name}.weight", shape, rows, transposed=self.transposed)

        copies = tuple(tuple(weight(name.format(e=e), rows) for name, rows in sized) for e in range(count))
        yield Part(role, "matrix", sum(widths), columns, copies)
        if bias:
            biases = tuple(Piece(f"{name}.bias", (rows,), rows) for name, rows in sized)
            yield Part(f"{role}.bias", "vector", sum(widths), 1, (biases,))

    def experts(self, role: str, widths: list[int], columns: int, experts: Experts) -> Iterator[Part]:
        name = self.names(role)[0]
        rows = sum(widths)
        count = experts.count
        mixed = len(widths) > 1
        if "{e}" in name:
            yield from self.linear(role, widths, columns, count=count)
            return

        def weight(e: int) -> Piece:
            if experts.mxfp4:
                shape = (count, rows, columns // 32, 16)
                return Piece(f"{name}_blocks", shape, rows, e, interleaved=mixed, scales=f"{name}_scales")
            return Piece(name, (count, columns, rows), rows, e, transposed=True, interleaved=mixed)

        yield Part(role, "matrix", rows, columns, tuple((weight(e),) for e in range(count)))
        biases = tuple((Piece(f"{name}_bias", (count, rows), rows, e, interleaved=mixed),) for e in range(count))
        yield Part(f"{role}.bias", "vector", rows, 1, biases)
