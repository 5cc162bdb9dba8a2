"""Sending the choices of a completion: whole, or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from layerswarm.client import AsyncStream
from layerswarm.common.tasks import gather_or_cancel
from layerswarm.gateway.answers import Answers
from layerswarm.gateway.core.reply import Reply
from layerswarm.gateway.core.sending import Framing, Send, data_event, json_response, new_id, send_stream
from layerswarm.gateway.openai.bodies import StreamOptions

Choice = dict[str, Any]  # as in a chunk of a streamed reply

ROUTE_EVERY_S = 0.25
_FRAMING = Framing(data_event, lambda error: [error.body()])  # with no [DONE], which would pass for a whole answer


@dataclass
class Choices:
    """The choices of one completion, each as a stream of chunks."""

    answers: Answers
    id_prefix: str
    kinds: tuple[str, str]  # `object` of a whole reply, and of a chunk
    join: Callable[[Sequence[Choice]], Choice]  # makes one choice of a whole reply from its chunks
    chunks: list[AsyncGenerator[Choice]] = field(default_factory=list)
    replies: Sequence[Reply] = ()  # of a chat

    def __post_init__(self) -> None:
        self._heading = {"id": new_id(self.id_prefix), "created": int(time.time())}

    def envelope(self, choices: Sequence[Choice], *, is_chunk: bool) -> dict[str, Any]:
        return self._heading | {"object": self.kinds[is_chunk], "model": self.answers.served.name, "choices": choices}

    def usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": self.answers.prompt_tokens, "completion_tokens": self.answers.completion_tokens}
        usage: dict[str, Any] = counts | {"total_tokens": sum(counts.values())}
        if self.replies:
            usage["prompt_tokens_details"] = {"cached_tokens": self.replies[0].cached_tokens}
            reasoning_tokens = sum(reply.reasoning_tokens for reply in self.replies)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage


async def send_whole(choices: Choices) -> web.Response:
    async def collect(chunks: AsyncGenerator[Choice]) -> Choice:
        return choices.join([chunk async for chunk in chunks])

    joined = await gather_or_cancel(map(collect, choices.chunks))
    return json_response(choices.envelope(joined, is_chunk=False) | {"usage": choices.usage()})


async def send_streamed(request: web.Request, choices: Choices, options: StreamOptions) -> web.StreamResponse:
    streams = choices.answers.streams
    no_usage = {"usage": None} if options.include_usage else {}

    def event(chunks: Sequence[Choice], **fields: Any) -> bytes:
        return data_event(choices.envelope(chunks, is_chunk=True) | no_usage | fields)

    async def send_choice(send: Send, chunks: AsyncGenerator[Choice]) -> None:
        async for chunk in chunks:
            await send(event([chunk]))

    async def show_routes(send: Send) -> None:
        with suppress(ConnectionError):
            while options.include_route:
                if streams:
                    await send(event([], routes=list(map(_route, streams))))
                await asyncio.sleep(ROUTE_EVERY_S)

    async def write(send: Send) -> None:
        showing = asyncio.create_task(show_routes(send))
        try:
            await gather_or_cancel(send_choice(send, chunks) for chunks in choices.chunks)
        finally:
            showing.cancel()
        if options.include_route:
            await send(event([], routes=list(map(_route, streams))))
        if options.include_usage:
            await send(event([], usage=choices.usage()))
        await send(b"data: [DONE]\n\n")

    return await send_stream(request, choices.answers, _FRAMING, write)


def _route(stream: AsyncStream) -> dict[str, Any]:
    hops = [
        {
            "peer_id": hop.peer_id,
            "nickname": hop.nickname,
            "layers": hop.layers,
            "delay_ms": 1000 * delay_s,
            "compute_ms": 1000 * compute_s,
        }
        for hop, delay_s, compute_s in stream.hop_times
    ]
    counts = {"failovers": stream.failovers, "tokens": stream.completion_tokens, "audited": stream.audited}
    return counts | {"hops": hops, "guesses_sent": stream.guesses_sent, "guesses_accepted": stream.guesses_accepted}
