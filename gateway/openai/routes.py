"""The routes of OpenAI's completions and models."""

from typing import Any

from aiohttp import web

from layerswarm.gateway.core.sending import json_response
from layerswarm.gateway.core.service import Service
from layerswarm.gateway.openai import chat, completions
from layerswarm.gateway.openai.bodies import Body, ChatBody, CompletionBody
from layerswarm.gateway.openai.replies import Choices, send_streamed, send_whole


class OpenAiRoutes:
    """The handlers. The gateway routes the two of models itself, since Anthropic's have the same paths."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/chat/completions", self._chat), web.post("/v1/completions", self._complete)]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        async with (
            self._service.reading(ChatBody, request) as (body, offloader),
            self._service.answering(request, body.model, offloader, body.n) as answers,
        ):
            choices = chat.new_choices(answers)
            await chat.start(body, choices, self._service.unsupported)
            return await _send(request, body, choices)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        async with self._service.reading(CompletionBody, request) as (body, offloader):
            prompts = await offloader.run(body.prompts)
            async with self._service.answering(request, body.model, offloader, body.n * len(prompts)) as answers:
                choices = completions.new_choices(answers)
                await completions.start(body, prompts, choices)
                return await _send(request, body, choices)

    def describe_model(self, name: str, context: int) -> dict[str, Any]:
        created = int(self._service.started_at.timestamp())
        return {"id": name, "object": "model", "created": created, "owned_by": "layerswarm", "max_model_len": context}

    def list_models(self, contexts: dict[str, int]) -> web.Response:
        return json_response({"object": "list", "data": [self.describe_model(*each) for each in contexts.items()]})


async def _send(request: web.Request, body: Body, choices: Choices) -> web.StreamResponse:
    if body.stream:
        return await send_streamed(request, choices, body.stream_options)
    return await send_whole(choices)
