"""Attention over the paged cache, row by row.

Each kind of state has a `table` with three int64s for each row: its position, or -1 for padding; the address of its
stream's page table; and the first layer in those pages. A layer is given by its rank among the layers of its kind.
Page p always goes to program p % SPLITS, whatever the batch.
"""

import triton
import triton.language as tl

from layerswarm.engine.cuda.common import dot, narrow, read
from layerswarm.model.formats import PAGE_TOKENS

SPLITS = tl.constexpr(8)
PAGE = tl.constexpr(PAGE_TOKENS)
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _keys_in(table: tl.tensor, row: tl.tensor, page: tl.tensor, layer: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    """Return where one layer's keys begin in a page, in which a token takes `SLOT` values. Its values follow them."""
    pages = tl.load(table + 3 * row + 1).to(tl.pointer_type(tl.int64))
    start = tl.multiple_of(tl.load(pages + page).to(tl.pointer_type(tl.bfloat16)), 16)
    return start + (layer - tl.load(table + 3 * row + 2)) * (2 * PAGE * SLOT)


@triton.jit
def _rotated(
    head: tl.tensor,
    lane: tl.tensor,
    mask: tl.tensor,
    part_stride: tl.tensor,
    PARTS: tl.constexpr,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tensor:
    values = read(head + lane, mask, part_stride, PARTS)
    if HALF > 0:
        partner = read(
            head + tl.where(lane < HALF, lane + HALF, lane - HALF), mask & (lane < 2 * HALF), part_stride, PARTS
        )
        values = tl.where(lane < 2 * HALF, values * cos + tl.where(lane < HALF, -partner, partner) * sin, values)
    return values


@triton.jit(do_not_specialize=["layer"])
def remember(
    q: tl.tensor,
    q_stride: tl.tensor,
    q_part_stride: tl.tensor,
    Q_PARTS: tl.constexpr,
    k: tl.tensor,
    k_stride: tl.tensor,
    k_part_stride: tl.tensor,
    K_PARTS: tl.constexpr,
    v: tl.tensor,
    v_stride: tl.tensor,
    v_part_stride: tl.tensor,
    V_PARTS: tl.constexpr,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    HALF: tl.constexpr,
    queries: tl.tensor,
    table: tl.tensor,
    layer: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotate one head's query and, for the first heads, also put a key and a value into their page."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    lane = tl.arange(0, BLOCK)
    position = tl.load(table + 3 * row)
    mask = lane < SIZE
    cos = 1.0
    sin = 0.0
    if HALF > 0:
        angle = position.to(tl.float32) * tl.load(frequencies + lane % HALF)
        cos = tl.cos(angle) * magnitude
        sin = tl.sin(angle) * magnitude
    query = _rotated(q + row * q_stride + head * SIZE, lane, mask, q_part_stride, Q_PARTS, cos, sin, HALF)
    tl.store(queries + (row * HEADS + head) * SIZE + lane, narrow(query), mask)
    if (head < KV_HEADS) & (position >= 0):
        slot = _keys_in(table, row, position // PAGE, layer, KV_HEADS * PADDED)
        slot += (position % PAGE * KV_HEADS + head) * PADDED
        key = _rotated(k + row * k_stride + head * SIZE, lane, mask, k_part_stride, K_PARTS, cos, sin, HALF)
        value = read(v + row * v_stride + head * SIZE + lane, mask, v_part_stride, V_PARTS)
        tl.store(slot + lane, narrow(key), mask)
        tl.store(slot + PAGE * KV_HEADS * PADDED + lane, narrow(value), mask)


@triton.jit(do_not_specialize=["layer", "window"])
def attend(
    queries: tl.tensor,
    sums: tl.tensor,
    states: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    GROUP_BLOCK: tl.constexpr,
    table: tl.tensor,
    layer: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For the queries of one KV head, over some pages: weighted values, the largest score and the denominator."""
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    member = tl.arange(0, GROUP_BLOCK)
    lane = tl.arange(0, BLOCK)
    slot = tl.arange(0, PAGE)
    head = row * HEADS + kv_head * (HEADS // KV_HEADS) + member
    is_head = member < HEADS // KV_HEADS
    position = tl.load(table + 3 * row).to(tl.int32)
    oldest = tl.maximum(position - window + 1, 0)
    query = tl.load(queries + head[:, None] * SIZE + lane[None, :], is_head[:, None] & (lane[None, :] < SIZE), 0.0)
    total = tl.zeros((GROUP_BLOCK, BLOCK), tl.float32)
    peak = tl.full((GROUP_BLOCK,), _LOWEST, tl.float32)
    denominator = tl.zeros((GROUP_BLOCK,), tl.float32)
    offsets = (slot[:, None] * KV_HEADS + kv_head) * PADDED + lane[None, :]
    first_page = oldest // PAGE + (split + SPLITS - oldest // PAGE % SPLITS) % SPLITS
    for page in range(first_page, (position + PAGE) // PAGE, SPLITS):
        keys = _keys_in(table, row, page, layer, KV_HEADS * PADDED) + offsets
        is_seen = (page * PAGE + slot >= oldest) & (page * PAGE + slot <= position)
        mask = is_seen[:, None] & (lane[None, :] < PADDED)
        scores = dot(query, tl.trans(tl.load(keys, mask, 0.0)), tl.zeros((GROUP_BLOCK, PAGE), tl.float32))
        scores = tl.where(is_seen[None, :], scores * scale, _LOWEST)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        shrink = tl.exp(peak - higher)
        total = dot(narrow(weights), tl.load(keys + PAGE * KV_HEADS * PADDED, mask, 0.0), total * shrink[:, None])
        peak = higher
        denominator = denominator * shrink + tl.sum(weights, 1)
    place = head * SPLITS + split
    tl.store(sums + place[:, None] * BLOCK + lane[None, :], total, is_head[:, None])
    tl.store(states + 2 * place, peak, is_head)
    tl.store(states + 2 * place + 1, denominator, is_head)


@triton.jit
def combine(
    sums: tl.tensor,
    states: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head = tl.program_id(0)  # counted through all rows
    lane = tl.arange(0, BLOCK)
    place = head * SPLITS + tl.arange(0, SPLITS)
    peaks = tl.load(states + 2 * place)
    peak = tl.max(peaks)
    if sinks is not None:  # a sink is a score with no value
        sink = tl.load(sinks + head % HEADS)
        peak = tl.maximum(peak, sink)
    shares = tl.exp(peaks - peak)
    denominator = tl.sum(shares * tl.load(states + 2 * place + 1))
    if sinks is not None:
        denominator += tl.exp(sink - peak)
    total = tl.sum(shares[:, None] * tl.load(sums + place[:, None] * BLOCK + lane[None, :]), 0)
    tl.store(out + head * SIZE + lane, narrow(total / tl.where(denominator == 0, 1.0, denominator)), lane < SIZE)
