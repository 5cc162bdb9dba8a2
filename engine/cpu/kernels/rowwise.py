"""Operations that treat each row by itself."""

import math
from typing import Any

import numpy as np

from layerswarm.engine.cpu.jit import routine
from layerswarm.engine.cpu.kernels.maths import ONE, ZERO, cos_sin, round_to_bf16, sigmoid, sum_of, sum_of_squares
from layerswarm.engine.cpu.memory import floats
from layerswarm.engine.cpu.program import Curve

_TWO, _LIMIT, _SWISH = np.float32(2), np.float32(7), np.float32(1.702)
_GELU_LINEAR, _GELU_CUBIC = np.float32(1.5957691216057308), np.float32(0.07135481627260025)  # 2√(2/π), times 0.044715


@routine
def norm(step: Any, row: int) -> None:
    """Norm each run of `depth` values. With a bias, it is a LayerNorm."""
    size, weight, bias = step.depth, floats(step.weight), floats(step.bias)
    for first in range(0, step.width, size):
        source, target = step.x + row * step.x_stride + 4 * first, step.out + row * step.out_stride + 4 * first
        x, out = floats(source), floats(target)
        mean = sum_of(source, size) / np.float32(size) if step.bias else ZERO
        for i in range(size):
            out[i] = x[i] - mean
        scale = ONE / np.float32(math.sqrt(sum_of_squares(target, size) / np.float32(size) + step.scalar))
        for i in range(size):
            out[i] = out[i] * scale * weight[i]
        if step.bias:
            for i in range(size):
                out[i] += bias[i]


@routine
def add(step: Any, row: int) -> None:
    x, y = floats(step.x + row * step.x_stride), floats(step.y + row * step.y_stride)
    out = floats(step.out + row * step.out_stride)
    for i in range(step.width):
        out[i] = x[i] + y[i]


@routine
def settle(step: Any, row: int) -> None:
    x, out = floats(step.x + row * step.x_stride), floats(step.out + row * step.out_stride)
    for i in range(step.width):
        out[i] = round_to_bf16(x[i])


@routine
def rotate(step: Any, row: int, position: int, scratch: int) -> None:
    """Apply RoPE in place."""
    half, frequencies = step.depth // 2, floats(step.weight)
    cos, sin = floats(scratch), floats(scratch + 4 * half)
    for i in range(half):
        c, s = cos_sin(np.float64(np.float32(position) * frequencies[i]))  # models learnt the float32 angle
        cos[i], sin[i] = np.float32(c) * step.scalar, np.float32(s) * step.scalar
    for first in range(0, step.width, step.head_dim):
        head = step.x + row * step.x_stride + 4 * first
        low, high = floats(head), floats(head + 4 * half)
        for i in range(half):
            low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]


@routine
def activate(step: Any, row: int) -> None:
    """Apply a curve to `x`, and multiply by `y` if there is one."""
    x, y = floats(step.x + row * step.x_stride), floats(step.y + row * step.y_stride)
    out, width, cap = floats(step.out + row * step.out_stride), step.width, step.scalar
    if step.variant == Curve.CLAMPED_SWIGLU:
        for i in range(width):
            gate = _LIMIT if x[i] > _LIMIT else x[i]
            up = _LIMIT if y[i] > _LIMIT else -_LIMIT if y[i] < -_LIMIT else y[i]
            out[i] = (up + ONE) * (gate * sigmoid(_SWISH * gate))
        return
    if step.variant == Curve.SILU:
        for i in range(width):
            out[i] = x[i] * sigmoid(x[i])
    elif step.variant == Curve.GELU_TANH:
        for i in range(width):
            out[i] = x[i] * sigmoid(x[i] * (_GELU_LINEAR + _GELU_CUBIC * x[i] * x[i]))
    else:
        for i in range(width):
            out[i] = cap * (_TWO * sigmoid(_TWO * x[i] / cap) - ONE)
    if step.y:
        for i in range(width):
            out[i] *= y[i]
