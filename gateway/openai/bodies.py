"""The bodies of requests, checked, and their options in the library's terms."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from layerswarm.gateway.core.bodies import HarmlessValues, harmless_at
from layerswarm.gateway.core.options import OTHER_SERVERS_SAMPLING, SamplingBody, TokenLimit, Top
from layerswarm.gateway.errors import ApiError

MAX_CHOICES = 16

_UNSUPPORTED = {
    **OTHER_SERVERS_SAMPLING,
    **harmless_at([[]], "functions", "documents"),
    **harmless_at([], "audio", "web_search_options", "truncate_prompt_tokens", "chat_template"),
    **harmless_at([""], "suffix", "moderation", "prompt_logprobs"),
    # Each of these belongs to only one of the two routes.
    **harmless_at([False, []], "echo", "top_logprobs", "tools", "continue_final_message"),
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),  # a chat template writes them itself
    "function_call": ("none",),
    "modalities": (["text"],),
}


class StreamOptions(Struct):
    """Which further chunks a streamed reply has."""

    include_usage: bool | None = None
    include_route: bool | None = None


class JsonSchema(Struct):
    """The wrapper in which OpenAI's clients send a schema."""

    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    """Whether the answer is free text, any JSON object, or JSON of a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it


class Body(SamplingBody, kw_only=True):
    """The options that chat and plain completions share."""

    UNSUPPORTED: ClassVar[HarmlessValues] = _UNSUPPORTED

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: str | list[str] = msgspec.field(default_factory=list)
    response_format: ResponseFormat | None = None
    grammar: str = ""  # in Lark or GBNF

    @property
    def longest(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def schema(self) -> dict[str, Any] | None:
        if self.grammar and self.response_format is not None and self.response_format.type != "text":
            raise ApiError(400, "Give response_format or grammar, not both.", "grammar")
        match self.response_format:
            case ResponseFormat("json_object" | "json_schema", None, dict() as schema):
                return schema
            case ResponseFormat("json_object"):
                return {"type": "object"}
            case ResponseFormat("json_schema", JsonSchema(dict() as schema)):
                return schema
            case ResponseFormat("json_schema"):
                raise ApiError(400, "response_format needs json_schema.schema.", "response_format")
        return None


class Part(Struct):
    """One item of a message's content."""

    type: str
    text: str = ""
    refusal: str = ""


class Invocation(Struct):
    """The function and arguments of an earlier call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class Call(Struct):
    """A tool call in an earlier answer."""

    function: Invocation
    id: str | None = None


class Message(Struct):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # this and the next are other servers' names for it, if they hold text
    thinking: Any = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None  # on the last message, Mistral's and DeepSeek's `continue_final_message`


class Function(Struct):
    """What the model is told of a function; `parameters` is a JSON schema."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    """A tool that the model may call. Only functions are supported."""

    type: str
    function: Function | None = None


class AllowedTools(Struct):
    """The tools to which an answer's calls are held."""

    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Struct):
    """The function that the model must call, or the tools that it may."""

    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(Struct):
    """How much the model should think, as OpenRouter's clients say it."""

    effort: str | None = None
    enabled: bool | None = None


class ChatBody(Body, kw_only=True):
    """A request to `/v1/chat/completions`."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    parse_special: bool = False


class CompletionBody(Body, kw_only=True):
    """A request to `/v1/completions`."""

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: Top | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        prompts = [each for each in self.prompt if not isinstance(each, int)]
        if prompts and len(prompts) < len(self.prompt):
            raise ApiError(400, "prompt must be text, token ids, or a list of such prompts.", "prompt")
        return prompts or [[each for each in self.prompt if isinstance(each, int)]]
