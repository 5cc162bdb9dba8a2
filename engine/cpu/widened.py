"""Products of many rows with a piece of a bf16 matrix that has first been widened to float32.

Widening once for all rows leaves the innermost loop nothing but multiply-adds. Each output is still one chain of them
in the order of the inputs, so the result has the same bits as that of `tiles`.
"""

from numba.core import types

from layerswarm.engine.cpu.emit import F32, I16, I32, I64, Value, Variable, cases, instruction, loop, vector
from layerswarm.engine.cpu.maths import emit_widen
from layerswarm.engine.cpu.shapes import TILE_PANELS

WIDENING_ROWS = 24  # with fewer, widening costs more than it saves
WIDENED_BYTES = 16 << 10  # half of a first-level cache

_FLOATS = vector(F32)


@instruction(types.void, *[types.int64] * 3)
def widen_panel(source: Value, target: Value, depth: Value) -> None:
    with loop(depth // 2) as index:
        pair = (source + index * 64).load(vector(I32))
        (target + index * 128).store(pair << 16)
        (target + index * 128 + 64).store(pair & -0x10000)


@instruction(types.void, *[types.int64] * 3)
def widen_values(source: Value, target: Value, count: Value) -> None:
    with loop(count // 16) as index:
        (target + index * 64).store(emit_widen((source + index * 32).load(vector(I16))))


@instruction(types.void, *[types.int64] * 2)
def prefetch(address: Value, size_bytes: Value) -> None:
    with loop((size_bytes + 63) // 64) as line:
        (address + line * 64).prefetch()


@instruction(types.void, *[types.int64] * 9)
def accumulate_widened(
    rows: Value,
    inputs: Value,
    input_stride: Value,
    matrix: Value,
    depth: Value,
    width: Value,
    outputs: Value,
    output_stride: Value,
    is_first: Value,
) -> None:
    """Add up to six rows times a row-major float32 matrix [depth, width] to the outputs or, if first, to zero."""
    for count in cases(rows, range(1, 7)):
        done = Variable(width.constant(I64, 0))
        for panels in sorted({TILE_PANELS[0][min(count, 3) - 1], 1}, reverse=True):
            with loop((width - done.value) // (16 * panels)):
                column = done.value * 4
                cells = {
                    (r, p): outputs + output_stride * r + column + 64 * p for r in range(count) for p in range(panels)
                }
                sums = {cell: Variable(width.constant(_FLOATS, 0)) for cell in cells}
                with width.builder.if_then((is_first < 1).raw):
                    for cell, address in cells.items():
                        sums[cell].value = address.load(_FLOATS)

                def add(k: Value, column: Value = column, sums: dict[tuple[int, int], Variable] = sums) -> None:
                    for (row, panel), total in sums.items():
                        weights = (matrix + k * width * 4 + column + 64 * panel).load(_FLOATS)
                        total.value = (inputs + input_stride * row + k * 4).load(F32).splat().fma(weights, total.value)

                with loop(depth // 2) as pair:
                    add(pair * 2)
                    add(pair * 2 + 1)
                with loop(depth & 1):
                    add(depth - 1)
                for cell, address in cells.items():
                    address.store(sums[cell].value)
                done.value += 16 * panels
