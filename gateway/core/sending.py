"""Sending a reply: as one JSON object, or as a stream that stays alive and ends with its error if it fails."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from aiohttp import web

from layerswarm.gateway.answers import Answers
from layerswarm.gateway.errors import ApiError

KEEP_ALIVE_S = 5.0

Json = dict[str, Any]
Send = Callable[[bytes], Awaitable[None]]

_LINE_BREAKS = {each.encode(): b"\\u%04x" % ord(each) for each in "\x85\u2028\u2029"}  # those that JSON may hold


@dataclass(frozen=True)
class Framing:
    """How a dialect streams. The default is server-sent events."""

    frame: Callable[[Json], bytes]
    failure: Callable[[ApiError], list[Json]]  # the events that end a stream with an error
    keep_alive: Callable[[], Json] | None = None  # an event that says nothing; without one, a comment is sent
    content_type: str = "text/event-stream"

    def keep_alive_frame(self) -> bytes:
        return b": keep-alive\n\n" if self.keep_alive is None else self.frame(self.keep_alive())


class ReplyWriter(Protocol):
    """One answer in a dialect's terms."""

    def events(self) -> AsyncIterator[Json]: ...

    def whole(self) -> Json:
        """Return what the events add up to, once they have ended."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(content: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def json_line(content: Json) -> bytes:
    """Clients that are built on httpx also split a stream at Unicode's line breaks, so those are escaped."""
    encoded = msgspec.json.encode(content)
    if not encoded.isascii():
        for line_break, escaped in _LINE_BREAKS.items():
            encoded = encoded.replace(line_break, escaped)
    return encoded + b"\n"


def data_event(content: Json) -> bytes:
    return b"data: " + json_line(content) + b"\n"


def named_event(content: Json) -> bytes:
    return f"event: {content['type']}\n".encode() + data_event(content)


async def send_reply(
    request: web.Request, answers: Answers, framing: Framing, writer: ReplyWriter, *, is_streamed: bool
) -> web.StreamResponse:
    async def write(send: Send) -> None:
        async for event in writer.events():
            await send(framing.frame(event))

    if is_streamed:
        return await send_stream(request, answers, framing, write)
    async for _ in writer.events():
        pass
    return json_response(writer.whole())


async def send_stream(
    request: web.Request, answers: Answers, framing: Framing, write: Callable[[Send], Awaitable[None]]
) -> web.StreamResponse:
    """The status goes out only once the answer has a route, so that it can still tell of a failure."""
    await answers.wait_until_admitted(KEEP_ALIVE_S)
    headers = {"Content-Type": framing.content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    now = asyncio.get_running_loop().time
    written_at = now()

    async def send(frame: bytes) -> None:
        nonlocal written_at
        written_at = now()
        await response.write(frame)

    async def keep_alive() -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(max(0.0, written_at + KEEP_ALIVE_S - now()))
                if now() >= written_at + KEEP_ALIVE_S:
                    await send(framing.keep_alive_frame())

    with suppress(ConnectionError):
        await response.prepare(request)
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            await write(send)
        except ConnectionError:
            raise
        except Exception as error:
            await send(b"".join(map(framing.frame, framing.failure(ApiError.of(error)))))
        finally:
            keeping_alive.cancel()
    return response
