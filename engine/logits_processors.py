"""What a caller may do to logits before they are sampled. It needs only the ids, so any last hop does the same."""

from collections.abc import Sequence

import numpy as np

from layerswarm.protocol.messages import Sampling
from layerswarm.protocol.tensors import Floats


def steer(logits: Floats, sampling: Sampling, answer: Sequence[int], mask: bytes | None) -> Floats:
    """Return the logits with the bias, the penalties for the `answer` so far, and the mask applied."""
    if not (sampling.logit_bias or sampling.has_penalties or mask):
        return logits
    steered = logits.copy()
    for token, bias in sampling.logit_bias:
        if token < len(steered):
            steered[token] += np.float32(bias)
    if sampling.has_penalties and answer:
        tokens, counts = np.unique(np.asarray(answer), return_counts=True)
        steered[tokens] -= counts.astype(np.float32) * np.float32(sampling.frequency_penalty)
        steered[tokens] -= np.float32(sampling.presence_penalty)
    if mask:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(steered), bitorder="little")
        if allowed.any():
            steered[allowed == 0] = -np.inf
    return steered


def likeliest(logits: Floats, count: int) -> list[int]:
    """Return the likeliest tokens in order. Ties go to the lowest id."""
    count = min(count, len(logits))
    threshold = np.partition(logits, -count)[-count]
    candidates = np.flatnonzero(logits >= threshold)
    order = np.argsort(-logits[candidates], kind="stable")
    return [int(token) for token in candidates[order[:count]]]
