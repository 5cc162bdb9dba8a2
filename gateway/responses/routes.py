"""The routes of OpenAI's Responses API."""

from collections.abc import Sequence
from functools import partial

import msgspec
from aiohttp import web

from layerswarm.gateway.chat_request import ChatRequest
from layerswarm.gateway.core.bodies import MAX_BODY_BYTES
from layerswarm.gateway.core.reply import start_chat
from layerswarm.gateway.core.sending import Framing, Json, json_response, named_event, send_reply
from layerswarm.gateway.core.service import Service
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.offload import Offloader
from layerswarm.gateway.responses.bodies import Item, ResponsesBody
from layerswarm.gateway.responses.replies import ResponseWriter
from layerswarm.gateway.responses.store import ResponseStore, Stored
from layerswarm.gateway.responses.translation import chat_request, tools_by_function


class ResponsesRoutes:
    """The handlers, and the store of responses that they share."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = ResponseStore()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/responses", self._create),
            web.post("/v1/responses/input_tokens", self._count_tokens),
            web.get("/v1/responses/{id}", self._retrieve),
            web.delete("/v1/responses/{id}", self._delete),
        ]

    async def _create(self, request: web.Request) -> web.StreamResponse:
        async with (
            self._service.reading(ResponsesBody, request) as (body, offloader),
            self._service.answering(request, body.model, offloader) as answers,
        ):
            inputs = await self._gather_inputs(body, offloader)
            options = body.sampling(body.max_output_tokens, body.stop) | {"top_logprobs": body.top_logprobs}
            (reply,) = await start_chat(answers, partial(self._translate, body, inputs), [options], "text.format")
            tools = tools_by_function(body, self._service.unsupported)
            writer = ResponseWriter(body, tools, reply, answers.served, partial(self._keep, body, inputs))
            framing = Framing(named_event, writer.failure_events)
            return await send_reply(request, answers, framing, writer, is_streamed=body.stream)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        async with self._service.reading(ResponsesBody, request) as (body, offloader):
            translate = partial(self._translate, body, await self._gather_inputs(body, offloader))
            count = await self._service.count_tokens(body.model, translate, offloader)
            return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def _retrieve(self, request: web.Request) -> web.Response:
        return web.Response(body=self._store.get(request.match_info["id"]).response, content_type="application/json")

    async def _delete(self, request: web.Request) -> web.Response:
        self._store.delete(request.match_info["id"])
        return json_response({"id": request.match_info["id"], "object": "response", "deleted": True})

    async def _gather_inputs(self, body: ResponsesBody, offloader: Offloader) -> list[bytes]:
        """Return the JSON of all the conversation's items, with those that the body only refers to."""
        earlier: list[bytes] = []
        if body.previous_response_id is not None:
            previous = self._store.get(body.previous_response_id, "previous_response_id")
            earlier = [*previous.inputs, *previous.outputs.values()]
        given = await offloader.run(partial(_encode_items, body.items))
        inputs = earlier + [each if isinstance(each, bytes) else self._store.item(each) for each in given]
        size = sum(map(len, inputs))
        if size > MAX_BODY_BYTES:
            message = f"With the items that it refers to, the input is larger than the limit of {MAX_BODY_BYTES} bytes."
            raise ApiError(413, message, "input", "request_too_large")
        await offloader.add_bytes(size - sum(len(each) for each in given))
        return inputs

    def _translate(self, body: ResponsesBody, inputs: Sequence[bytes]) -> ChatRequest:
        items = [msgspec.json.decode(each, type=Item) for each in inputs]
        return chat_request(body, items, self._service.unsupported)

    def _keep(self, body: ResponsesBody, inputs: Sequence[bytes], response: Json) -> None:
        if body.store:
            outputs = {item["id"]: msgspec.json.encode(msgspec.convert(item, Item)) for item in response["output"]}
            self._store.add(response["id"], Stored(msgspec.json.encode(response), inputs, outputs))


def _encode_items(items: Sequence[Item]) -> list[bytes | str]:
    """Return each item's JSON, or the id to which it refers."""
    return [item.id or "" if item.kind == "item_reference" else msgspec.json.encode(item) for item in items]
