"""The routes of Anthropic's Messages API, and the shape of its errors."""

from functools import partial
from typing import Any

from aiohttp import web

from layerswarm.gateway.anthropic.bodies import MessagesBody, chat_request
from layerswarm.gateway.anthropic.replies import MessageWriter
from layerswarm.gateway.core.reply import start_chat
from layerswarm.gateway.core.sending import Framing, json_response, named_event, send_reply
from layerswarm.gateway.core.service import Service
from layerswarm.gateway.errors import ApiError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def is_its_request(request: web.Request) -> bool:
    asks_for_models = request.path.startswith("/v1/models") and "anthropic-version" in request.headers
    return asks_for_models or request.path.startswith("/v1/messages")


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


_FRAMING = Framing(named_event, lambda error: [error_body(error)], keep_alive=lambda: {"type": "ping"})


class AnthropicRoutes:
    """The handlers. The gateway routes the two of models itself, since OpenAI's have the same paths."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/messages", self._answer), web.post("/v1/messages/count_tokens", self._count_tokens)]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        async with (
            self._service.reading(MessagesBody, request) as (body, offloader),
            self._service.answering(request, body.model, offloader) as answers,
        ):
            translate = partial(chat_request, body, self._service.unsupported)
            options = body.sampling(body.max_tokens, body.stop_sequences)
            (reply,) = await start_chat(answers, translate, [options], "output_config")
            writer = MessageWriter(body, reply, answers.served.name)
            return await send_reply(request, answers, _FRAMING, writer, is_streamed=body.stream)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        async with self._service.reading(MessagesBody, request) as (body, offloader):
            translate = partial(chat_request, body, self._service.unsupported)
            return json_response({"input_tokens": await self._service.count_tokens(body.model, translate, offloader)})

    def describe_model(self, name: str, context: int) -> dict[str, Any]:
        known = {"type": "model", "id": name, "display_name": name, "created_at": self._service.started_at}
        return known | {"lifecycle": "active", "max_input_tokens": context}

    def list_models(self, contexts: dict[str, int]) -> web.Response:
        models = [self.describe_model(*each) for each in contexts.items()]
        ends = {"first_id": next(iter(contexts), None), "last_id": next(reversed(contexts), None)}
        return json_response({"data": models, "has_more": False, **ends})
