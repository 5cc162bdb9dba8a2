"""Rows times a matrix, whose weights are unpacked in registers.

A matrix lies in tiles of 64 outputs by 64 inputs, and the tiles of the same outputs follow each other, so a program
reads memory from front to back. Decoding has too few outputs to fill a card, so the inputs are split among programs
too. The split depends only on the matrix, and the next kernel adds the parts up, so a row's batch changes nothing.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerswarm.engine.cuda.common import dot, narrow
from layerswarm.engine.pytorch.device import gather
from layerswarm.engine.weights.packing import Matrix
from layerswarm.model.formats import BLOCK, Format

_PROGRAMS = 512
_MAX_PARTS = 8
_LEAST_STEPS = 2


@triton.jit
def _bf16_scale(header: tl.tensor) -> tl.tensor:
    return (header.to(tl.int32) << 16).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _four_bits(pairs: tl.tensor, header: tl.tensor, FORMAT: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    if FORMAT == "int4":
        scale = (((header & 0xFFC0) << 12) + (103 << 23)).to(tl.float32, bitcast=True)[:, None]
        zero = (header & 63).to(tl.float32)[:, None] * 0.25
        # Under the bits of a large power of two, a level is a float already. A conversion would be far slower.
        if HALF == 0:
            levels = (pairs & 0x0F | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        else:
            levels = (pairs & 0xF0 | 0x49000000).to(tl.float32, bitcast=True) - 524288.0
        values = levels * scale - zero * scale
    else:
        code = pairs >> 4 * HALF
        size = tl.where(code & 6 == 0, (code & 1) * 0x3F000000, ((code & 7) + 252) << 22)
        values = (size | (code & 8) << 28).to(tl.float32, bitcast=True) * _bf16_scale(header)
    return narrow(values)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    headers: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (OUTPUTS + 63) // 64
    steps: tl.constexpr = (INPUTS + 63) // 64
    share: tl.constexpr = (steps + PARTS - 1) // PARTS
    block = tl.program_id(0)
    tile = tl.program_id(1)
    part = tl.program_id(2)
    lanes = tl.arange(0, 64)
    halves = tl.arange(0, 32)
    if experts is None:
        row = block * ROWS + tl.arange(0, ROWS)
        copy = 0
        is_row = row < rows
    else:  # each row has its own expert, and so its own program
        row = block + tl.arange(0, ROWS)
        copy = tl.load(experts + block)
        is_row = row == block
    first = (copy * tiles + tile).to(tl.int64) * steps
    begin = part * share
    end = tl.minimum(steps, begin + share)
    inputs = x + row[None, :] * INPUTS
    total = tl.zeros((64, ROWS), tl.float32)
    width: tl.constexpr = 64 if FORMAT == "bf16" or FORMAT == "int8" else 32
    codes += first * 64 * width
    for step in tl.range(begin, end, num_stages=4):  # said here, it makes 32-bit headers load ahead too
        weights = tl.load(codes + (step * 64 + lanes[:, None]) * width + tl.arange(0, width)[None, :])
        if headers is not None:
            header = tl.load(headers + (first + step) * 64 + lanes)
        if width == 64:
            if FORMAT == "int8":
                weights = narrow(weights.to(tl.float32) * _bf16_scale(header))
            column = step * 64 + lanes[:, None]
            total = dot(weights, tl.load(inputs + column, is_row[None, :] & (column < INPUTS), 0.0), total)
        else:
            for half in tl.static_range(2):
                unpacked = _four_bits(weights.to(tl.int32), header >> 16 * half, FORMAT, half)
                column = step * 64 + 32 * half + halves[:, None]
                total = dot(unpacked, tl.load(inputs + column, is_row[None, :] & (column < INPUTS), 0.0), total)
    output = tile * 64 + lanes[:, None]
    if bias is not None:
        biased = tl.where(part == 0, OUTPUTS, 0)  # Triton 3.9's interpreter cannot put `part == 0` into a mask
        total += tl.load(bias + copy * OUTPUTS + output, output < biased, 0.0)
    tl.store(out + (part * rows + row[None, :]) * OUTPUTS + output, total, is_row[None, :] & (output < OUTPUTS))


@dataclass(frozen=True)
class Tiles:
    """A matrix on the card, in the order in which `multiply` reads it."""

    format: Format
    outputs: int
    inputs: int
    codes: Tensor
    headers: Tensor | None  # for a row of a tile: one int16, or with four bits two in an int32

    @classmethod
    def of(cls, matrix: Matrix, device: torch.device) -> "Tiles":
        steps = triton.cdiv(matrix.columns, BLOCK)

        def into_tiles(rows: Tensor) -> Tensor:
            return rows.view(-1, BLOCK, steps, rows.shape[1] // steps).transpose(1, 2)

        codes, headers = gather(matrix, device, into_tiles)
        if matrix.format == "bf16":
            return cls(matrix.format, matrix.rows, matrix.columns, codes, None)
        if matrix.format != "int8":
            headers = headers.view(torch.int32)
        return cls(matrix.format, matrix.rows, matrix.columns, codes, headers)

    @property
    def parts(self) -> int:
        tiles = triton.cdiv(self.outputs, BLOCK)
        steps = triton.cdiv(self.inputs, BLOCK)
        return max(1, min(triton.cdiv(_PROGRAMS, tiles), _MAX_PARTS, steps // _LEAST_STEPS))


def multiply(x: Tensor, matrix: Tiles, bias: Tensor | None, experts: Tensor | None) -> Tensor:
    """Return [parts, rows, outputs] in float32, for contiguous bfloat16 rows."""
    rows = len(x)
    parts = matrix.parts
    block = 16 if rows <= 16 or experts is not None else 32
    out = x.new_empty(parts, rows, matrix.outputs, dtype=torch.float32)
    row_blocks = triton.cdiv(rows, block) if experts is None else rows
    grid = (row_blocks, triton.cdiv(matrix.outputs, BLOCK), parts)
    shape = matrix.outputs, matrix.inputs, matrix.format, parts, block
    _multiply[grid](x, matrix.codes, matrix.headers, bias, experts, out, rows, *shape, num_warps=4)
    return out
