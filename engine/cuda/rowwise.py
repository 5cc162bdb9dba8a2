"""The small operations. Each first adds up the parts of the product before it, and a residual if one is due."""

import triton
import triton.language as tl

from layerswarm.engine.cuda.common import narrow, read


@triton.jit
def norm(
    x: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    PARTS: tl.constexpr,
    residual: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    column = tl.program_id(1) * RUN + lane
    mask = lane < RUN
    values = read(x + row * row_stride + column, mask, part_stride, PARTS)
    if residual is not None:
        values += tl.load(residual + row * WIDTH + column, mask, 0.0)
        tl.store(sums + row * WIDTH + column, values, mask)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values) / RUN, 0.0)
    values *= tl.load(weight + lane, mask, 0.0) / tl.sqrt(tl.sum(values * values) / RUN + eps)
    if bias is not None:
        values += tl.load(bias + lane, mask, 0.0)
    tl.store(out + row * WIDTH + column, narrow(values), mask)


@triton.jit
def settle(
    x: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    PARTS: tl.constexpr,
    residual: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = read(x + row * row_stride + column, column < WIDTH, part_stride, PARTS)
    values += tl.load(residual + row * WIDTH + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, narrow(values).to(tl.float32), column < WIDTH)


@triton.jit
def activate(
    x: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    PARTS: tl.constexpr,
    up: tl.tensor,
    out: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`up`, if there is one, is a further slice of the same product."""
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = read(x + row * row_stride + column, column < WIDTH, part_stride, PARTS)
    if KIND == "clamped_swiglu":
        gate = tl.minimum(gate, 7.0, propagate_nan=tl.PropagateNan.ALL)
        values = gate * tl.sigmoid(1.702 * gate)
    elif KIND == "silu":
        values = gate * tl.sigmoid(gate)
    else:  # the tanh GELU, since (1 + tanh u) / 2 is sigmoid(2u)
        values = gate * tl.sigmoid(1.5957691216 * gate * (1.0 + 0.044715 * gate * gate))
    if up is not None:
        factor = read(up + row * row_stride + column, column < WIDTH, part_stride, PARTS)
        if KIND == "clamped_swiglu":
            factor = tl.clamp(factor, -7.0, 7.0, propagate_nan=tl.PropagateNan.ALL) + 1.0
        values *= factor
    tl.store(out + row * WIDTH + column, narrow(values), column < WIDTH)
