"""The bodies of requests to `/api/chat`, `/api/generate` and `/api/show`, and the chat requests that they stand for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from layerswarm.client.options import Options
from layerswarm.gateway.chat_request import ChatMessage, ChatRequest, effort_for
from layerswarm.gateway.core.bodies import HarmlessValues, JsonBody, Unsupported, harmless_at, read_fields
from layerswarm.gateway.core.messages import with_prefill
from layerswarm.gateway.core.options import SamplingBody, Top
from layerswarm.gateway.openai import bodies as openai
from layerswarm.gateway.openai.translation import calls_of, functions_of


class ModelOptions(SamplingBody, kw_only=True):
    """A request's `options`. Those that say how to load a model, such as `num_ctx`, pass."""

    num_predict: int | None = None  # below 1, no limit
    stop: str | list[str] = msgspec.field(default_factory=list)


class Message(Struct):
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[openai.Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Tool(openai.Tool):
    """Ollama's clients may leave out the type."""

    type: str = "function"


class Body(JsonBody, kw_only=True):
    """The options that chat and generate share."""

    model: str = ""
    stream: bool = True
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    keep_alive: float | str | None = None

    @property
    def schema(self) -> dict[str, Any] | None:
        if isinstance(self.format, dict):
            return self.format
        return {"type": "object"} if self.format else None

    def sampling(self, unsupported: Unsupported) -> Options:
        given = read_fields(ModelOptions, self.options, unsupported)
        if given.seed == -1:  # Ollama's word for a random one
            given.seed = None
        return given.sampling(given.num_predict or None, given.stop) | {"top_logprobs": self.top_logprobs}

    def request_for(self, messages: Sequence[ChatMessage]) -> ChatRequest:
        effort = effort_for(self.think) if isinstance(self.think, bool) else self.think
        return replace(with_prefill(messages), schema=self.schema, reasoning_effort=effort)


class ChatBody(Body, kw_only=True):
    """A request to `/api/chat`."""

    messages: list[Message] = msgspec.field(default_factory=list)
    tools: list[Tool] = msgspec.field(default_factory=list)

    def chat_request(self, unsupported: Unsupported) -> ChatRequest:
        messages = _with_ids([_message(message, unsupported) for message in self.messages])
        return replace(self.request_for(messages), functions=functions_of(self.tools, unsupported))


class GenerateBody(Body, kw_only=True):
    """A request to `/api/generate`."""

    UNSUPPORTED: ClassVar[HarmlessValues] = harmless_at(["", []], "suffix", "template", "context", "images")

    prompt: str = ""
    system: str = ""
    raw: bool = False

    def chat_request(self) -> ChatRequest:
        system = [ChatMessage("system", self.system)] if self.system else []
        return self.request_for([*system, ChatMessage("user", self.prompt)])


class ShowBody(JsonBody, kw_only=True):
    """A request to `/api/show`."""

    model: str = ""
    name: str = ""  # what older clients call it


def _message(message: Message, unsupported: Unsupported) -> ChatMessage:
    images = [unsupported.stand_in("image", "messages") for _ in message.images or ()]
    content = "\n".join([*images, message.content or ""])
    calls = calls_of(message.tool_calls)
    return ChatMessage(message.role, content, message.tool_name, message.thinking, calls, message.tool_call_id)


def _with_ids(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Ollama's clients drop the ids of calls, which some templates need. `write_turns` pairs the results."""
    numbered = []
    for turn, message in enumerate(messages):
        calls = [replace(call, id=call.id or f"call_{turn}_{at}") for at, call in enumerate(message.tool_calls)]
        numbered.append(replace(message, tool_calls=calls))
    return numbered
