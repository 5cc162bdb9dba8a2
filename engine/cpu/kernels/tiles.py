"""The innermost loops of a matrix product: a few input rows times a few panels, held in registers.

Every output is one chain of operations in the order of the inputs, whatever the tile's shape or the vector width.
That is why a token's result depends neither on its batch nor on the CPU. docs/engine.md describes the formats.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numba.core import types

from layerswarm.engine.cpu.emit import F32, I8, I16, I32, I64, Value, Variable, cases, instruction, loop, vector
from layerswarm.engine.cpu.kernels.dots import dot_bytes, dot_words
from layerswarm.engine.cpu.kernels.maths import emit_widen
from layerswarm.engine.cpu.kernels.shapes import TILE_PANELS, TILE_ROWS
from layerswarm.model.formats import SLICE_BYTES, Format

FORMATS: tuple[Format, ...] = ("bf16", "int8", "int4", "mxfp4")
BF16, INT8, INT4, MXFP4 = range(4)
WEIGHT_BYTES = tuple(SLICE_BYTES[name] for name in FORMATS)  # of one panel, for 64 inputs
INPUT_BYTES = (256, 132, 80, 256)  # of one prepared row, for 64 inputs

_FLOATS = vector(F32)
_INTS = vector(I32)


@dataclass
class _Tile:
    inputs: list[Value]  # an address for each row
    panels: list[Value]
    outputs: list[Value]
    slices: Value
    ahead: list[Variable]  # where each panel's prefetching stands, in sixteenths of a byte
    pace: Value  # how far it moves for each byte that is read, in sixteenths

    def cells(self) -> Iterator[tuple[int, int]]:
        return ((row, panel) for row in range(len(self.inputs)) for panel in range(len(self.panels)))

    def zeros(self, kind: object) -> dict[tuple[int, int], Variable]:
        return {cell: Variable(self.slices.constant(kind, 0)) for cell in self.cells()}

    def output(self, row: int, panel: int) -> Value:
        return self.outputs[row] + 64 * panel

    def store(self, sums: dict[tuple[int, int], Variable]) -> None:
        for cell, total in sums.items():
            self.output(*cell).store(total.value)

    def prefetch(self, read_bytes: int) -> None:
        lines = -(-read_bytes // 64)
        for ahead in self.ahead:
            for line in range(lines):
                ((ahead.value >> 4) + ((self.pace * (read_bytes // lines * line)) >> 4)).prefetch()
            ahead.value += self.pace * read_bytes

    def add_products(self, sums: dict[tuple[int, int], Variable], weights: list[Value], offset: Value) -> None:
        for row, address in enumerate(self.inputs):
            x = (address + offset).load(F32).splat()
            for panel, weight in enumerate(weights):
                sums[row, panel].value = x.fma(weight, sums[row, panel].value)


def _bf16(tile: _Tile) -> None:
    sums = tile.zeros(_FLOATS)
    with loop(tile.slices * 16) as step:
        tile.prefetch(128)
        for k in range(4):
            pairs = [(panel + step * 128 + k // 2 * 64).load(_INTS) for panel in tile.panels]
            weights = []
            for pair in pairs:
                bits = pair & -0x10000 if k % 2 else pair << 16
                weights.append(bits.convert("bitcast", F32))
            tile.add_products(sums, weights, step * 16 + 4 * k)
    tile.store(sums)


def _mxfp4(tile: _Tile) -> None:
    sums = tile.zeros(_FLOATS)
    with loop(tile.slices * 2) as group:
        tile.prefetch(288)
        halves = [emit_widen((panel + group * 288 + 256).load(vector(I16))) * 0.5 for panel in tile.panels]
        with loop(group.like(4)) as step:
            words = [(panel + group * 288 + step * 64).load(_INTS) for panel in tile.panels]
            for k in range(8):
                weights = []
                for word, half in zip(words, halves, strict=True):
                    code = word >> 4 * k
                    doubled = (word.like(0xC8643210 - 2**32) >> ((code & 7) << 2)) & 15  # a table in one number
                    size = (doubled.convert("sitofp", F32) * half).convert("bitcast", I32)
                    weights.append((size | ((code & 8) << 28)).convert("bitcast", F32))
                tile.add_products(sums, weights, group * 128 + step * 32 + 4 * k)
    tile.store(sums)


def _int8(tile: _Tile) -> None:
    tile.store(tile.zeros(_FLOATS))
    with loop(tile.slices) as group:
        inputs = [address + group * 132 for address in tile.inputs]
        panels = [panel + group * 1056 for panel in tile.panels]
        dots = tile.zeros(_INTS)
        with loop(group.like(8)) as step:
            tile.prefetch(132)
            for pair in range(4):
                weights = [(p + step * 128 + pair * 32).load(vector(I8, 32)).convert("sext", I16) for p in panels]
                for row, address in enumerate(inputs):
                    x = (address + step * 16 + pair * 4).load(I32).splat().reinterpret(vector(I16, 32))
                    for panel, weight in enumerate(weights):
                        dots[row, panel].value += dot_words(weight, x)
        scales = [emit_widen((panel + 1024).load(vector(I16))) for panel in panels]
        for (row, panel), dot in dots.items():
            scale = scales[panel] * (inputs[row] + 128).load(F32).splat()
            total = tile.output(row, panel)
            total.store(dot.value.convert("sitofp", F32).fma(scale, total.load(_FLOATS)))


def _int4(tile: _Tile) -> None:
    tile.store(tile.zeros(_FLOATS))
    with loop(tile.slices * 2) as group:
        tile.prefetch(288)
        inputs = [address + group * 40 for address in tile.inputs]
        panels = [panel + group * 288 for panel in tile.panels]
        dots = tile.zeros(vector(I16, 32))  # 16 products of at most 15 * 127 each: no overflow
        with loop(group.like(4)) as step:
            for half in range(2):
                words = [(panel + step * 64).load(_INTS) >> 4 * half for panel in panels]
                weights = [(word & 0x0F0F0F0F).reinterpret(vector(I8, 64)) for word in words]
                for row, address in enumerate(inputs):
                    x = (address + step * 8 + half * 4).load(I32).splat().reinterpret(vector(I8, 64))
                    for panel, weight in enumerate(weights):
                        dots[row, panel].value += dot_bytes(weight, x)
        for panel, address in enumerate(panels):
            header = (address + 256).load(vector(I16)).convert("zext", I32)
            scale = (((header & 0xFFC0) << 12) + (103 << 23)).convert("bitcast", F32)
            quarters = (header & 63).convert("sitofp", F32)
            for row, prepared in enumerate(inputs):
                x_scale = (prepared + 32).load(F32).splat()
                x_offset = (prepared + 36).load(F32).splat()
                dot = dot_words(dots[row, panel].value, header.constant(vector(I16, 32), 1)).convert("sitofp", F32)
                total = tile.output(row, panel)
                total.store(dot.fma(x_scale, quarters * x_offset).fma(scale, total.load(_FLOATS)))


_EMITTERS: tuple[Callable[[_Tile], None], ...] = (_bf16, _int8, _int4, _mxfp4)


@instruction(types.void, *[types.int64] * 10)
def multiply_tile(
    kind: Value,
    rows: Value,
    inputs: Value,
    input_stride: Value,
    weights: Value,
    slices: Value,
    outputs: Value,
    output_stride: Value,
    ahead: Value,
    pace: Value,
) -> None:
    """Multiply prepared rows by `TILE_PANELS` panels, while prefetching from `ahead` at `pace` sixteenths."""
    for code in cases(kind, range(len(FORMATS))):
        panel_bytes = slices * WEIGHT_BYTES[code]
        for count in cases(rows, range(1, TILE_ROWS[code] + 1)):
            panels = range(TILE_PANELS[code][min(count, 3) - 1])
            tile = _Tile(
                inputs=[inputs + input_stride * row for row in range(count)],
                panels=[weights + panel_bytes * panel for panel in panels],
                outputs=[outputs + output_stride * row for row in range(count)],
                slices=slices,
                ahead=[Variable((ahead + panel_bytes * panel) << 4) for panel in panels],
                pace=pace if count > 1 else pace.like(16),  # a single row is always the only tile
            )
            _EMITTERS[code](tile)


@instruction(types.void, *[types.int64] * 9)
def accumulate_tile(
    rows: Value,
    inputs: Value,
    input_stride: Value,
    matrix: Value,
    depth: Value,
    width: Value,
    outputs: Value,
    output_stride: Value,
    ahead: Value,
) -> None:
    """Add up to six rows times a row-major bf16 matrix [depth, width] to the outputs, and prefetch at `ahead`."""
    for count, panels, column in column_tiles(rows, width):
        tile = _Tile(
            inputs=[inputs + input_stride * row for row in range(count)],
            panels=[matrix + column * 2 + 32 * panel for panel in range(panels)],
            outputs=[outputs + output_stride * row + column * 4 for row in range(count)],
            slices=depth,
            ahead=[],
            pace=depth,
        )
        sums = {cell: Variable(tile.output(*cell).load(_FLOATS)) for cell in tile.cells()}
        with loop(depth) as k:
            for line in range(0, 32 * panels, 64):
                (ahead + column * depth * 2 + k * (32 * panels) + line).prefetch()
            weights = [emit_widen((panel + k * width * 2).load(vector(I16))) for panel in tile.panels]
            tile.add_products(sums, weights, k * 4)
        tile.store(sums)


def column_tiles(rows: Value, width: Value) -> Iterator[tuple[int, int, Value]]:
    """Emit the body of a `for` over this for each tile of up to six rows: its rows, its panels and its first column."""
    for count in cases(rows, range(1, 7)):
        done = Variable(width.constant(I64, 0))
        for panels in sorted({TILE_PANELS[BF16][min(count, 3) - 1], 1}, reverse=True):
            with loop((width - done.value) // (16 * panels)):
                yield count, panels, done.value
                done.value += 16 * panels
