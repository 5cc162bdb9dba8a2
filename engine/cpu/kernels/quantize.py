"""The search for each int4 group's scale and zero point."""

from typing import Any

import numpy as np

from layerswarm.engine.cpu.jit import kernel, routine
from layerswarm.engine.cpu.kernels.maths import HALF, ONE, ZERO, bits_of, from_bits, nearest

_TOP = np.float32(15)
_SPANS = (15.0, 14.0, 14.5, 15.3, 15.6, 15.9, 16.2, 16.6, 17.0)  # how many steps a group's range is cut into
_SMALLEST = np.float32(2.0**-24)
_LARGEST = np.float32(2.0**7)
_LANES = 64


@routine
def _level(x: Any) -> Any:
    return nearest(min(max(x, ZERO), _TOP))


@routine
def _storable(scale: Any) -> Any:
    """Round to five bits of exponent and five of mantissa."""
    bounded = scale if scale > _SMALLEST else _SMALLEST
    return from_bits((bits_of(bounded if bounded < _LARGEST else _LARGEST) + (1 << 17)) & -(1 << 18))


@kernel
def quantize_int4(groups: Any, importance: Any, levels: Any, headers: Any) -> None:
    """Fill `levels` [groups, 32, 64] and `headers` [groups, 64] for `groups` [groups, 32, 64] of 64 rows side by side.

    For several ways to lay 16 levels over a group, it assigns the weights to levels, fits scale and zero point by
    least squares weighted by `importance` [groups, 32], and keeps the best.
    """
    work = np.zeros((11, _LANES), np.float32)  # one value of each kind for each row
    low = work[0]
    high = work[1]
    inverse = work[2]
    shift = work[3]
    best = work[4]
    best_scale = work[5]
    best_zero = work[6]
    sum_x = work[7]  # weighted sums, of weights x and of their levels q
    sum_q = work[8]
    sum_qq = work[9]
    sum_qx = work[10]
    for g in range(len(groups)):
        x = groups[g]
        total = ZERO
        for n in range(_LANES):
            low[n] = ZERO
            high[n] = ZERO
            sum_x[n] = ZERO
            best[n] = np.inf
            best_scale[n] = _SMALLEST
            best_zero[n] = ZERO
        for k in range(32):
            weight = importance[g, k]
            total += weight
            for n in range(_LANES):
                lowest = min(low[n], x[k, n])
                highest = max(high[n], x[k, n])
                low[n] = lowest
                high[n] = highest
                sum_x[n] += weight * x[k, n]
        for span in _SPANS:
            for anchor in (ZERO, HALF, ONE):  # which part of the range keeps its place as the levels close up
                for n in range(_LANES):
                    inverse[n] = np.float32(span) / max(high[n] - low[n], _SMALLEST)
                    shift[n] = anchor * (_TOP - np.float32(span)) - low[n] * inverse[n]
                    sum_q[n] = ZERO
                    sum_qq[n] = ZERO
                    sum_qx[n] = ZERO
                for k in range(32):
                    weight = importance[g, k]
                    for n in range(_LANES):
                        level = _level(x[k, n] * inverse[n] + shift[n])
                        weighted = weight * level
                        sum_q[n] += weighted
                        sum_qq[n] += weighted * level
                        sum_qx[n] += weighted * x[k, n]
                for n in range(_LANES):
                    variance = total * sum_qq[n] - sum_q[n] * sum_q[n]
                    fitted = (total * sum_qx[n] - sum_q[n] * sum_x[n]) / variance
                    scale = _storable(fitted if variance > np.float32(1e-3) * total * total else ONE / inverse[n])
                    quarters = np.float32(4) * (sum_q[n] - sum_x[n] / scale) / total
                    zero = nearest(min(max(quarters, ZERO), np.float32(63))) * np.float32(0.25)
                    squares = sum_qq[n] + zero * (zero * total - np.float32(2) * sum_q[n])
                    error = scale * (scale * squares - np.float32(2) * (sum_qx[n] - zero * sum_x[n]))
                    better = error < best[n]
                    best[n] = error if better else best[n]
                    best_scale[n] = scale if better else best_scale[n]
                    best_zero[n] = zero if better else best_zero[n]
        for n in range(_LANES):
            headers[g, n] = ((bits_of(best_scale[n]) - (103 << 23)) >> 12) | np.int32(best_zero[n] * np.float32(4))
        for k in range(32):
            for n in range(_LANES):
                levels[g, k, n] = np.int32(_level(x[k, n] / best_scale[n] + best_zero[n]))
