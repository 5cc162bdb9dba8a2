"""Matrix products: inputs are prepared for the weights' format, then multiplied tile by tile."""

from typing import Any

from numba.core import types

from layerswarm.engine.cpu.emit import F32, I8, I16, I32, Value, instruction, vector
from layerswarm.engine.cpu.jit import routine
from layerswarm.engine.cpu.kernels.maths import ZERO, emit_fold, emit_larger, emit_nearest_int
from layerswarm.engine.cpu.kernels.shapes import TILE_PANELS, TILE_ROWS
from layerswarm.engine.cpu.kernels.tiles import BF16, INT4, INT8, WEIGHT_BYTES, multiply_tile
from layerswarm.engine.cpu.kernels.widened import (
    WIDENED_BYTES,
    WIDENING_ROWS,
    accumulate_widened,
    prefetch,
    widen_panel,
)
from layerswarm.engine.cpu.memory import floats

_PANELS_TOGETHER = 16
_IS_ONE_PANEL_WIDE = TILE_PANELS[BF16][2] == 1  # with AVX-512 a tile spans four panels, too many to widen at once
_PREFETCH_BYTES = 1024  # for a lone bf16 tile, which reads faster so than by prefetching its next panels


def _emit_quantize(source: Value, target: Value, count: int, element: Any) -> tuple[Value, list[Value]]:
    """Store `count` floats as integers that share a scale, and return the scale and the integers."""
    top = float(2 ** (element.width - 1) - 1)
    values = [(source + 4 * first).load(vector(F32)) for first in range(0, count, 16)]
    sizes = [value.convert("bitcast", I32) & 0x7FFFFFFF for value in values]  # as integers, so that a NaN is largest
    for size in sizes[1:]:
        sizes[0] = emit_larger(sizes[0], size)
    peak = emit_fold(sizes[0], emit_larger).convert("bitcast", F32)
    inverse = (peak > 1e-30).choose(peak.like(top) / peak, 0.0).splat()
    integers = [emit_nearest_int(value * inverse) for value in values]
    for index, each in enumerate(integers):
        (target + 2 * element.width * index).store(each.convert("trunc", element))
    return peak / top, integers


@instruction(types.void, types.int64, types.int64)
def _quantize_for_int8(source: Value, target: Value) -> None:
    (target + 128).store(_emit_quantize(source, target, 64, I16)[0])


@instruction(types.void, types.int64, types.int64)
def _quantize_for_int4(source: Value, target: Value) -> None:
    scale, (low, high) = _emit_quantize(source, target, 32, I8)
    (target + 32).store(scale)
    # Times a weight group's zero point, which counts quarters, this takes the zero point out of the dot product.
    (target + 36).store(emit_fold(low + high, Value.__add__).convert("sitofp", F32) * scale * -0.25)


@routine
def prepare(step: Any, row: int, scratch: int) -> None:
    """Write a row as the tiles read it, padded with zeros to a multiple of 64 values."""
    target = step.out + row * step.out_stride
    for index in range((step.depth + 63) // 64):
        source = step.x + row * step.x_stride + 256 * index
        count = step.depth - 64 * index
        if count < 64:
            for i in range(64):
                floats(scratch)[i] = floats(source)[i] if i < count else ZERO
            source = scratch
        if step.variant == INT8:
            _quantize_for_int8(source, target + 132 * index)
        elif step.variant == INT4:
            _quantize_for_int4(source, target + 80 * index)
            _quantize_for_int4(source + 128, target + 80 * index + 40)
        else:
            x = floats(source)
            out = floats(target + 256 * index)
            for i in range(64):
                out[i] = x[i]


@routine
def _multiply_widened(step: Any, matrix: int, first_row: int, rows: int, first: int, last: int, scratch: int) -> None:
    """Take a few panels at a time through a stretch of the inputs, which then stays in the second-level cache."""
    depth = (step.depth + 63) // 64 * 64
    tiles = (rows + 5) // 6
    fewest = rows // tiles
    fuller = rows % tiles
    stretch = WIDENED_BYTES // 64
    share_bytes = (32 * stretch + tiles - 1) // tiles
    for group in range(first, last, _PANELS_TOGETHER):
        end = min(group + _PANELS_TOGETHER, last)
        for k in range(0, depth, stretch):
            count = min(stretch, depth - k)
            for panel in range(group, end):
                widen_panel(matrix + 32 * (panel * depth + k), scratch, count)
                following = (panel + 1) * depth + k
                if panel + 1 == end:
                    following = group * depth + k + count if k + count < depth else end * depth
                row = first_row
                for tile in range(tiles):
                    prefetch(matrix + 32 * following + tile * share_bytes, share_bytes)
                    x = step.x + row * step.x_stride + 4 * k
                    out = step.out + row * step.out_stride + 64 * panel
                    height = fewest + (tile < fuller)
                    accumulate_widened(height, x, step.x_stride, scratch, count, 16, out, step.out_stride, int(k == 0))
                    row += height


@routine
def _multiply_packed(step: Any, matrix: int, first_row: int, rows: int, first: int, last: int) -> None:
    kind = step.variant
    slices = (step.depth + 63) // 64
    panel_bytes = slices * WEIGHT_BYTES[kind]
    tiles = (rows + TILE_ROWS[kind] - 1) // TILE_ROWS[kind]
    fewest = rows // tiles
    fuller = rows % tiles
    across = TILE_PANELS[kind][min(fewest, 3) - 1]
    pace = (16 + tiles - 1) // tiles
    for panel in range(first, last, across):
        weights = matrix + panel * panel_bytes
        row = first_row
        for tile in range(tiles):
            # While these panels are in use, each tile prefetches its share of the next ones.
            ahead = weights + (across * panel_bytes + tile * panel_bytes * pace // 16)
            if tiles == 1 and kind == BF16:
                ahead = weights + _PREFETCH_BYTES
            count = fewest + (tile < fuller)
            x = step.x + row * step.x_stride
            out = step.out + row * step.out_stride + 64 * panel
            multiply_tile(kind, count, x, step.x_stride, weights, slices, out, step.out_stride, ahead, pace)
            row += count


@routine
def multiply(
    step: Any, copy: int, first_row: int, rows: int, first_block: int, last_block: int, scratch: int = 0
) -> None:
    """Compute some blocks of 64 outputs for some rows, with one expert's copy of the matrix."""
    blocks = (step.width + 63) // 64
    matrix = step.weight + copy * blocks * 4 * ((step.depth + 63) // 64) * WEIGHT_BYTES[step.variant]
    if step.variant == BF16 and rows >= WIDENING_ROWS and scratch and _IS_ONE_PANEL_WIDE:
        _multiply_widened(step, matrix, first_row, rows, 4 * first_block, 4 * last_block, scratch)
    else:
        _multiply_packed(step, matrix, first_row, rows, 4 * first_block, 4 * last_block)
    if step.bias:
        bias = floats(step.bias + 256 * (copy * blocks + first_block))
        for row in range(first_row, first_row + rows):
            result = floats(step.out + row * step.out_stride + 256 * first_block)
            for i in range(64 * (last_block - first_block)):
                result[i] += bias[i]
