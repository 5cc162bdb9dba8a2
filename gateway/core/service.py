"""What a route needs of its gateway: a request's body, its model, and room for its streams."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from layerswarm.gateway.answers import Answers
from layerswarm.gateway.catalogue import Catalogue
from layerswarm.gateway.chat_request import ChatRequest
from layerswarm.gateway.conversation import tokenize_chat
from layerswarm.gateway.core.bodies import MAX_BODY_BYTES, B, Unsupported, read_body
from layerswarm.gateway.core.turns import RequestQueue, Turns
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.metrics import Metrics
from layerswarm.gateway.offload import Offloader
from layerswarm.gateway.served import Served


@dataclass(frozen=True)
class Defaults:
    """What a gateway does where a request does not say, or says what cannot be done."""

    model_defaults: bool = False
    ignore_unsupported: bool = False


class Service:
    """The state that the routes of all dialects share."""

    def __init__(self, catalogue: Catalogue, max_streams: int, defaults: Defaults) -> None:
        self.catalogue = catalogue
        self.started_at = datetime.now(UTC)  # stands for when a model was made
        self.metrics = Metrics()
        self.unsupported = Unsupported(ignore=defaults.ignore_unsupported)
        self._model_defaults = defaults.model_defaults
        self._max_streams = max_streams
        self._streams = 0
        self._turns = defaultdict[Served, Turns](Turns)
        self._large_turn = asyncio.Lock()
        self.metrics.streams.set_function(lambda: self._streams)

    @asynccontextmanager
    async def reading(self, kind: type[B], request: web.Request) -> AsyncIterator[tuple[B, Offloader]]:
        content = await _read(request)
        async with Offloader(len(content), self._large_turn) as offloader:
            yield await offloader.run(partial(read_body, kind, content, self.unsupported)), offloader

    async def count_tokens(self, model: str, translate: Callable[[], ChatRequest], offloader: Offloader) -> int:
        served = await self.catalogue.find(model)
        return await offloader.run(lambda: len(tokenize_chat(translate(), served)))

    @asynccontextmanager
    async def answering(
        self, request: web.Request, model: str, offloader: Offloader, streams: int = 1
    ) -> AsyncIterator[Answers]:
        """A request runs at most half of the gateway's streams at once, so that a batch leaves room for a chat."""
        served = await self.catalogue.find(model)
        most = self._max_streams
        if streams > most:
            raise ApiError(400, f"This request needs {streams} streams, and the gateway's limit is {most}.", "n")
        at_once = min(streams, max(1, most // 2))
        if self._streams + at_once > most:
            raise ApiError(429, f"The gateway is at its limit of {most} streams. Try again soon.", code="gateway_busy")
        caller = (request.remote, request.headers.get("User-Agent"))
        queue = RequestQueue(self._turns[served], caller, at_once)
        answers = Answers(served, offloader, queue, model_defaults=self._model_defaults)
        self._streams += at_once
        try:
            yield answers
        finally:
            self._streams -= at_once
            self.metrics.count(answers)
            await answers.close()


async def _read(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError:
        raise ApiError(400, "The body cannot be read: its encoding is damaged.") from None
    raise ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.", code="request_too_large")
