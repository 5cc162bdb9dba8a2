"""The gateway's routes, and what every request passes on its way to one."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from layerswarm.common.errors import printable
from layerswarm.gateway import dashboard
from layerswarm.gateway.anthropic import routes as anthropic
from layerswarm.gateway.catalogue import Catalogue
from layerswarm.gateway.core.bodies import MAX_BODY_BYTES
from layerswarm.gateway.core.sending import json_response
from layerswarm.gateway.core.service import Defaults, Service
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.guard import Guard, is_own_page_here
from layerswarm.gateway.invite_server import InviteServer
from layerswarm.gateway.ollama import routes as ollama
from layerswarm.gateway.openai.routes import OpenAiRoutes
from layerswarm.gateway.openai.tokens import TokenRoutes
from layerswarm.gateway.responses.routes import ResponsesRoutes
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.http import serve_http

DEFAULT_MAX_STREAMS = 128
_ROUTES = (
    "The API has /v1/models, /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /api/chat, "
    "/api/generate, /api/tags, /tokenize and /detokenize."
)
_WITHOUT_KEY = {"/health", *dashboard.FILES}


class Gateway:
    """The HTTP server. `serving` lists its routes."""

    def __init__(
        self,
        catalogue: Catalogue,
        guard: Guard,
        max_streams: int = DEFAULT_MAX_STREAMS,
        defaults: Defaults | None = None,
        membership: dashboard.Membership | None = None,
    ) -> None:
        self._catalogue = catalogue
        self._guard = guard
        self._membership = membership
        self._invites = InviteServer(membership.read_invite) if membership and membership.read_invite else None
        self._service = Service(catalogue, max_streams, defaults or Defaults())
        self._openai = OpenAiRoutes(self._service)
        self._anthropic = anthropic.AnthropicRoutes(self._service)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Address]:
        application = web.Application(middlewares=[self._admit], client_max_size=MAX_BODY_BYTES)
        application.on_response_prepare.append(self._add_cors_headers)
        application.add_routes(
            [
                *self._openai.routes(),
                *self._anthropic.routes(),
                *ResponsesRoutes(self._service).routes(),
                *ollama.OllamaRoutes(self._service).routes(),
                *TokenRoutes(self._service).routes(),
                web.get("/v1/models", self._list_models),
                web.get("/v1/models/{name:.+}", self._show_model),
                web.get("/health", self._health),
                web.get("/metrics", self._show_metrics),
                web.get("/swarm", self._show_swarm),
                *(web.get(path, self._serve_file) for path in dashboard.FILES),
            ]
        )
        invites = self._invites.serving() if self._invites else nullcontext()
        async with invites, serve_http(application, self._guard.listen, "--listen") as port:
            yield replace(self._guard.listen, port=port)

    @web.middleware
    async def _admit(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            self._guard.check_origin(request.headers)
            if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
                return web.Response(status=204)  # a browser's preflight carries no key
            if request.path not in _WITHOUT_KEY:
                self._guard.check_key(request.headers)
            response = await handler(request)
        except web.HTTPException as error:
            where = f"{request.method} {printable(request.path, 100)}"
            response = _refuse(request, ApiError(error.status, f"{error.reason}: {where}. {_ROUTES}"))
        except Exception as error:
            response = _refuse(request, ApiError.of(error))
        resource = request.match_info.route.resource
        self._service.metrics.requests.labels(resource.canonical if resource else "other", response.status).inc()
        return response

    async def _add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(self._guard.cors_headers(request.headers))

    def _dialect_of(self, request: web.Request) -> OpenAiRoutes | anthropic.AnthropicRoutes:
        return self._anthropic if anthropic.is_its_request(request) else self._openai

    async def _contexts(self) -> dict[str, int]:
        return {name: status.context for name, (status, _) in (await self._catalogue.covered()).items()}

    async def _list_models(self, request: web.Request) -> web.Response:
        return self._dialect_of(request).list_models(await self._contexts())

    async def _show_model(self, request: web.Request) -> web.Response:
        served = await self._catalogue.find(request.match_info["name"])
        context = (await self._contexts()).get(served.name, 0)
        return json_response(self._dialect_of(request).describe_model(served.name, context))

    async def _health(self, _: web.Request) -> web.Response:
        if not await self._catalogue.covered():
            raise ApiError(503, "The swarm covers none of this gateway's models.", code="no_route")
        return json_response({"status": "ok"})

    async def _show_metrics(self, _: web.Request) -> web.Response:
        content = self._service.metrics.render(self._catalogue.served, await self._catalogue.standing())
        return web.Response(body=content, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _show_swarm(self, request: web.Request) -> web.Response:
        catalogue = self._catalogue
        standing = await catalogue.standing()
        view = dashboard.describe_swarm(
            catalogue.served,
            standing,
            self._membership,
            adapted=catalogue.adapted,
            with_paths=is_own_page_here(request),
        )
        return json_response(view | {"invite_url": self._invites.url_for(request) if self._invites else ""})

    async def _serve_file(self, request: web.Request) -> web.Response:
        return await dashboard.serve_file(request, self._invites.origin if self._invites else "")


def _refuse(request: web.Request, error: ApiError) -> web.Response:
    """An error has the shape of the dialect in which it was asked for."""
    if anthropic.is_its_request(request):
        return error.response(anthropic.error_body(error))
    if ollama.is_its_request(request):
        return error.response(ollama.error_body(error))
    return error.response()
