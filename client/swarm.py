"""The client, for programs without asyncio: an `AsyncSwarm` on a thread of its own."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack, overload

from layerswarm.client.async_swarm import DEFAULT_AUDIT, AsyncSwarm
from layerswarm.client.audit.verdict import Grade
from layerswarm.client.decoding.generation import FinishReason, Token
from layerswarm.client.discovery.connection import Join
from layerswarm.client.discovery.trust import Trust
from layerswarm.client.loop_thread import LoopThread
from layerswarm.client.options import Options
from layerswarm.client.prompts import Prompt, Prompts
from layerswarm.client.research import Gradients
from layerswarm.client.session.failure_detector import Timing
from layerswarm.client.stream import AsyncStream
from layerswarm.common.progress import Track, track_silently
from layerswarm.common.units import Range
from layerswarm.model.adapters.lora import Lora
from layerswarm.model.spec import ModelSpec
from layerswarm.model.template import Messages
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.protocol.messages import Precision, Wire
from layerswarm.protocol.tensors import Floats
from layerswarm.routing.route import Hop, HopTime


class Stream:
    """Iterate over it for tokens. See `AsyncStream`."""

    def __init__(self, stream: AsyncStream, thread: LoopThread) -> None:
        self._stream = stream
        self._thread = thread

    @property
    def text(self) -> str:
        return self._stream.text

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._stream.finish_reason

    @property
    def stop_reason(self) -> str | int | None:
        return self._stream.stop_reason

    @property
    def failovers(self) -> int:
        return self._stream.failovers

    @property
    def audited(self) -> Grade:
        return self._stream.audited

    @property
    def audited_by_hop(self) -> bool:
        return self._stream.audited_by_hop

    @property
    def route(self) -> list[Hop]:
        return self._stream.route

    @property
    def hop_times(self) -> list[HopTime]:
        return self._stream.hop_times

    @property
    def guesses_sent(self) -> int:
        return self._stream.guesses_sent

    @property
    def guesses_accepted(self) -> int:
        return self._stream.guesses_accepted

    @property
    def seed(self) -> int:
        return self._stream.seed

    @property
    def prompt_tokens(self) -> int:
        return self._stream.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        return self._stream.cached_tokens

    @property
    def completion_tokens(self) -> int:
        return self._stream.completion_tokens

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        async def next_token() -> Token | None:
            return await anext(self._stream, None)

        if self.finish_reason is not None:
            raise StopIteration
        self._thread.check_running()
        token = self._stream.take_waiting() or self._thread.call(next_token)
        if token is None:
            raise StopIteration
        return token

    def close(self) -> None:
        if self._thread.is_running:
            self._thread.call(self._stream.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Swarm:
    """See `AsyncSwarm`. It joins the swarm as it is made, and any thread may use it.

    One that is dropped closes by itself, once its streams have been dropped too.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        join: Join = (),
        *,
        secret_file: str | os.PathLike[str] | None = None,
        wait: float = 10,
        min_precision: Precision | None = None,
        trust: Trust = None,
        audit: float = DEFAULT_AUDIT,
        draft: str | os.PathLike[str] | None = "ngram",
        wire: Wire = "bf16",
        adapter: str | os.PathLike[str] | None = None,
        home: str | os.PathLike[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
        timing: Timing = Timing(),
        track: Track = track_silently,
    ) -> None:
        self._swarm = AsyncSwarm(
            model,
            join,
            secret_file=secret_file,
            wait=wait,
            min_precision=min_precision,
            trust=trust,
            audit=audit,
            draft=draft,
            wire=wire,
            adapter=adapter,
            home=home,
            cache=cache,
            timing=timing,
            track=track,
        )
        self._is_borrowed = False
        self._thread = LoopThread(self._swarm.close)
        try:
            self._thread.call(self._swarm.start)
        except BaseException:
            self._thread.stop()
            raise

    def with_adapter(self, adapter: str | os.PathLike[str] | None) -> Self:
        other = copy.copy(self)
        other._swarm = self._thread.call(lambda: self._swarm.with_adapter(adapter))
        other._is_borrowed = True
        return other

    @property
    def adapter(self) -> Lora | None:
        return self._swarm.adapter

    @property
    def name(self) -> str:
        return self._swarm.name

    @property
    def spec(self) -> ModelSpec:
        return self._swarm.spec

    @property
    def tokenizer(self) -> Tokenizer:
        return self._swarm.tokenizer

    @property
    def model_defaults(self) -> dict[str, float]:
        return self._swarm.model_defaults

    def encode(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        return self._swarm.encode(prompt, add_special_tokens=add_special_tokens)

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        *,
        parse_special: bool = False,
        continue_final_message: bool = False,
    ) -> list[int]:
        encode = partial(self._swarm.encode_chat, messages, tools, template_variables)
        return encode(parse_special=parse_special, continue_final_message=continue_final_message)

    def generate(self, prompt: Prompt | Floats, **options: Unpack[Options]) -> Stream:
        """Tokenizing and compiling happen on the caller's thread, so that other threads' streams do not wait."""
        self._thread.check_running()
        submission = self._swarm.prepare(prompt, options)

        async def launch() -> AsyncStream:
            return self._swarm.launch(submission)

        return Stream(self._thread.call(launch), self._thread)

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> Stream:
        encode = partial(self.encode_chat, messages, tools, template_variables)
        ids = encode(parse_special=parse_special, continue_final_message=continue_final_message)
        return self.generate(ids, **options)

    @overload
    def score(self, prompt: Prompt, *, context: Prompt | None = None) -> list[float]: ...

    @overload
    def score(self, prompt: Prompts, *, context: Prompt | Prompts | None = None) -> list[list[float]]: ...

    @overload
    def score(self, prompt: Prompt, *, context: Prompts) -> list[list[float]]: ...

    def score(self, prompt: Any, *, context: Any = None) -> Any:
        return self._thread.call(lambda: self._swarm.score(prompt, context=context))

    def score_tokens(self, prompt: Prompt, top_logprobs: int = 0) -> list[Token]:
        return self._thread.call(lambda: self._swarm.score_tokens(prompt, top_logprobs))

    def forward(self, x: Any, layers: Range | None = None) -> Floats:
        return self._thread.call(lambda: self._swarm.forward(x, layers))

    def backward(self, x: Any, gradient: Any, layers: Range | None = None) -> Floats:
        return self._thread.call(lambda: self._swarm.backward(x, gradient, layers))

    def gradients(self, x: Any, labels: Any = None) -> Gradients:
        return self._thread.call(lambda: self._swarm.gradients(x, labels))

    def embed(self, prompt: Prompt) -> Floats:
        return self._thread.call(lambda: self._swarm.embed(prompt))

    def hidden_states(self, x: Any, layers: Sequence[int] | None = None) -> Floats:
        return self._thread.call(lambda: self._swarm.hidden_states(x, layers))

    def logits(self, prompt: Any, *, all_positions: bool = False) -> Floats:
        return self._thread.call(lambda: self._swarm.logits(prompt, all_positions=all_positions))

    def close(self) -> None:
        if self._is_borrowed:
            return
        try:
            if self._thread.is_running:
                self._thread.call(self._swarm.close)
        finally:
            self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
