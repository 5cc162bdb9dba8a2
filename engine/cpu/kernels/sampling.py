"""The loops over the vocabulary with which `engine/sampler.py` chooses a token."""

from typing import Any

import numpy as np

from layerswarm.engine.cpu.jit import kernel, routine
from layerswarm.engine.cpu.kernels.maths import HALF, ZERO, bits_of, exp, largest, log, sum_of

RULED_OUT = np.float32(-np.inf)


@routine
def _scramble(number: Any) -> Any:
    """MurmurHash3's 32-bit finalizer."""
    number = np.uint32(np.uint32(number ^ (number >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    number = np.uint32(np.uint32(number ^ (number >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(number ^ (number >> np.uint32(16)))


@kernel
def token_logprob(logits: Any, token: int, weights: Any) -> Any:
    peak = largest(logits.ctypes.data, len(logits))
    for i in range(len(logits)):
        weights[i] = exp(logits[i] - peak)
    total = sum_of(weights.ctypes.data, len(logits))
    return logits[token] - peak - log(total) if total > ZERO else np.float32(np.nan)


@kernel
def perturb(logits: Any, temperature: Any, key_low: int, key_high: int, weights: Any, scores: Any) -> None:
    peak = largest(logits.ctypes.data, len(logits))
    for i in range(len(logits)):
        scaled = (logits[i] - peak) / temperature
        weights[i] = exp(scaled)
        bits = _scramble(np.uint32(_scramble(np.uint32(i ^ key_low)) + np.uint32(key_high)))
        # Large noise comes from a uniform near 1, so work with its distance from 1, which float32 holds finely.
        gap = (np.float32(np.int32(bits >> np.uint32(1))) + HALF) * np.float32(0.99999994 / 2**31)
        series = gap * (np.float32(1) + gap * (HALF + gap * np.float32(1 / 3)))
        scores[i] = scaled - log(series if gap < np.float32(0.01) else -log(np.float32(1) - gap))


@kernel
def keep_or_rule_out(logits: Any, token: int, top_p: Any, weights: Any, scores: Any) -> bool:
    """Say whether the likelier tokens leave room for this one. If not, rule out it and all that rank below."""
    own = logits[token]
    above = 0
    total = 0
    for i in range(len(logits)):
        # As integers, the weights can be added in any order. 2^23 + w holds w's integer part in its low bits.
        coarse = weights[i] * np.float32(2**22)
        whole = coarse + np.float32(2**23)
        fine = (coarse - (whole - np.float32(2**23))) * np.float32(2**18) + np.float32(1.5 * 2**23)
        weight = ((bits_of(whole) - 0x4B000000) << 18) + (bits_of(fine) - 0x4B400000)
        total += weight
        above += weight if (logits[i] > own) | ((logits[i] == own) & (i < token)) else 0
    if above == 0 or above < top_p * np.float64(total) or not scores[token] > RULED_OUT:
        return True
    for i in range(len(logits)):
        scores[i] = scores[i] if (logits[i] > own) | ((logits[i] == own) & (i < token)) else RULED_OUT
    return False
