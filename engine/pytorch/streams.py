"""What n-grams add to the residual streams, in plain torch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from layerswarm.engine.kv_cache import Extension
from layerswarm.engine.recurrent_state import RecurrentState
from layerswarm.model.formats import delta_sizes
from layerswarm.model.spec import ModelSpec, Ngrams
from layerswarm.protocol.messages import Precision

_LEAST_MATCH = 1e-6


def gate_by_match(keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
    size = value.shape[1]
    match = torch.unflatten(keys * queries, 1, (-1, size)).sum(-1, keepdim=True) / math.sqrt(size)
    signed_root = match.abs().clamp(min=_LEAST_MATCH).sqrt() * match.sign()
    return (signed_root.sigmoid() * value[:, None]).flatten(1)


def convolve(
    spec: ModelSpec, layer: int, extension: Extension, x: Tensor, taps: Tensor, precision: Precision
) -> Tensor:
    """Log one stream's new rows behind its delta net's inputs, and convolve them with the earlier ones."""
    kind = spec.layers[layer].state_kind
    cache, position, count = extension
    state = cache.states[kind]
    assert isinstance(state, RecurrentState)
    assert state.log is not None
    assert kind.delta_net is not None
    assert kind.ngrams is not None
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    inputs = torch.as_tensor(state.log.rows).view(state.log.tokens, len(state.ranks), -1)
    own = inputs[:, state.ranks.index(spec.state_rank(layer)), delta_sizes(kind.delta_net, precision).input_bytes :]
    logged = own.view(dtype)[:, : x.shape[1]]

    history = kind.ngrams.history
    slots = torch.arange(max(0, position - history), position + count, device=x.device) % state.log.tokens
    rounded = x.detach().to(dtype)
    logged[slots[-count:]] = rounded
    rows = torch.cat([logged[slots[:-count]].float(), x + (rounded.float() - x.detach())])
    return convolve_last(kind.ngrams, rows, taps, count)


def convolve_last(ngrams: Ngrams, rows: Tensor, taps: Tensor, count: int) -> Tensor:
    """Return the results of so many final rows. Those before are their history, and zeros stand for the rest of it."""
    windows = functional.pad(rows, (0, 0, ngrams.history + count - len(rows), 0)).unfold(0, ngrams.history + 1, 1)
    return functional.silu((windows[..., :: ngrams.length] * taps.view(rows.shape[1], -1)).sum(-1))
