"""Runs a pass. It reads the weights and changes nothing, so any node that holds the layers gives the same."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from layerswarm.engine import edges, transformer
from layerswarm.engine.adapters import AdaptedLayer
from layerswarm.engine.pytorch.device import Resident, computing_on
from layerswarm.engine.pytorch.lora import Factors, Update, factors_of, updates_of
from layerswarm.engine.training.frozen import frozen
from layerswarm.engine.training.needs import LOSS_ROWS, Pass
from layerswarm.engine.training.operations import SequenceOperations
from layerswarm.engine.weights.units import Weights
from layerswarm.protocol.attachments import NO_TARGET, Array, LayerAdapter, TaskOutput


def run_pass(
    weights: Weights, work: Pass, device: str, threads: int, keeps_all: bool, pause: Callable[[], None]
) -> TaskOutput:
    """`pause` is called often, and may wait or raise."""
    torch.set_num_threads(threads)  # each calling thread has its own setting
    with computing_on(torch.device(device)), torch.set_grad_enabled(work.is_backward):
        runner = _Runner(weights, work, torch.device(device), pause)
        return runner.backward(keeps_all) if work.is_backward else runner.forward()


class _Runner:
    def __init__(self, weights: Weights, work: Pass, device: torch.device, pause: Callable[[], None]) -> None:
        self._weights = weights
        self._work = work
        self._device = device
        self._factors = [factors_of(layer, device) for layer in work.adapter]
        updates: dict[int, Sequence[Update]] = {}
        for layer, factors in zip(work.adapter, self._factors, strict=True):
            trained = [(down.requires_grad_(), up.requires_grad_()) for down, up in factors]
            updates.update(updates_of(layer, trained))
        resident = Resident(weights, device, partial(frozen, device=device, pause=pause))
        self._operations = SequenceOperations(weights, resident, work.inputs, updates)

    def forward(self) -> TaskOutput:
        hidden = self._run(range(*self._work.layers), self._input())
        if self._work.inputs.targets:
            loss, _ = self._loss(hidden)
            return TaskOutput(loss=loss)
        return TaskOutput(Array.exactly(hidden.cpu().numpy()))

    def backward(self, keeps_all: bool) -> TaskOutput:
        spec = self._weights.spec
        segments = self._work.segments(spec, keeps_all=keeps_all)
        inputs = [self._input()]
        with torch.no_grad():
            for segment in segments[:-1]:
                inputs.append(self._run(segment, inputs[-1]))
        given = self._work.inputs.gradient
        gradient = None if given is None else torch.tensor(given.floats(), device=self._device)
        loss = 0.0
        for segment in reversed(segments):
            x = inputs.pop().requires_grad_()
            hidden = self._run(segment, x)
            if gradient is None:
                loss, gradient = self._loss(hidden.detach())
            torch.autograd.backward((hidden * gradient).sum())  # given a gradient, torch would import SymPy
            gradient = x.grad
        assert gradient is not None
        if self._work.layers[0] == 0:  # each residual stream begins as a copy of the embeddings
            gradient = torch.unflatten(gradient, 1, (-1, spec.hidden_size)).sum(1)
        adapter = tuple(map(_gradients_of, self._work.adapter, self._factors))
        return TaskOutput(Array.of(gradient.cpu().numpy()), loss, adapter)

    def _input(self) -> Tensor:
        inputs = self._work.inputs
        is_first = self._work.layers[0] == 0
        rows = edges.first_input(self._weights, inputs) if is_first or inputs.rows is None else inputs.rows.floats()
        return torch.tensor(rows, device=self._device)

    def _run(self, layers: range, x: Tensor) -> Tensor:
        for index in layers:
            x = transformer.run_layer(self._operations, self._weights, index, x)
        return x

    def _loss(self, hidden: Tensor) -> tuple[float, Tensor]:
        """Return the targets' summed loss and, in a backward pass, its gradient. Other rows skip the head."""
        targets = torch.tensor(self._work.inputs.targets, device=self._device)
        gradient = torch.zeros_like(hidden)
        total = 0.0
        wanted = (targets != NO_TARGET).nonzero()[:, 0]
        for first in range(0, len(wanted), LOSS_ROWS):
            rows = wanted[first : first + LOSS_ROWS]
            x = hidden[rows].requires_grad_()
            logits = transformer.run_head(self._operations, self._weights, x)
            loss = functional.cross_entropy(logits, targets[rows], reduction="sum")
            total += loss.item()
            if self._work.is_backward:
                gradient[rows] = torch.autograd.grad(loss, x)[0]
        return total, gradient


def _gradients_of(layer: AdaptedLayer, factors: Sequence[Factors]) -> LayerAdapter:
    """Each has the type that its factor came in."""

    def gradient_of(factor: Tensor, like: Array) -> Array:
        gradient = torch.zeros_like(factor) if factor.grad is None else factor.grad
        return Array.of(gradient.cpu().numpy(), like.dtype)

    patches = (
        replace(patch, down=gradient_of(down, patch.down), up=gradient_of(up, patch.up))
        for patch, (down, up) in zip(layer.patches, factors, strict=True)
    )
    return LayerAdapter(layer.index, tuple(patches))
