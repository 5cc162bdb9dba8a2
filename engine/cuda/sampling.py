"""Sampling on the card, with the CPU's noise, so that a row of logits need not cross the bus."""

import triton
import triton.language as tl


@triton.jit
def _scramble(number: tl.tensor) -> tl.tensor:
    number = (number ^ number >> 16) * tl.full((), 0x85EBCA6B, tl.uint32)
    number = (number ^ number >> 13) * tl.full((), 0xC2B2AE35, tl.uint32)
    return number ^ number >> 16


@triton.jit
def draw(logits: tl.tensor, draws: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """`draws` has each row's `Draw` as three float64s. `out` gets its token and log-probability."""
    row = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    temperature = tl.load(draws + 3 * row).to(tl.float32)
    logits = logits + row * VOCABULARY
    low = tl.load(draws + 3 * row + 1).to(tl.uint32)
    high = tl.load(draws + 3 * row + 2).to(tl.uint32)
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        peaks = tl.maximum(peaks, tl.load(logits + first + lane, first + lane < VOCABULARY, float("-inf")))
    peak = tl.max(peaks)
    weights = tl.zeros((BLOCK,), tl.float32)
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    tokens = lane
    for first in range(0, VOCABULARY, BLOCK):
        token = first + lane
        scores = tl.load(logits + token, token < VOCABULARY, float("-inf")) - peak
        weights += tl.exp(scores)
        if temperature > 0:
            bits = _scramble(_scramble(token.to(tl.uint32) ^ low) + high)
            gap = ((bits >> 1).to(tl.float32) + 0.5) * (0.99999994 / 2147483648.0)
            series = gap * (1.0 + gap * (0.5 + gap / 3.0))
            scores = scores / temperature - tl.log(tl.where(gap < 0.01, series, -tl.log(1.0 - gap)))
        tokens = tl.where(scores > best, token, tokens)
        best = tl.maximum(best, scores)
    chosen = tl.minimum(tl.min(tl.where(best == tl.max(best), tokens, VOCABULARY)), VOCABULARY - 1)
    tl.store(out + 2 * row, chosen.to(tl.float64))
    tl.store(out + 2 * row + 1, (tl.load(logits + chosen) - peak - tl.log(tl.sum(weights))).to(tl.float64))
