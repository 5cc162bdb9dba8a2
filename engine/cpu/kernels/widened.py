"""Products of many rows with a piece of a bf16 matrix that has first been widened to float32.

Widening once for all rows leaves the innermost loop nothing but multiply-adds. Each output is still one chain of them
in the order of the inputs, so the result has the same bits as that of `tiles`.
"""

import itertools
from functools import partial

from numba.core import types

from layerswarm.engine.cpu.emit import F32, I16, I32, Value, Variable, instruction, loop, vector
from layerswarm.engine.cpu.kernels.maths import emit_widen
from layerswarm.engine.cpu.kernels.tiles import column_tiles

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
    for count, panels, column in column_tiles(rows, width):
        cells = itertools.product(range(count), range(panels))
        addresses = {(row, panel): outputs + output_stride * row + column * 4 + 64 * panel for row, panel in cells}
        sums = {cell: Variable(width.constant(_FLOATS, 0)) for cell in addresses}
        with width.builder.if_then((is_first < 1).raw):
            for cell, address in addresses.items():
                sums[cell].value = address.load(_FLOATS)
        add = partial(_add_products, sums, inputs, input_stride, matrix + column * 4, width)
        with loop(depth // 2) as pair:
            add(pair * 2)
            add(pair * 2 + 1)
        with loop(depth & 1):
            add(depth - 1)
        for cell, address in addresses.items():
            address.store(sums[cell].value)


def _add_products(
    sums: dict[tuple[int, int], Variable], inputs: Value, input_stride: Value, columns: Value, width: Value, k: Value
) -> None:
    for (row, panel), total in sums.items():
        weights = (columns + k * width * 4 + 64 * panel).load(_FLOATS)
        total.value = (inputs + input_stride * row + k * 4).load(F32).splat().fma(weights, total.value)
