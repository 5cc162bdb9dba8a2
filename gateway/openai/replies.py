"""Sending answers: whole, or as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from layerswarm.client import AsyncStream, SwarmError
from layerswarm.common.tasks import gather_or_cancel
from layerswarm.gateway.answers import Answers, Choice
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.openai.bodies import StreamOptions

KEEP_ALIVE_S = 5.0
ROUTE_EVERY_S = 0.25
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def json_response(content: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


async def send_whole(answers: Answers) -> web.Response:
    async def collect(choice: AsyncGenerator[Choice]) -> Choice:
        return answers.join([chunk async for chunk in choice])

    choices = await gather_or_cancel(map(collect, answers.choices))
    return json_response(answers.envelope(choices, is_chunk=False) | {"usage": answers.usage()})


async def send_streamed(request: web.Request, answers: Answers, options: StreamOptions) -> web.StreamResponse:
    """The status goes out only once every stream has a route, so that it can still tell of a failure."""
    await gather_or_cancel(stream.wait_until_admitted() for stream in answers.streams)
    response = web.StreamResponse(headers=_HEADERS)
    now = asyncio.get_running_loop().time
    written_at = now()
    no_usage = {"usage": None} if options.include_usage else {}

    async def send(event: Any) -> None:
        nonlocal written_at
        written_at = now()
        await response.write(event if isinstance(event, bytes) else b"data: " + msgspec.json.encode(event) + b"\n\n")

    async def send_choice(choice: AsyncGenerator[Choice]) -> None:
        async for chunk in choice:
            await send(answers.envelope([chunk], is_chunk=True) | no_usage)

    async def send_route() -> None:
        await send(answers.envelope([], is_chunk=True) | no_usage | {"routes": list(map(_route, answers.streams))})

    async def keep_alive() -> None:
        await asyncio.sleep(max(0.0, written_at + KEEP_ALIVE_S - now()))
        if now() >= written_at + KEEP_ALIVE_S:
            await send(b": keep-alive\n\n")

    async def show_route() -> None:
        await send_route()
        await asyncio.sleep(ROUTE_EVERY_S)

    with suppress(ConnectionError):
        await response.prepare(request)
        chatter = asyncio.create_task(_repeat(show_route if options.include_route else keep_alive))
        try:
            await gather_or_cancel(map(send_choice, answers.choices))
        except SwarmError as error:
            await send(ApiError.of(error).body())  # with no [DONE]: a clean end would pass for a whole answer
            return response
        finally:
            chatter.cancel()
        if options.include_route:
            await send_route()
        if options.include_usage:
            await send(answers.envelope([], is_chunk=True) | {"usage": answers.usage()})
        await send(b"data: [DONE]\n\n")
    return response


async def _repeat(work: Callable[[], Awaitable[None]]) -> None:
    with suppress(ConnectionError):
        while True:
            await work()


def _route(stream: AsyncStream) -> dict[str, Any]:
    hops = [
        {"peer_id": hop.peer_id, "layers": hop.layers, "delay_ms": 1000 * delay_s, "compute_ms": 1000 * compute_s}
        for hop, delay_s, compute_s in stream.hop_times
    ]
    counts = {"failovers": stream.failovers, "tokens": stream.completion_tokens, "audited": stream.audited}
    return counts | {"hops": hops, "guesses_sent": stream.guesses_sent, "guesses_accepted": stream.guesses_accepted}
