"""An answer as one of OpenAI's responses, and as the events that stream it."""

import itertools
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import Any

from layerswarm.gateway.core.blocks import Block, Closes, Grows, Opens, changes_of
from layerswarm.gateway.core.reply import Reply, describe_logprobs
from layerswarm.gateway.core.sending import Json, new_id
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.responses.bodies import ResponsesBody, TextFormat
from layerswarm.gateway.responses.translation import CUSTOM_INPUT, TOOL_TYPES, PlacedTool
from layerswarm.gateway.served import Served


class ResponseWriter:
    """The `ReplyWriter` of a response. Each block of the answer is an output item."""

    def __init__(
        self,
        body: ResponsesBody,
        tools: Mapping[str, PlacedTool],
        reply: Reply,
        served: Served,
        keep: Callable[[Json], None],
    ) -> None:
        """`keep` gets the finished response before the last event, after which the caller may refer to it."""
        self._id = new_id("resp_")
        self._output: list[Json] = []
        self._keep = keep
        self._body = body
        self._tools = tools
        self._reply = reply
        self._served = served
        self._status = "in_progress"
        self._item: Json = {}  # the open one
        self._logprobs: list[Json] = []  # of the open item
        self._numbers = itertools.count()
        self._created_at = int(time.time())

    def whole(self) -> Json:
        body = self._body
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._served.name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "usage": None if self._status == "in_progress" else self._usage(),
            "instructions": body.instructions,
            "max_output_tokens": None if body.max_output_tokens == -1 else body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "store": body.store,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "text": {"format": body.text.format or TextFormat("text")},
            "tool_choice": body.tool_choice,
            "tools": [tool for tool in body.tools if tool.type in (*TOOL_TYPES, "namespace")],
            "truncation": "disabled",
        }

    async def events(self) -> AsyncGenerator[Json]:
        """Use each at once, since the response in it goes on changing."""
        yield self._event("response.created", response=self.whole())
        yield self._event("response.in_progress", response=self.whole())
        async for change in changes_of(self._reply):
            match change:
                case Opens(block):
                    events = self._open(block)
                case Grows():
                    events = self._grow(change)
                case Closes(block):
                    events = self._close(block)
            for event in events:
                yield event
        self._status = "incomplete" if self._reply.is_cut_off else "completed"
        self._keep(self.whole())
        yield self._event(f"response.{self._status}", response=self.whole())

    def failure_events(self, error: ApiError) -> list[Json]:
        """The `openai` package raises on the first one's `error`. Other clients wait for the second."""
        self._status = "failed"
        problem = {"code": "rate_limit_exceeded" if error.status == 429 else "server_error", "message": str(error)}
        return [
            self._event("error", code=error.code, message=str(error), param=error.param, **error.body()),
            self._event("response.failed", response=self.whole() | {"error": problem}),
        ]

    def _open(self, block: Block) -> Iterator[Json]:
        self._item = self._new_item(block)
        self._logprobs = []
        yield self._event("response.output_item.added", output_index=len(self._output), item=self._item)
        if block.kind != "call":
            yield self._item_event("response.content_part.added", content_index=0, part=self._part(block))

    def _new_item(self, block: Block) -> Json:
        item: Json = {"status": "in_progress"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        if block.kind == "content":
            return item | {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        placed = self._tools.get(block.name)  # a model can make up a name
        item |= {"call_id": new_id("call_"), "name": block.name}
        if placed is not None and placed.namespace:
            item |= {"name": placed.tool.name, "namespace": placed.namespace}
        if placed is not None and placed.tool.type == "custom":
            return item | {"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""}
        return item | {"type": "function_call", "id": new_id("fc_"), "arguments": ""}

    def _grow(self, change: Grows) -> Iterator[Json]:
        text = change.text
        match self._item["type"]:
            case "reasoning":
                yield self._item_event("response.reasoning_text.delta", content_index=0, delta=text)
            case "message":
                logprobs = describe_logprobs(change.tokens, self._served) if self._body.wants_logprobs else []
                self._logprobs += logprobs
                yield self._item_event("response.output_text.delta", content_index=0, delta=text, logprobs=logprobs)
            case "function_call":
                yield self._item_event("response.function_call_arguments.delta", delta=text)

    def _close(self, block: Block) -> Iterator[Json]:
        text = block.text
        item = self._item | {"status": "completed" if block.is_whole else "incomplete"}
        match item["type"]:
            case "reasoning":
                yield self._item_event("response.reasoning_text.done", content_index=0, text=text)
            case "message":
                yield self._item_event("response.output_text.done", content_index=0, text=text, logprobs=self._logprobs)
            case "function_call":
                item["arguments"] = text
                yield self._item_event("response.function_call_arguments.done", name=item["name"], arguments=text)
            case "custom_tool_call":
                given = block.arguments().get(CUSTOM_INPUT)
                item["input"] = given if isinstance(given, str) else text
                yield self._item_event("response.custom_tool_call_input.delta", delta=item["input"])
                yield self._item_event("response.custom_tool_call_input.done", input=item["input"])
        if block.kind != "call":
            item["content"] = [self._part(block)]
            yield self._item_event("response.content_part.done", content_index=0, part=item["content"][0])
        yield self._event("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _usage(self) -> Json:
        reply = self._reply
        return {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
