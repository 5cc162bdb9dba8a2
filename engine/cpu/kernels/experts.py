"""Mixtures of experts. Each token's row is copied once per chosen expert, sorted by expert, and mixed back after.

A table of choices holds int64s: the number of experts in use; (expert, first row, rows) for each of them; and, from
`_picks` on, (expert, sorted row, the bits of its share) for each token and rank.
"""

from typing import Any

from layerswarm.engine.cpu.jit import routine
from layerswarm.engine.cpu.kernels.maths import ZERO, bits_of, exp, from_bits, largest, sum_of
from layerswarm.engine.cpu.memory import floats, int64s
from layerswarm.engine.cpu.program import MAX_ROWS


def table_bytes(experts: int, chosen: int) -> int:
    return 8 * (1 + 3 * experts + 3 * MAX_ROWS * chosen)


@routine
def _picks(step: Any, row: int) -> Any:
    return int64s(step.choices + 8 * (1 + 3 * step.experts + 3 * row * step.fanout))


@routine
def _choose_for_row(step: Any, row: int) -> None:
    address = step.x + row * step.x_stride
    picks = _picks(step, row)
    shares = floats(address)
    peak = largest(address, step.experts)
    for expert in range(step.experts):
        shares[expert] = exp(shares[expert] - peak)
    everyone = sum_of(address, step.experts)
    chosen = ZERO
    for rank in range(step.fanout):
        best = 0
        for expert in range(step.experts):
            if shares[expert] > shares[best]:
                best = expert
        share_bits = bits_of(shares[best])
        picks[3 * rank] = best
        picks[3 * rank + 2] = share_bits
        chosen += shares[best]
        shares[best] = -1.0
    for rank in range(step.fanout):
        picks[3 * rank + 2] = bits_of(from_bits(picks[3 * rank + 2]) / (chosen if step.variant else everyone))


@routine
def choose(step: Any, rows: int) -> None:
    """Fill the table from the router's scores, which are used up."""
    for row in range(rows):
        _choose_for_row(step, row)
    table = int64s(step.choices)
    picks = _picks(step, 0)
    used = 0
    placed = 0
    for expert in range(step.experts):
        first = placed
        for pick in range(rows * step.fanout):
            if picks[3 * pick] == expert:
                picks[3 * pick + 1] = placed
                placed += 1
        if placed > first:
            table[1 + 3 * used] = expert
            table[2 + 3 * used] = first
            table[3 + 3 * used] = placed - first
            used += 1
    table[0] = used


@routine
def expert_in_use(step: Any, index: int) -> tuple[int, int, int]:
    """Return an expert, its first row and its number of rows, which is 0 past the last expert in use."""
    table = int64s(step.choices)
    if index >= table[0]:
        return 0, 0, 0
    return table[1 + 3 * index], table[2 + 3 * index], table[3 + 3 * index]


@routine
def spread(step: Any, row: int) -> None:
    x = floats(step.x + row * step.x_stride)
    picks = _picks(step, row)
    for rank in range(step.fanout):
        out = floats(step.out + picks[3 * rank + 1] * step.out_stride)
        for i in range(step.width):
            out[i] = x[i]


@routine
def mix(step: Any, row: int) -> None:
    out = floats(step.out + row * step.out_stride)
    picks = _picks(step, row)
    for i in range(step.width):
        out[i] = ZERO
    for rank in range(step.fanout):
        x = floats(step.x + picks[3 * rank + 1] * step.x_stride)
        share = from_bits(picks[3 * rank + 2])
        for i in range(step.width):
            out[i] += share * x[i]
