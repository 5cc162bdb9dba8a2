"""The gateway's routes, and what every request passes on its way to one."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from layerswarm.client import SwarmError
from layerswarm.common.errors import printable
from layerswarm.gateway import dashboard
from layerswarm.gateway.answers import Answers
from layerswarm.gateway.catalogue import Catalogue
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.guard import Guard
from layerswarm.gateway.metrics import Metrics
from layerswarm.gateway.offload import Offloader
from layerswarm.gateway.openai import chat, completions
from layerswarm.gateway.openai.bodies import B, ChatBody, CompletionBody, read_body
from layerswarm.gateway.openai.replies import json_response, send_streamed, send_whole
from layerswarm.gateway.served import Served
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.http import serve_http

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 8 << 20
DEFAULT_MAX_STREAMS = 128
_ROUTES = "The API has /v1/models, /v1/chat/completions and /v1/completions."
_WITHOUT_KEY = {"/health", *dashboard.FILES}


class Gateway:
    """The HTTP server. `serving` lists its routes."""

    def __init__(self, catalogue: Catalogue, guard: Guard, max_streams: int = DEFAULT_MAX_STREAMS) -> None:
        self._catalogue = catalogue
        self._guard = guard
        self._max_streams = max_streams
        self._metrics = Metrics()
        self._streams = 0
        self._large_turn = asyncio.Lock()
        self._started_at = int(time.time())
        self._metrics.streams.set_function(lambda: self._streams)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Address]:
        application = web.Application(middlewares=[self._admit], client_max_size=MAX_BODY_BYTES)
        application.add_routes(
            [
                web.get("/v1/models", self._list_models),
                web.get("/v1/models/{name:.+}", self._show_model),
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/completions", self._complete),
                web.get("/health", self._health),
                web.get("/metrics", self._show_metrics),
                web.get("/swarm", self._show_swarm),
                *(web.get(path, dashboard.serve_file) for path in dashboard.FILES),
            ]
        )
        async with serve_http(application, self._guard.listen, "--listen") as port:
            yield replace(self._guard.listen, port=port)

    @web.middleware
    async def _admit(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            self._guard.check_origin(request.headers)
            if request.path not in _WITHOUT_KEY:
                self._guard.check_key(request.headers)
            response = await handler(request)
        except ApiError as error:
            response = error.response()
        except SwarmError as error:
            response = ApiError.of(error).response()
        except web.HTTPException as error:
            where = f"{request.method} {printable(request.path, 100)}"
            response = ApiError(error.status, f"{error.reason}: {where}. {_ROUTES}").response()
        except Exception:
            log.exception("A request failed.")
            response = ApiError(500, "The gateway failed. Its log says why.").response()
        resource = request.match_info.route.resource
        self._metrics.requests.labels(resource.canonical if resource else "other", response.status).inc()
        return response

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        async with self._reading(ChatBody, request) as (body, offloader):
            return await self._answer(request, body, offloader, body.n, chat.new_answers, chat.start)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        async with self._reading(CompletionBody, request) as (body, offloader):
            streams = body.n * len(await offloader.run(body.prompts))
            return await self._answer(request, body, offloader, streams, completions.new_answers, completions.start)

    @asynccontextmanager
    async def _reading(self, kind: type[B], request: web.Request) -> AsyncIterator[tuple[B, Offloader]]:
        content = await _read(request)
        async with Offloader(len(content), self._large_turn) as offloader:
            yield await offloader.run(partial(read_body, kind, content)), offloader

    async def _answer(
        self,
        request: web.Request,
        body: B,
        offloader: Offloader,
        streams: int,
        new_answers: Callable[[Served], Answers],
        start: Callable[[B, Answers], Awaitable[None]],
    ) -> web.StreamResponse:
        answers = new_answers(await self._catalogue.find(body.model))
        answers.offloader = offloader
        most = self._max_streams
        if streams > most:
            raise ApiError(400, f"This request needs {streams} streams, and the gateway's limit is {most}.", "n")
        if self._streams + streams > most:
            raise ApiError(429, f"The gateway is at its limit of {most} streams. Try again soon.", code="gateway_busy")
        self._streams += streams
        try:
            await start(body, answers)
            return await (send_streamed(request, answers, body.stream_options) if body.stream else send_whole(answers))
        finally:
            self._streams -= streams
            self._metrics.count(answers)
            await answers.close()

    def _describe(self, served: Served, context: int) -> dict[str, Any]:
        known = {"id": served.name, "object": "model", "created": self._started_at, "owned_by": "layerswarm"}
        return known | {"max_model_len": context}

    async def _covered(self) -> dict[Served, int]:
        return {served: s.context for s, served in await self._catalogue.standing() if served and not s.missing()}

    async def _list_models(self, _: web.Request) -> web.Response:
        return json_response(
            {"object": "list", "data": [self._describe(*each) for each in (await self._covered()).items()]}
        )

    async def _show_model(self, request: web.Request) -> web.Response:
        served = await self._catalogue.find(request.match_info["name"])
        return json_response(self._describe(served, (await self._covered()).get(served, 0)))

    async def _health(self, _: web.Request) -> web.Response:
        if not await self._covered():
            raise ApiError(503, "The swarm covers none of this gateway's models.", code="no_route")
        return json_response({"status": "ok"})

    async def _show_metrics(self, _: web.Request) -> web.Response:
        content = self._metrics.render(self._catalogue.served, await self._catalogue.standing())
        return web.Response(body=content, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _show_swarm(self, _: web.Request) -> web.Response:
        return json_response(dashboard.describe_swarm(self._catalogue.served, await self._catalogue.standing()))


async def _read(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError:
        raise ApiError(400, "The body cannot be read: its encoding is damaged.") from None
    raise ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.", code="request_too_large")
