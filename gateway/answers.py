"""What both routes share: the streams of one request, and each stream's text with the tokens that made it."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerswarm.client import AsyncStream, Token
from layerswarm.client.decoding.grammar import GrammarError
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.offload import Offloader
from layerswarm.gateway.served import Served
from layerswarm.grammar.matcher import BaseMatcher

Choice = dict[str, Any]  # as in a chunk of a streamed reply


class Piece(NamedTuple):
    """Some text of an answer, and the tokens that made it."""

    text: str
    tokens: list[Token]


@dataclass
class Answers:
    """The streams of one request, with what its reply and the metrics say of them."""

    served: Served
    id_prefix: str
    kinds: tuple[str, str]  # `object` of a whole reply, and of a chunk
    join: Callable[[Sequence[Choice]], Choice]  # makes one choice of a whole reply from its chunks
    streams: list[AsyncStream] = field(default_factory=list)
    choices: list[AsyncGenerator[Choice]] = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    first_token_s: float | None = None
    offloader: Offloader = field(default_factory=Offloader)

    def __post_init__(self) -> None:
        self._began = time.monotonic()
        self._heading = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time())}

    def envelope(self, choices: Sequence[Choice], *, is_chunk: bool) -> dict[str, Any]:
        return self._heading | {"object": self.kinds[is_chunk], "model": self.served.name, "choices": choices}

    def usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    async def compile(
        self, json_schema: dict[str, Any] | None, grammar: str | None, stop: object, param: str
    ) -> BaseMatcher | None:
        """Return the `grammar` option for this request's streams, without holding up any other."""
        if json_schema is None and grammar is None:
            return None
        if stop:
            raise ApiError(400, f"stop cannot go with {param}, since it could cut the answer short.", "stop")
        try:
            return await self.served.swarm.compile(json_schema=json_schema, grammar=grammar)
        except GrammarError as error:
            raise ApiError(400, str(error), param) from None

    async def pieces(
        self, stream: AsyncStream, *, with_markers: bool = False, keep_all: bool = False
    ) -> AsyncGenerator[Piece]:
        """Unless `keep_all`, the tokens of an end token or a matched stop string are left out, as their text is."""
        held: list[Token] = []
        async for token in stream:
            self.completion_tokens += 1
            self.first_token_s = self.first_token_s or time.monotonic() - self._began
            held.append(token)
            text = token.text + (self.served.hidden_markers.get(token.id, "") if with_markers else "")
            if stream.finish_reason == "stop" and not keep_all:
                while held and len(self.served.bytes_of([each.id for each in held[:-1]])) >= len(text.encode()):
                    held.pop()
            if text or stream.finish_reason:
                yield Piece(text, held)
                held = []

    async def close(self) -> None:
        for choice in self.choices:
            await choice.aclose()
        await asyncio.gather(*(stream.close() for stream in self.streams))
