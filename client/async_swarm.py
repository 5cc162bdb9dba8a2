"""The client, for asyncio."""

import asyncio
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, Unpack

import numpy as np

from layerswarm.client.connection import Connection, Join, client_host, read_join
from layerswarm.client.directory import Directory
from layerswarm.client.epoch import Request
from layerswarm.client.errors import ContextLengthError
from layerswarm.client.options import Options, check_number, read_activations, read_ids, read_options
from layerswarm.client.planner import PRECISIONS, Wish
from layerswarm.client.session import Session, Switchboard
from layerswarm.client.stream import AsyncStream, Generation
from layerswarm.client.warmth import Warm, Warmth
from layerswarm.client.watch import Timing
from layerswarm.model.cache import resolve_cache
from layerswarm.model.checkpoint import Checkpoint, open_checkpoint
from layerswarm.model.progress import Track, track_silently
from layerswarm.model.source import MissingWeightsError
from layerswarm.model.spec import ModelSpec
from layerswarm.model.template import Messages
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.protocol.errors import LocalError, SwarmError
from layerswarm.protocol.host import Host
from layerswarm.protocol.messages import Precision
from layerswarm.protocol.secret import read_secret
from layerswarm.protocol.tasks import Tasks
from layerswarm.protocol.tensors import Floats
from layerswarm.protocol.units import Range, check_range

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class _Started:
    spec: ModelSpec
    tokenizer: Tokenizer
    switchboard: Switchboard


class AsyncSwarm:
    """One model on one swarm, for any number of streams. Every node on a route sees the prompt and the answer.

    `model` is a Hugging Face name or a folder, which needs no weights. `join` holds addresses of the swarm's nodes;
    without any, it looks on the local network. `secret_file` is a private swarm's key.
    `wait` is how many seconds a stream waits for missing layers. Nodes below `min_precision` are never used.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        join: Join = (),
        *,
        secret_file: str | os.PathLike[str] | None = None,
        wait: float = 10,
        min_precision: Precision | None = None,
        home: str | os.PathLike[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
        timing: Timing = Timing(),
        track: Track = track_silently,
        host: Host | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise LocalError(f"model must be a hub name or a folder, not {type(model).__name__}.")
        if min_precision not in (None, *PRECISIONS):
            raise LocalError(f"min_precision must be one of {', '.join(PRECISIONS)}, not {min_precision!r}.")
        self._model, self._join, self._home, self._cache, self._host = model, join, home, cache, host
        self._wait_s: float = check_number("wait", wait, 0, math.inf)
        self._min_precision, self._timing, self._track = min_precision, timing, track
        self._secret = read_secret(secret_file)
        self._started: _Started | None = None
        self._tasks, self._warmth = Tasks(), Warmth()

    async def start(self) -> Self:
        """Read the model's small files and join the swarm. `async with` does this."""
        if self._started is not None:
            return self
        addresses, host = read_join(self._join), self._host or client_host(self._home)
        connection = Connection(host, addresses, self._secret)
        try:
            checkpoint, tokenizer, weights = await host.compute(self._read_model)
            await connection.join()
        except BaseException:
            await connection.close()
            raise
        directory = Directory(connection, checkpoint.source.name, checkpoint.config_key, weights)
        self._started = _Started(checkpoint.spec, tokenizer, Switchboard(connection, directory, self._timing))
        return self

    def _read_model(self) -> tuple[Checkpoint, Tokenizer, str | None]:
        checkpoint = open_checkpoint(self._model, resolve_cache(self._cache, self._home))
        try:
            weights = checkpoint.weights(self._track)[0].weights
        except MissingWeightsError:
            weights = None
        return checkpoint, Tokenizer(checkpoint), weights

    async def close(self) -> None:
        started, self._started = self._started, None
        if started is not None:
            await self._tasks.close()
            await started.switchboard.directory.close()
            await started.switchboard.connection.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _ready(self) -> _Started:
        if self._started is None:
            raise LocalError("This swarm is not open. Use it inside `async with`.")
        return self._started

    @property
    def spec(self) -> ModelSpec:
        return self._ready.spec

    @property
    def tokenizer(self) -> Tokenizer:
        return self._ready.tokenizer

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """Continue text or token ids."""
        ids, board = self._ids(prompt), self._ready.switchboard
        sampling, ending = read_options(options, board.connection.rng)
        now = asyncio.get_running_loop().time
        expected = min(self.spec.context, len(ids) + (ending.max_tokens or self.spec.context))
        request = Request("generate", self.spec, ids, sampling, delivered=len(ids) - 1)
        session = self._session(request, (0, self.spec.layer_count), expected, self._warmth.find(ids, now()))
        generation = Generation(session, self.tokenizer, ending)
        task = self._tasks.spawn(generation.run())
        task.add_done_callback(lambda _: self._warmth.remember(ids, session.route, now()))
        return AsyncStream(generation, task)

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> AsyncStream:
        """Answer a conversation, through the model's chat template."""
        text = self.tokenizer.template.render(messages, tools, template_variables)
        return self.generate(self._encode(text, add_special_tokens=False), **options)

    async def score(self, prompt: Prompt) -> list[float]:
        """Return the log-probability of each token after the first."""
        request = Request("score", self.spec, self._ids(prompt))
        await self._complete(request, (0, self.spec.layer_count))
        return request.logprobs[:-1]

    async def forward(self, x: Any, layers: Range | None = None) -> Floats:
        """Return the activations [tokens, hidden] after `layers`, for token ids (from layer 0) or activations."""
        if layers is not None and (not isinstance(layers, tuple | list) or len(layers) != 2):
            raise LocalError("layers must be a pair, such as (0, 10).")
        start, stop = (
            check_number("A layer", each, -math.inf, math.inf, whole=True)
            for each in layers or (0, self.spec.layer_count)
        )
        check_range((start, stop), self.spec.layer_count)
        inputs = read_activations(x, self.spec) if start else None
        request = Request("forward", self.spec, self._ids(x) if inputs is None else [0] * len(inputs), inputs=inputs)
        await self._complete(request, (start, stop))
        return np.concatenate(request.outputs)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > self.spec.context * self.tokenizer.longest_token:  # refuse before the long work of tokenizing
            raise ContextLengthError(
                f"The prompt has {len(text)} characters, far more than the context of {self.spec.context} tokens."
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens) if text else []

    def _ids(self, prompt: Prompt) -> list[int]:
        return read_ids(self._encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt, self.spec)

    def _session(self, request: Request, layers: Range, expected_tokens: int, warm: Warm | None = None) -> Session:
        wish = Wish(layers, expected_tokens, self._wait_s, self._min_precision, warm)
        return Session(self._ready.switchboard, request, wish)

    async def _complete(self, request: Request, layers: Range) -> None:
        async def run() -> SwarmError | None:
            try:
                await session.run()
            except SwarmError as error:
                return error
            return None

        session = self._session(request, layers, len(request.ids))
        task = self._tasks.spawn(run())  # so that `close` ends it
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if error := SwarmError("The swarm was closed before the work ended.") if task.cancelled() else task.result():
            raise error
