"""The body of a request to `/v1/responses`."""

from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from layerswarm.gateway.core.bodies import HarmlessValues, harmless_at
from layerswarm.gateway.core.options import OTHER_SERVERS_SAMPLING, SamplingBody, TokenLimit, Top
from layerswarm.gateway.errors import ApiError


class Part(Struct, omit_defaults=True):
    """One part of an item's content."""

    type: str = ""
    text: str = ""
    refusal: str = ""


class Item(Struct, omit_defaults=True):
    """One item of a conversation: a message, thinking, a call, its output, or a reference to one of those."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[Part] | dict[str, Any] | None = None  # an object comes only from OpenAI's own tools

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.role is None else "message")


class Tool(Struct, omit_defaults=True):
    """A function, a custom tool whose input is free text, or one of OpenAI's own, which are not supported."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None  # of a custom tool's input


class ToolOrNamespace(Tool, omit_defaults=True):
    """An entry of `tools`."""

    tools: list[Tool] | None = None  # of a namespace


class ToolChoice(Struct, omit_defaults=True):
    """The tool that the model must call, or the tools that it may."""

    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] | None = None
    tools: list[Tool] | None = None


class TextFormat(Struct, omit_defaults=True):
    """Whether the answer is free text, any JSON object, or JSON of a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    """The form of the answer."""

    format: TextFormat | None = None


class ReasoningOptions(Struct):
    """How much the model should think."""

    effort: str | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    """A request to `/v1/responses`, or to count its tokens."""

    UNSUPPORTED: ClassVar[HarmlessValues] = {
        **OTHER_SERVERS_SAMPLING,
        **harmless_at([], "conversation", "prompt", "moderation"),
        "background": (False,),
    }

    model: str = ""
    input: str | list[Item] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: TokenLimit | None = None
    stop: str | list[str] = msgspec.field(default_factory=list)
    tools: list[ToolOrNamespace] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: Top = 0
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    grammar: str = ""  # in Lark or GBNF
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    continue_final_message: bool = False

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def schema(self) -> dict[str, Any] | None:
        match self.text.format:
            case TextFormat("json_object"):
                return {"type": "object"}
            case TextFormat("json_schema", schema=None):
                raise ApiError(400, "text.format needs a schema.", "text.format")
            case TextFormat("json_schema", schema=schema):
                return schema
        return None
