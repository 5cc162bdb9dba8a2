"""The calls that look inside the model: activations, logits, scores and gradients."""

import asyncio
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layerswarm.client.attachments.context import Context
from layerswarm.client.decoding.generation import Token
from layerswarm.client.inputs import is_rows, read_gradient, read_ids, read_layers, read_rows
from layerswarm.client.options import check_number
from layerswarm.client.prompts import Prompt
from layerswarm.client.runtime import Runtime
from layerswarm.client.session.request import Request
from layerswarm.client.session.transcript import Transcript
from layerswarm.client.submission import with_embeddings
from layerswarm.common.errors import LocalError
from layerswarm.common.sequences import agreement
from layerswarm.common.tasks import gather_or_cancel
from layerswarm.common.units import Range
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.attachments import MAX_LOGITS_ROWS, NO_TARGET, Array, TaskInput
from layerswarm.protocol.messages import Sampling, TaskGoal, Wire
from layerswarm.protocol.tensors import Floats

IGNORED_LABEL = -100
_ROWS_PER_TASK = 1024
_SCORES_AT_ONCE = 8

_Input = list[int] | Floats  # token ids, or a row for each token


class Gradients(NamedTuple):
    """The mean cross-entropy over a sequence's labels, and its gradients."""

    loss: float
    inputs: Floats  # [tokens, hidden], at the embeddings
    adapter: dict[str, Floats]  # by the names of PEFT's file; empty without an adapter


def _as_task_input(x: _Input, **more: Any) -> TaskInput:
    if isinstance(x, list):
        return TaskInput((len(x),), ids=tuple(x), **more)
    return TaskInput((len(x),), rows=Array.exactly(x), **more)


def _is_batch(prompts: Any) -> bool:
    return is_rows(prompts) or (isinstance(prompts, list | tuple) and len(prompts) > 0 and isinstance(prompts[0], str))


def _read_targets(labels: Any, tokens: int, spec: ModelSpec) -> tuple[int, ...]:
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(values, list | tuple) or len(values) != tokens:
        raise LocalError(f"labels must have a token id, or {IGNORED_LABEL}, for each of the {tokens} positions.")
    is_ignored = [isinstance(each, numbers.Integral) and each == IGNORED_LABEL for each in values[1:]]
    if all(is_ignored):
        raise LocalError("No position after the first has a label, so there is no loss.")
    ids = read_ids([0 if ignored else each for each, ignored in zip(values[1:], is_ignored, strict=True)], spec)
    return (*(NO_TARGET if ignored else each for each, ignored in zip(ids, is_ignored, strict=True)), NO_TARGET)


@dataclass(frozen=True)
class Research:
    """`AsyncSwarm` documents these. Activations and scores come from sessions, and the rest from tasks."""

    runtime: Runtime
    context: Context
    wire: Wire

    async def _read(self, x: Any, start: int = 0) -> _Input:
        if start > 0 or is_rows(x):
            return read_rows(x, self.runtime.spec, are_embeddings=start == 0)
        return await self.runtime.prompts.encode_in_background(x)

    async def forward(self, x: Any, layers: Range | None) -> Floats:
        start, stop = read_layers(layers, self.runtime.spec)
        given = await self._read(x, start)
        request = Request("forward", self.runtime.spec, wire=self.wire, context=self.context)
        if isinstance(given, list):
            ids = given
        elif start == 0:
            context, ids = with_embeddings(self.context, given, self.runtime.spec)
            request = replace(request, context=context)
        else:
            ids = [0] * len(given)
            request = replace(request, inputs=given)
        transcript = Transcript(request, ids)
        await self.runtime.launcher.complete(transcript, (start, stop))
        return np.concatenate(transcript.outputs)

    async def backward(self, x: Any, gradient: Any, layers: Range | None) -> Floats:
        start, stop = read_layers(layers, self.runtime.spec)
        given = await self._read(x, start)
        values = read_gradient(gradient, len(given), self.runtime.spec)
        inputs = _as_task_input(given, gradient=Array.of(values))
        work = partial(self.runtime.passes.backward, inputs, (start, stop), self.context.adapter)
        _, result = await self.runtime.launcher.until_closed(work)
        return result.copy()

    async def gradients(self, x: Any, labels: Any) -> Gradients:
        spec = self.runtime.spec
        given = await self._read(x)
        if labels is None and not isinstance(given, list):
            raise LocalError("Embeddings need labels.")
        targets = _read_targets(given if labels is None else labels, len(given), spec)
        adapter = self.context.adapter
        totals = {name: np.zeros_like(values) for name, values in adapter.lora.tensors.items()} if adapter else {}
        work = partial(self.runtime.passes.backward, _as_task_input(given, targets=targets), (0, spec.layer_count))
        if adapter is not None:
            work = partial(work, on_gradients=partial(adapter.lora.add_gradients, totals=totals))
        loss, at_input = await self.runtime.launcher.until_closed(partial(work, adapter))
        count = len(targets) - targets.count(NO_TARGET)
        for total in totals.values():
            total /= count
        return Gradients(loss / count, at_input / np.float32(count), totals)

    async def _edge(self, goal: TaskGoal, x: _Input, rows_per_task: int) -> Floats:
        pieces = []
        for first in range(0, len(x), rows_per_task):
            work = partial(self.runtime.passes.edge, goal, _as_task_input(x[first : first + rows_per_task]))
            pieces.append(await self.runtime.launcher.until_closed(work))
        return np.concatenate(pieces)

    async def embed(self, prompt: Prompt) -> Floats:
        return await self._edge("embed", await self.runtime.prompts.encode_in_background(prompt), _ROWS_PER_TASK)

    async def logits(self, prompt: Any, all_positions: bool) -> Floats:
        hidden = await self.forward(prompt, None)
        logits = await self._edge("logits", hidden if all_positions else hidden[-1:], MAX_LOGITS_ROWS)
        return logits if all_positions else logits.reshape(-1)

    async def hidden_states(self, x: Any, layers: Sequence[int] | None) -> Floats:
        count = self.runtime.spec.layer_count
        if self.runtime.spec.streams:
            raise LocalError("This model has several residual streams, which only `forward` gives.")
        chosen = range(count + 1) if layers is None else layers
        if not isinstance(chosen, list | tuple | range) or not chosen:
            raise LocalError("layers must be a list of indices into transformers' hidden_states, such as [8, 16, -1].")
        wanted = [check_number("A layer", each, -count - 1, count, whole=True) % (count + 1) for each in chosen]
        inner = sorted(set(wanted).intersection(self.runtime.spec.forbidden_cuts))
        if inner:
            allowed = list(filter(self.runtime.spec.can_cut, range(count + 1)))
            raise LocalError(
                f"Entry {inner[0]} lies between layers that share an indexer, where no node gives activations. "
                f"Give layers from {allowed}."
            )
        state = await self._read(x)
        states = {}
        if 0 in wanted:
            states[0] = await self._edge("layer-input", state, len(state))
        start = 0
        for stop in sorted(set(wanted) - {0}):
            state = await self.forward(state, (start, stop))
            states[stop] = await self._edge("norm", state, _ROWS_PER_TASK) if stop == count else state
            start = stop
        return np.stack([states[index] for index in wanted])

    async def score_ids(self, ids: list[int], first: int, top_logprobs: int = 0) -> list[Token]:
        """Score the tokens from index `first` on, which is at least 1."""
        sampling = Sampling(top_logprobs=top_logprobs)
        request = Request("score", self.runtime.spec, sampling, self.wire, context=self.context)
        transcript = Transcript(request, ids, delivered=first - 1)
        await self.runtime.launcher.complete(transcript, (0, self.runtime.spec.layer_count))
        results = zip(ids[first:], transcript.logprobs, transcript.tops, strict=False)
        return [Token(token, "", logprob, top) for token, logprob, top in results]

    async def score(self, prompts: Any, contexts: Any) -> list[float] | list[list[float]]:
        sizes = {len(each) for each in (prompts, contexts) if _is_batch(each)}
        if not sizes:
            return await self._score_one(prompts, contexts)
        if len(sizes) > 1:
            raise LocalError(f"There are {len(prompts)} prompts, but {len(contexts)} contexts.")
        size = sizes.pop()
        pairs = list(zip(*(each if _is_batch(each) else [each] * size for each in (prompts, contexts)), strict=True))
        turns = asyncio.Semaphore(_SCORES_AT_ONCE)

        async def in_turn(prompt: Prompt, context: Prompt | None) -> list[float]:
            async with turns:
                return await self._score_one(prompt, context)

        # The first goes alone, so that the others find a shared context in the prefix caches.
        return [await in_turn(*pairs[0]), *await gather_or_cancel(in_turn(*pair) for pair in pairs[1:])]

    async def _score_one(self, prompt: Prompt, context: Prompt | None) -> list[float]:
        ids, first = await self._join(context, prompt)
        return [token.logprob for token in await self.score_ids(ids, first)]

    async def _join(self, context: Prompt | None, continuation: Prompt) -> tuple[list[int], int]:
        """Return all ids, and where the scored ones begin. Two texts are tokenized as one, as models see them."""
        prompts = self.runtime.prompts
        if context is None:
            return await prompts.encode_in_background(continuation), 1
        before = await prompts.encode_in_background(context)
        if isinstance(context, str) and isinstance(continuation, str) and continuation:
            ids = await prompts.encode_in_background(context + continuation)
            return ids, max(1, agreement(before, ids))
        ids = before + prompts.encode(continuation, add_special_tokens=False)
        return read_ids(ids, self.runtime.spec), len(before)
