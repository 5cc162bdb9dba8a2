"""Rows times a matrix, whose weights are unpacked in registers.

Decoding has too few outputs to fill a card, so the inputs are split among programs too. The split depends only on the
matrix, and the next kernel adds the parts up, so a row's batch changes nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerswarm.engine.cuda.common import dot, launch, narrow
from layerswarm.engine.cuda.experts import GROUP_HEADER, Choices
from layerswarm.engine.cuda.tiles import TABLE_ZERO, Tiles
from layerswarm.engine.cuda.unpacking import bf16_scale, by_group, four_bits, from_f16, look_up, plane
from layerswarm.engine.weights.block_formats import BLOCK_FORMATS, RUN, BlockFormat
from layerswarm.model.formats import BLOCK, LANES

_PROGRAMS = 512
_MAX_PARTS = 8
_LEAST_STEPS = 2


@triton.jit
def _share(
    groups: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's copy of the matrix, its rows of the result, and how many of those there are."""
    block = tl.program_id(0)
    lane = tl.arange(0, ROWS)
    if groups is None:
        copy = block % HEADS
        row = (block // HEADS * ROWS + lane) * HEADS + copy
        count = rows // HEADS - block // HEADS * ROWS
    else:
        group = groups + block * (GROUP_HEADER + ROWS)
        copy = tl.load(group)
        count = tl.load(group + 1)
        row = tl.load(group + GROUP_HEADER + lane, lane < count, 0)
    return copy, row[None, :], count


@triton.jit
def _steps(
    copy: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the first tile of this program's outputs, in 64 bits, and where its part of them begins and ends."""
    tiles: tl.constexpr = (OUTPUTS + 63) // 64
    steps: tl.constexpr = (INPUTS + 63) // 64
    share: tl.constexpr = (steps + PARTS - 1) // PARTS
    begin = tl.program_id(2) * share
    return (copy * tiles + tl.program_id(1)).to(tl.int64) * steps, begin, tl.minimum(steps, begin + share)


@triton.jit
def _inputs(
    inputs: tl.tensor, is_row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    column = first + tl.arange(0, COUNT)[:, None]
    return tl.load(inputs + column, is_row & (column < INPUTS), 0.0)


@triton.jit
def _store(
    total: tl.tensor,
    bias: tl.tensor,
    copy: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> None:
    part = tl.program_id(2)
    output = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]
    if bias is not None:
        biased = tl.where(part == 0, OUTPUTS, 0)  # Triton 3.9's interpreter cannot put `part == 0` into a mask
        total += tl.load(bias + copy * OUTPUTS + output, output < biased, 0.0)
    tl.store(out + (part * rows + row) * OUTPUTS + output, total, is_row & (output < OUTPUTS))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    headers: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    FANOUT: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    copy, row, count = _share(groups, rows, HEADS, ROWS)
    if count == 0:
        return
    is_row = tl.arange(0, ROWS)[None, :] < count
    lanes = tl.arange(0, 64)
    first, begin, end = _steps(copy, OUTPUTS, INPUTS, PARTS)
    inputs = x + row // FANOUT * INPUTS
    total = tl.zeros((64, ROWS), tl.float32)
    width: tl.constexpr = 64 if FORMAT == "bf16" or FORMAT == "int8" else 32
    codes += first * 64 * width
    # Said here, the stages make 32-bit headers load ahead too.
    for step in tl.range(begin, end, num_stages=4):
        weights = tl.load(codes + (step * 64 + lanes[:, None]) * width + tl.arange(0, width)[None, :])
        if headers is not None:
            header = tl.load(headers + (first + step) * 64 + lanes)
        if width == 64:
            if FORMAT == "int8":
                weights = narrow(weights.to(tl.float32) * bf16_scale(header))
            total = dot(weights, _inputs(inputs, is_row, step * 64, 64, INPUTS), total)
        else:
            for half in tl.static_range(2):
                unpacked = four_bits(weights.to(tl.int32), header >> 16 * half, FORMAT, half)
                total = dot(unpacked, _inputs(inputs, is_row, step * 64 + 32 * half, 32, INPUTS), total)
    _store(total, bias, copy, out, rows, row, is_row, OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def _multiply_blocks(
    x: tl.tensor,
    codes: tl.tensor,
    headers: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    FANOUT: tl.constexpr,
    high_codes: tl.tensor,
    factors: tl.tensor,
    table: tl.tensor,
    LOW_BITS: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    ZERO: tl.constexpr,
    HEADER: tl.constexpr,
    HEADER_BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
    FACTOR: tl.constexpr,
) -> None:
    """The same for a `BlockFormat`. Half a tile has `HEADER_BITS` and `GROUPS` for each output."""
    copy, row, count = _share(groups, rows, HEADS, ROWS)
    if count == 0:
        return
    is_row = tl.arange(0, ROWS)[None, :] < count
    lanes = tl.arange(0, 64)
    first, begin, end = _steps(copy, OUTPUTS, INPUTS, PARTS)
    inputs = x + row // FANOUT * INPUTS
    total = tl.zeros((64, ROWS), tl.float32)
    for step in tl.range(begin, end, num_stages=3):
        tile = first + step
        scale_factor = FACTOR
        minimum_factor = 1.0
        if factors is not None:
            both = tl.load(factors + tile // 4 * 64 + lanes).to(tl.int32)
            scale_factor = from_f16(both) * FACTOR
            minimum_factor = from_f16(both >> 16)
        for half in tl.static_range(2):
            code = plane(codes + tile * (512 * LOW_BITS), LOW_BITS, half)
            if high_codes is not None:
                code |= plane(high_codes + tile * (512 * HIGH_BITS), HIGH_BITS, half) << LOW_BITS
            if table is not None:
                code = look_up(code, table, LOW_BITS + HIGH_BITS)
            if HEADER_BITS == 32:
                header = tl.load(headers + (tile * 64 + lanes) * 2 + half)
            else:
                header = tl.load(headers + tile * 64 + lanes).to(tl.int32) >> HEADER_BITS * half
            levels = (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
            weights = levels * by_group(header, scale_factor, 0, GROUPS, HEADER)
            if HAS_MINIMUM:
                weights += by_group(header, minimum_factor, 1, GROUPS, HEADER)
            total = dot(narrow(weights), _inputs(inputs, is_row, step * 64 + 32 * half, 32, INPUTS), total)
    _store(total, bias, copy, out, rows, row, is_row, OUTPUTS)


def _constants(layout: BlockFormat) -> tuple[object, ...]:
    planes = (layout.planes[0], sum(layout.planes[1:]))
    zero = TABLE_ZERO if layout.table else layout.zero
    header_bits = 8 * (layout.run_bytes - layout.code_bytes) // LANES
    return *planes, zero, layout.header, header_bits, RUN // layout.group, layout.has_minimum, layout.factor


def _parts(matrix: Tiles, copies: int) -> int:
    """`copies` is how many of the matrix one token goes through."""
    tiles = copies * triton.cdiv(matrix.outputs, BLOCK)
    steps = triton.cdiv(matrix.inputs, BLOCK)
    return int(max(1, min(triton.cdiv(_PROGRAMS, tiles), _MAX_PARTS, steps // _LEAST_STEPS)))


def multiply(x: Tensor, matrix: Tiles, bias: Tensor | None, choices: Choices | None, fanout: int = 1) -> Tensor:
    """Return [parts, rows, outputs] in float32, for contiguous bfloat16 rows.

    With `choices` the result has a row for each pick, and a row of `x` serves `fanout` of them. Without, a matrix with
    several copies has one for each head, and `x` a row for each token and head.
    """
    rows = len(x) * fanout
    if choices is None:
        groups = None
        heads = len(matrix.codes)
        parts = _parts(matrix, heads)
        block = 16 if rows <= 16 * heads else 32
        blocks = heads * triton.cdiv(rows // heads, block)
    else:
        groups = choices.groups
        heads = 1
        parts = _parts(matrix, choices.shares.shape[1])
        block = groups.shape[1] - GROUP_HEADER.value
        blocks = len(groups)
    out = x.new_empty(parts, rows, matrix.outputs, dtype=torch.float32)
    grid = (blocks, triton.cdiv(matrix.outputs, BLOCK), parts)
    operands = (x, matrix.codes, matrix.headers, bias, groups, out, rows)
    shape = (matrix.outputs, matrix.inputs, parts, block, heads, fanout)
    if matrix.format in BLOCK_FORMATS:
        layout = (matrix.high_codes, matrix.factors, matrix.table, *_constants(BLOCK_FORMATS[matrix.format]))
        launch(_multiply_blocks, grid, *operands, *shape, *layout, num_warps=4)
    else:
        launch(_multiply, grid, *operands, *shape, matrix.format, num_warps=4)
    return out
