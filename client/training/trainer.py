"""One step of training: micro-batches through the swarm, and then the optimizer."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from layerswarm.client.attachments.context import AdapterParts
from layerswarm.client.tasks.passes import Passes
from layerswarm.client.training.dataset import Example
from layerswarm.client.training.recipe import micro_batches
from layerswarm.common.tasks import gather_or_cancel
from layerswarm.model.adapters.lora import Lora, Tensors
from layerswarm.protocol.attachments import TaskInput
from layerswarm.protocol.tensors import Floats

MAX_GRADIENT_NORM = 1.0
_BETAS = 0.9, 0.999
_EPSILON = 1e-8
_MICRO_BATCHES_PER_HOP = 2  # one is computed while the other travels
_MOST_IN_FLIGHT = 16


def _zeros_like(tensors: Tensors) -> dict[str, Floats]:
    return {name: np.zeros(values.shape, np.float32) for name, values in tensors.items()}


@dataclass
class Adam:
    """The optimizer's running means of the gradients and of their squares."""

    means: Tensors
    squares: Tensors
    steps: int = 0

    @classmethod
    def for_tensors(cls, tensors: Tensors) -> Self:
        return cls(_zeros_like(tensors), _zeros_like(tensors))

    def update(self, tensors: Tensors, sums: Tensors, count: int, rate: float) -> None:
        """Change the tensors in place, given the sums of so many gradients. Those are used up."""
        self.steps += 1
        first, second = _BETAS
        norm = math.sqrt(sum(float(np.square(each, dtype=np.float64).sum()) for each in sums.values())) / count
        factor = min(1.0, MAX_GRADIENT_NORM / (norm + 1e-6)) / count
        for name, values in tensors.items():
            gradient = sums[name]
            mean = self.means[name]
            square = self.squares[name]
            gradient *= factor
            mean += (1 - first) * (gradient - mean)
            square += (1 - second) * (np.square(gradient) - square)
            spread = np.sqrt(square / (1 - second**self.steps)) + _EPSILON
            values -= rate / (1 - first**self.steps) * mean / spread


def _as_input(examples: Sequence[Example]) -> TaskInput:
    return TaskInput(
        lengths=tuple(len(each.ids) for each in examples),
        ids=tuple(np.concatenate([each.ids for each in examples]).tolist()),
        targets=tuple(np.concatenate([each.targets for each in examples]).tolist()),
    )


class Trainer:
    """Owns an adapter's changes. A step that fails or is cancelled changes nothing."""

    def __init__(self, passes: Passes, lora: Lora, adam: Adam, layer_count: int) -> None:
        self.lora = lora
        self.adam = adam
        self.passes = passes
        self._layers = 0, layer_count
        self._parts = AdapterParts(lora)
        self._is_running = False  # from then on, nodes that give their room to streams only delay it

    async def step(self, batch: Sequence[Example], rate: float) -> float:
        """Return the mean loss of the batch's targets, from before the update."""
        sums = _zeros_like(self.lora.tensors)

        async def backward(inputs: TaskInput) -> float:
            add = partial(self.lora.add_gradients, totals=sums)
            loss, _ = await self.passes.backward(inputs, self._layers, self._parts, add, is_running=self._is_running)
            return loss

        loss = await self._mean_loss(batch, backward)
        self.release()
        self.adam.update(self.lora.tensors, sums, sum(each.target_count for each in batch), rate)
        return loss

    async def evaluate(self, examples: Sequence[Example]) -> float:
        loss = partial(self.passes.loss, adapter=self._parts, is_running=self._is_running)
        return await self._mean_loss(examples, loss)

    def release(self) -> None:
        """Let the nodes drop the adapter as it is now."""
        self.passes.detach(self._parts)
        self._parts = AdapterParts(self.lora)

    async def _mean_loss(self, examples: Sequence[Example], run: Callable[[TaskInput], Awaitable[float]]) -> float:
        """Several micro-batches are under way at once, so that every hop has work."""
        route = await self.passes.route(max(len(each.ids) for each in examples))
        at_once = min(_MOST_IN_FLIGHT, _MICRO_BATCHES_PER_HOP * len(route))
        turns = asyncio.Semaphore(at_once)

        async def in_turn(part: Sequence[Example]) -> float:
            async with turns:
                return await run(_as_input(part))

        parts = micro_batches(examples, at_once if len(route) > 1 else 1)
        losses = await gather_or_cancel(in_turn(part) for part in parts)
        self._is_running = True
        return sum(losses) / sum(each.target_count for each in examples)
