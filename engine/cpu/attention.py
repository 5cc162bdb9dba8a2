"""Attention over a paged cache.

For each layer and KV head, a page holds keys [head_dim, 64 tokens] and then values [64 tokens, head_dim], in bf16,
with `head_dim` padded to a multiple of 16. The softmax is updated page by page. Pages begin at fixed positions, and
one that a token cannot see leaves its sums untouched, so a token's result does not depend on its neighbours.
"""

from typing import Any

from numba.core import types

from layerswarm.engine.cpu.emit import F32, I32, Value, instruction, loop, vector
from layerswarm.engine.cpu.jit import routine
from layerswarm.engine.cpu.maths import LOWEST, ONE, ZERO, emit_exp, emit_fold, emit_larger, sum_of, to_bf16
from layerswarm.engine.cpu.memory import floats, int16s, int64s
from layerswarm.engine.cpu.tiles import accumulate_tile
from layerswarm.model.formats import PAGE_TOKENS

QUERIES_PER_TASK = 48  # they share each page while it is in the first-level cache
_STATE_BYTES = 128  # of one query: 16 lanes of the softmax's denominator, then its largest score


def scratch_bytes(queries: int, head_dim: int) -> int:
    return queries * (8 * (head_dim + 16) + _STATE_BYTES) + 6 * 4 * PAGE_TOKENS


@routine
def _keys(step: Any, token: Any, page: int, kv_head: int) -> int:
    head_bytes = 4 * PAGE_TOKENS * ((step.head_dim + 15) // 16 * 16)
    offset = ((step.layer - token.first_layer) * step.kv_heads + kv_head) * head_bytes
    return int(int64s(token.pages)[page] + offset)


@routine
def remember(step: Any, token: Any, row: int, kv_head: int) -> None:
    """Write a token's key (`x`) and value (`y`) to its page."""
    size, slot = step.head_dim, token.position % PAGE_TOKENS
    padded = (size + 15) // 16 * 16
    block = _keys(step, token, token.position // PAGE_TOKENS, kv_head)
    key, value = (
        floats(step.x + row * step.x_stride + 4 * kv_head * size),
        floats(step.y + row * step.y_stride + 4 * kv_head * size),
    )
    keys, values = int16s(block + 2 * slot), int16s(block + 2 * padded * (PAGE_TOKENS + slot))
    for i in range(size):
        keys[i * PAGE_TOKENS] = to_bf16(key[i])
    for i in range(size):
        values[i] = to_bf16(value[i])


@instruction(types.void, *[types.int64] * 6)
def _weigh(scores: Value, first: Value, last: Value, state: Value, sums: Value, width: Value) -> None:
    """Turn one page's scores into weights, zero outside `first` to `last`, and rescale what came before."""
    lanes = range(0, PAGE_TOKENS, 16)
    before, after = ((edge.convert("trunc", I32)).splat() for edge in (first - 1, last + 1))
    slots = [Value(scores.builder, vector(I32)(list(range(lane, lane + 16)))) for lane in lanes]
    seen = [(slot > before) & (slot < after) for slot in slots]
    values = [
        mask.choose((scores + 4 * lane).load(vector(F32)), LOWEST) for mask, lane in zip(seen, lanes, strict=True)
    ]
    old_peak = (state + 64).load(F32)
    peaks = emit_larger(emit_larger(values[0], values[1]), emit_larger(values[2], values[3]))
    peak = emit_larger(emit_fold(peaks, emit_larger), old_peak)
    (state + 64).store(peak)
    with scores.builder.if_then((peak > old_peak).raw):
        shrink = emit_exp(old_peak - peak).splat()
        state.store(state.load(vector(F32)) * shrink)
        with loop(width // 16) as index:
            (sums + index * 64).store((sums + index * 64).load(vector(F32)) * shrink)
    total = state.load(vector(F32))
    for mask, value, lane in zip(seen, values, lanes, strict=True):
        weights = mask.choose(emit_exp(value - peak.splat()), 0.0)
        (scores + 4 * lane).store(weights)
        total += weights
    state.store(total)


@routine
def attend(step: Any, token: Any, first_row: int, rows: int, kv_head: int, scratch: int) -> None:
    """Attend for consecutive tokens of one stream, from `token` on, with all query heads of one KV head."""
    size, group = step.head_dim, step.heads // step.kv_heads
    padded, count = (size + 15) // 16 * 16, rows * group
    stride, score_stride = 4 * padded, 4 * PAGE_TOKENS
    queries, sums, states = scratch, scratch + count * stride, scratch + 2 * count * stride
    scores = states + count * _STATE_BYTES
    for query in range(count):
        head = kv_head * group + query % group
        x = floats(step.x + (first_row + query // group) * step.x_stride + 4 * head * size)
        scaled, total = floats(queries + query * stride), floats(sums + query * stride)
        for i in range(size):
            scaled[i] = x[i] * step.scalar
        for i in range(padded):
            total[i] = ZERO
        state = floats(states + query * _STATE_BYTES)
        for i in range(16):
            state[i] = ZERO
        state[16] = LOWEST
        if step.bias:  # a sink is a score with no value
            state[0], state[16] = ONE, floats(step.bias)[head]

    end = token.position + rows
    window = step.window if step.window else end
    last_page = (end - 1) // PAGE_TOKENS
    for page in range(max(0, token.position - window + 1) // PAGE_TOKENS, last_page + 1):
        keys, next_keys = _keys(step, token, page, kv_head), _keys(step, token, min(page + 1, last_page), kv_head)
        values, filled = keys + 2 * padded * PAGE_TOKENS, min(PAGE_TOKENS, end - page * PAGE_TOKENS)
        for first in range(0, count, 6):
            tile = min(6, count - first)
            for i in range(tile * PAGE_TOKENS):
                floats(scores)[i] = ZERO
            tile_queries, tile_sums = queries + first * stride, sums + first * stride
            accumulate_tile(tile, tile_queries, stride, keys, size, PAGE_TOKENS, scores, score_stride, values)
            for i in range(tile):
                own = token.position + (first + i) // group - page * PAGE_TOKENS
                state_at = states + (first + i) * _STATE_BYTES
                _weigh(scores + i * score_stride, own - window + 1, own, state_at, tile_sums + i * stride, padded)
            accumulate_tile(tile, scores, score_stride, values, filled, padded, tile_sums, stride, next_keys)

    for query in range(count):
        head = kv_head * group + query % group
        out = floats(step.out + (first_row + query // group) * step.out_stride + 4 * head * size)
        total, denominator = floats(sums + query * stride), sum_of(states + query * _STATE_BYTES, 16)
        for i in range(size):
            out[i] = total[i] / denominator
