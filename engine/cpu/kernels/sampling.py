"""Choosing tokens, and their log-probabilities.

Sampling is the Gumbel-max trick with noise that is a function of (seed, position, token id). It keeps no state,
so any node that takes over a stream samples what the old one would have.
"""

from typing import Any, NamedTuple

import numpy as np

from layerswarm.engine.cpu.jit import kernel, routine
from layerswarm.engine.cpu.kernels.maths import HALF, ZERO, bits_of, exp, largest, log, sum_of
from layerswarm.protocol.messages import Sampling
from layerswarm.protocol.tensors import Floats

_GREEDY_BELOW = 1e-6
_SPARE = 16  # sums read this far past the end
_OUT = np.float32(-np.inf)


class Draw(NamedTuple):
    """All that sampling needs if no option rules tokens out."""

    temperature: float  # 0 is greedy
    key_low: int
    key_high: int

    @classmethod
    def of(cls, sampling: Sampling, position: int) -> "Draw":
        key = _mix(_mix(sampling.seed) + position)
        temperature = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0
        return cls(temperature, key & 0xFFFFFFFF, key >> 32)


class Sampler:
    """Chooses tokens from logits on the CPU. It reuses its buffers, so it serves one thread at a time."""

    def __init__(self, vocab_size: int) -> None:
        buffers = np.zeros((3, vocab_size + _SPARE), np.float32)[:, :vocab_size]
        self._logits = buffers[0]
        self._weights = buffers[1]
        self._scores = buffers[2]

    def logprob(self, logits: Floats, token: int) -> float:
        """Return a token's log-probability under the model's own distribution; NaN if any logit is."""
        self._logits[:] = logits
        return float(_logprob(self._logits, token, self._weights))

    def sample(self, logits: Floats, sampling: Sampling, position: int) -> int:
        """Choose the token that stands at `position`."""
        if sampling.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        self._logits[:] = logits
        if 0 < sampling.top_k < len(logits):
            edge = np.partition(logits, -sampling.top_k)[-sampling.top_k]
            self._logits[logits < edge] = _OUT
            tied_room = sampling.top_k - np.count_nonzero(logits > edge)
            self._logits[np.flatnonzero(logits == edge)[tied_room:]] = _OUT
        _, key_low, key_high = Draw.of(sampling, position)
        temperature = np.float32(sampling.temperature)
        top_p = np.float32(sampling.top_p)
        _perturb(self._logits, temperature, key_low, key_high, self._weights, self._scores)
        if sampling.min_p:
            self._scores[self._weights < np.float32(sampling.min_p)] = _OUT
        while True:  # the best score among the allowed tokens is a sample of the allowed tokens
            token = int(self._scores.argmax())
            if top_p >= 1 or _keep_or_rule_out(self._logits, token, top_p, self._weights, self._scores):
                return token


def _mix(number: int) -> int:
    """SplitMix64."""
    number = (number + 0x9E3779B97F4A7C15) % 2**64
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    number = (number ^ number >> 27) * 0x94D049BB133111EB % 2**64
    return number ^ number >> 31


@routine
def _scramble(number: Any) -> Any:
    """MurmurHash3's 32-bit finalizer."""
    number = np.uint32(np.uint32(number ^ (number >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    number = np.uint32(np.uint32(number ^ (number >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(number ^ (number >> np.uint32(16)))


@kernel
def _logprob(logits: Any, token: int, weights: Any) -> Any:
    peak = largest(logits.ctypes.data, len(logits))
    for i in range(len(logits)):
        weights[i] = exp(logits[i] - peak)
    total = sum_of(weights.ctypes.data, len(logits))
    return logits[token] - peak - log(total) if total > ZERO else np.float32(np.nan)


@kernel
def _perturb(logits: Any, temperature: Any, key_low: int, key_high: int, weights: Any, scores: Any) -> None:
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
def _keep_or_rule_out(logits: Any, token: int, top_p: Any, weights: Any, scores: Any) -> bool:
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
    if above == 0 or above < top_p * np.float64(total) or not scores[token] > _OUT:
        return True
    for i in range(len(logits)):
        scores[i] = scores[i] if (logits[i] > own) | ((logits[i] == own) & (i < token)) else _OUT
    return False
