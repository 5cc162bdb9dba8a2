"""Modules whose work a swarm does. They have no parameters: gradients flow through them to whatever comes before."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from layerswarm.client import LocalError, Swarm
from layerswarm.client.inputs import read_layers
from layerswarm.client.research import IGNORED_LABEL
from layerswarm.common.units import Range, format_ranges

T = TypeVar("T")

_SEQUENCES_AT_ONCE = 8


def _for_each(work: Callable[..., T], *batches: Tensor) -> list[T]:
    """Send several sequences at once, so that all hops have work."""
    arrays = [(each.float() if each.is_floating_point() else each).numpy(force=True) for each in batches]
    with ThreadPoolExecutor(_SEQUENCES_AT_ONCE) as pool:
        return list(pool.map(work, *arrays))


def _stack_like(arrays: Iterable[Any], x: Tensor) -> Tensor:
    return torch.from_numpy(np.stack(list(arrays))).to(x.device, x.dtype if x.is_floating_point() else torch.float32)


def _is_batch(x: Tensor) -> bool:
    sequence_dimensions = 2 if x.is_floating_point() else 1
    if x.ndim not in (sequence_dimensions, sequence_dimensions + 1) or not x.numel():
        raise LocalError("The input is ids [tokens] or rows [tokens, hidden], or a batch of either.")
    return x.ndim > sequence_dimensions


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, swarm: Swarm, layers: Range) -> Tensor:
        context.save_for_backward(x)
        context.differentiate = partial(swarm.backward, layers=layers)
        return _stack_like(_for_each(partial(swarm.forward, layers=layers), x), x)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x,) = context.saved_tensors
        return _stack_like(_for_each(context.differentiate, x, gradient), x), None, None


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, labels: Tensor, swarm: Swarm) -> Tensor:
        counts = (labels[:, 1:] != IGNORED_LABEL).sum(1).cpu()
        is_sent = (counts > 0) | ~counts.any()  # the swarm refuses a batch without any label
        results = _for_each(swarm.gradients, x[is_sent], labels[is_sent])
        shares = (counts[is_sent] / counts.sum()).tolist()
        at_sent = _stack_like((share * each.inputs for share, each in zip(shares, results, strict=True)), x)
        context.at_input = at_sent.new_zeros(len(x), *at_sent.shape[1:])
        context.at_input[is_sent] = at_sent
        return torch.tensor(
            sum(share * each.loss for share, each in zip(shares, results, strict=True)), device=x.device
        )

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.at_input, None, None


class RemoteLayers(torch.nn.Module):
    """A range of a swarm's layers, by default all, with the swarm's adapter if it has one.

    It takes rows [tokens, hidden], or from layer 0 also ids [tokens], with or without a batch in front. Pad a batch on
    the right: no token sees a later one, so that needs no mask.
    """

    def __init__(self, swarm: Swarm, layers: Range | None = None) -> None:
        super().__init__()
        self.swarm = swarm
        self.layers = read_layers(layers, swarm.spec)

    def forward(self, x: Tensor) -> Tensor:
        is_batch = _is_batch(x)
        rows: Tensor = _Layers.apply(x if is_batch else x[None], self.swarm, self.layers)  # type: ignore[no-untyped-call]
        return rows if is_batch else rows[0]

    def extra_repr(self) -> str:
        return f"layers={format_ranges(self.layers)}"


class RemoteLoss(torch.nn.Module):
    """The whole model with its head and its loss, so that no logits reach the client.

    It takes embeddings or ids, and labels as transformers does. It gives the mean cross-entropy over the labels.
    """

    def __init__(self, swarm: Swarm) -> None:
        super().__init__()
        self.swarm = swarm

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        if not _is_batch(x):
            x = x[None]
            labels = labels[None]
        if labels.shape != x.shape[:2]:
            raise LocalError(f"labels must have a token id, or {IGNORED_LABEL}, for each position of the input.")
        loss: Tensor = _Loss.apply(x, labels, self.swarm)  # type: ignore[no-untyped-call]
        return loss
