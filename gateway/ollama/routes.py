"""The routes of Ollama's API, and the shape of its errors."""

from functools import partial
from typing import Any

from aiohttp import web

from layerswarm.client.discovery.survey import ModelStatus
from layerswarm.gateway.answers import Answers
from layerswarm.gateway.core.reply import Reply, start_chat, start_text
from layerswarm.gateway.core.sending import Framing, json_line, json_response, send_reply
from layerswarm.gateway.core.service import Service
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.ollama.bodies import Body, ChatBody, GenerateBody, ShowBody
from layerswarm.gateway.ollama.replies import LineWriter, line, loaded
from layerswarm.gateway.served import Served

API_VERSION = "0.14.0"  # of Ollama; clients decide by it whether to use tools, thinking and its other APIs


def is_its_request(request: web.Request) -> bool:
    return request.path.startswith("/api/")


def error_body(error: ApiError) -> dict[str, Any]:
    return {"error": str(error)}


class OllamaRoutes:
    """The handlers."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/chat", self._chat),
            web.post("/api/generate", self._generate),
            web.post("/api/show", self._show),
            web.get("/api/tags", self._list_models),
            web.get("/api/ps", self._list_models),
            web.get("/api/version", self._show_version),
        ]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        unsupported = self._service.unsupported
        async with (
            self._service.reading(ChatBody, request) as (body, offloader),
            self._service.answering(request, body.model, offloader) as answers,
        ):
            if not body.messages:
                return json_response(loaded(body))
            options = await offloader.run(partial(body.sampling, unsupported))
            (reply,) = await start_chat(answers, partial(body.chat_request, unsupported), [options], "format")
            return await _send(request, body, reply, answers)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        async with (
            self._service.reading(GenerateBody, request) as (body, offloader),
            self._service.answering(request, body.model, offloader) as answers,
        ):
            if not body.prompt:
                return json_response(loaded(body))
            options = await offloader.run(partial(body.sampling, self._service.unsupported))
            if body.raw or not answers.served.swarm.tokenizer.template.exists:
                reply = await start_text(answers, body.prompt, options, body.schema, "format")
            else:
                (reply,) = await start_chat(answers, body.chat_request, [options], "format")
            return await _send(request, body, reply, answers)

    async def _list_models(self, _: web.Request) -> web.Response:
        """A model's size is what it takes on this machine."""
        models = [
            {
                "name": name,
                "model": name,
                "modified_at": self._service.started_at,
                "size": 0,
                "digest": status.fingerprint.weights,
                "details": _details(served, status),
                "context_length": status.context,
            }
            for name, (status, served) in (await self._service.catalogue.covered()).items()
        ]
        return json_response({"models": models})

    async def _show(self, request: web.Request) -> web.Response:
        async with self._service.reading(ShowBody, request) as (body, _):
            name = body.model or body.name
        served = await self._service.catalogue.find(name)
        status, _ = (await self._service.catalogue.covered()).get(served.name, (None, served))
        spec = served.swarm.spec
        template = served.swarm.tokenizer.template
        text = template.text(with_tools=False) if template.exists else ""
        can_call = template.exists and served.tools_format.calls is not None
        abilities = {"completion": True, "tools": can_call, "thinking": served.plain_format.can_think}
        model_info = {
            "general.architecture": spec.family,
            "general.basename": served.name,
            f"{spec.family}.block_count": spec.layer_count,
            f"{spec.family}.context_length": spec.context if status is None else status.context,
            f"{spec.family}.embedding_length": spec.hidden_size,
        }
        return json_response(
            {
                "modified_at": self._service.started_at,
                "template": text,
                "parameters": "",
                "details": _details(served, status),
                "model_info": model_info,
                "capabilities": [name for name, is_able in abilities.items() if is_able],
            }
        )

    async def _show_version(self, _: web.Request) -> web.Response:
        return json_response({"version": API_VERSION})


def _details(served: Served, status: ModelStatus | None) -> dict[str, Any]:
    family = served.swarm.spec.family
    precisions = sorted({node.offer.precision for node in status.nodes}) if status else []
    known = {"parent_model": "", "format": "layerswarm", "family": family, "families": [family]}
    return known | {"parameter_size": "", "quantization_level": "/".join(precisions)}


async def _send(request: web.Request, body: Body, reply: Reply, answers: Answers) -> web.StreamResponse:
    framing = Framing(json_line, lambda error: [error_body(error)], partial(line, body), "application/x-ndjson")
    return await send_reply(request, answers, framing, LineWriter(body, reply, answers), is_streamed=body.stream)
