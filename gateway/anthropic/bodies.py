"""The body of a request to `/v1/messages`, and the chat request that it stands for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from layerswarm.gateway.chat_request import ChatMessage, ChatRequest, FunctionSpec, ToolCall, effort_for
from layerswarm.gateway.core.bodies import HarmlessValues, Unsupported, harmless_at
from layerswarm.gateway.core.messages import in_turns, with_prefill
from layerswarm.gateway.core.options import OTHER_SERVERS_SAMPLING, SamplingBody, TokenLimit
from layerswarm.gateway.errors import ApiError

# Claude Code puts this first in its system prompt. It changes with every request, and so would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\s]*;)*\s*")
_MODES: dict[str, Literal["none", "auto", "required"]] = {
    "none": "none",
    "auto": "auto",
    "any": "required",
    "tool": "required",
}


class Part(Struct):
    """A block of a system prompt or of a tool's result."""

    type: str
    text: str = ""


class Block(Part):
    """A block of a message. Its type says which fields count."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | list[Part] | dict[str, Any] | None = None  # an object comes only from Anthropic's own tools
    is_error: bool | None = None


class Message(Struct):
    """One turn of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Tool(Struct):
    """A tool that the model may use. Only the caller's own are supported."""

    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    """Whether the model may use tools, must use one, or must use the one named."""

    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    """Whether the model should think, and whether the caller gets the text."""

    type: str = "disabled"
    display: str | None = None


class OutputFormat(Struct):
    """The schema of the answer."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    """How hard the model should think, and the form of its answer."""

    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(SamplingBody, kw_only=True):
    """A request to `/v1/messages`, or to count its tokens."""

    UNSUPPORTED: ClassVar[HarmlessValues] = OTHER_SERVERS_SAMPLING | harmless_at([[]], "mcp_servers", "container")

    messages: Annotated[list[Message], Meta(min_length=1)]
    model: str = ""
    max_tokens: TokenLimit | None = None
    system: str | list[Part] = ""
    stream: bool = False
    stop_sequences: list[str] = msgspec.field(default_factory=list)
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # where the beta had it
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def wants_thinking(self) -> bool:
        return self.thinking.type != "disabled"

    @property
    def schema(self) -> dict[str, Any] | None:
        output_format = self.output_config.format or self.output_format
        return None if output_format is None else output_format.schema


def chat_request(body: MessagesBody, unsupported: Unsupported) -> ChatRequest:
    system = _BILLING_HEADER.sub("", _text(body.system, unsupported))
    messages = [ChatMessage("system", system)] if system else []
    for message in body.messages:
        messages += _messages(message, unsupported)
    choice = body.tool_choice
    effort = body.output_config.effort if body.wants_thinking else None
    return replace(
        with_prefill(in_turns(messages)),
        functions=list(_functions(body.tools, unsupported)),
        tool_choice=_MODES[choice.type],
        allowed_tools=[choice.name] if choice.type == "tool" else None,
        parallel_calls=choice.type != "tool" and not choice.disable_parallel_tool_use,
        schema=body.schema,
        reasoning_effort=effort or effort_for(body.wants_thinking),
        template_variables=body.chat_template_kwargs,
    )


def _functions(tools: Sequence[Tool], unsupported: Unsupported) -> Iterator[FunctionSpec]:
    for tool in tools:
        if tool.type is None or tool.type == "custom":
            yield FunctionSpec(tool.name, tool.description, tool.input_schema, bool(tool.strict))
        else:
            unsupported.report_type("A tool", tool.type, "tools")


def _messages(message: Message, unsupported: Unsupported) -> Iterator[ChatMessage]:
    """Each block becomes a message, for `in_turns` to join. Results come first, right after their calls."""
    if isinstance(message.content, str):
        yield ChatMessage(message.role, message.content)
        return
    for block in sorted(message.content, key=lambda each: each.type != "tool_result"):
        match block.type:
            case "tool_result":
                if isinstance(block.content, dict):
                    raise ApiError(400, "The content of a tool_result is text or a list of blocks.", "messages")
                result = ("Error: " if block.is_error else "") + _text(block.content or "", unsupported)
                yield ChatMessage("tool", result, tool_call_id=block.tool_use_id)
            case "tool_use":
                yield ChatMessage("assistant", tool_calls=[ToolCall(block.id, block.name, block.input)])
            case "thinking" | "redacted_thinking":
                yield ChatMessage("assistant", reasoning=block.thinking)
            case _:
                yield ChatMessage(message.role, _text([block], unsupported))


def _text(content: str | Sequence[Part], unsupported: Unsupported) -> str:
    if isinstance(content, str):
        return content
    texts = (part.text if part.type == "text" else unsupported.stand_in(part.type, "messages") for part in content)
    return "\n\n".join(texts)
