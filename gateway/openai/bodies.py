"""The bodies of requests, checked, and their options in the library's terms."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from layerswarm.client.options import Options
from layerswarm.common.errors import printable
from layerswarm.gateway.errors import ApiError
from layerswarm.grammar.rules import MAX_NESTING, levels_of
from layerswarm.protocol.messages import MAX_TOP_LOGPROBS

MAX_CHOICES = 16
MAX_TOOLS = 128
MAX_CONTAINERS = 1 << 19  # arrays and objects in a body; every stream waits while they are made
MAX_TOOL_VALUES = 1 << 17  # in all tools' parameters together

# Options of other servers that would change the answer, each with the values at which it does not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "repetition_penalty", "repeat_penalty", "length_penalty", "num_beams"), (1,)),
    **dict.fromkeys(("typical_p", "typ_p", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(
        ("top_a", "mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)
    ),
    **dict.fromkeys(("min_tokens", "use_beam_search", "continue_final_message", "include_stop_str_in_output"), (0,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("functions", "stop_token_ids", "allowed_token_ids", "bad_words", "documents"), ([],)),
    **dict.fromkeys(("audio", "reasoning", "web_search_options", "truncate_prompt_tokens", "chat_template"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "suffix", "moderation"), ("",)),
    **dict.fromkeys(("echo", "top_logprobs", "tools"), (False, [])),  # each belongs to only one of the two routes
    **dict.fromkeys(("regex", "ebnf", "prompt_logprobs"), ("",)),
    **dict.fromkeys(("no_repeat_ngram_size", "top_n_sigma"), (0, -1)),
    "add_special_tokens": (False,),  # a chat template writes them itself
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}

Top = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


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


class Body(Struct, kw_only=True):
    """The options that chat and plain completions share."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop: str | list[str] = []
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    logit_bias: dict[str, float] = {}
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    grammar: str = ""  # in Lark

    @property
    def longest(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def schema(self) -> dict[str, Any] | None:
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

    @property
    def constrained_by(self) -> str:
        """The option to name in a message about the answer's grammar."""
        if self.grammar and self.schema() is not None:
            raise ApiError(400, "Give response_format or grammar, not both.", "grammar")
        if self.grammar:
            return "grammar"
        return "tools" if self.schema() is None else "response_format"

    def options(self, choice: int) -> Options:
        if not all(re.fullmatch("[0-9]{1,10}", token) for token in self.logit_bias):
            raise ApiError(400, 'The keys of logit_bias must be token ids, such as "42".', "logit_bias")
        return {
            "max_tokens": self.longest,
            "stop": [each for each in ([self.stop] if isinstance(self.stop, str) else self.stop) if each],
            "seed": None if self.seed is None else self.seed + choice,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": max(0, self.top_k),
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "ignore_eos": self.ignore_eos,
        }


class Part(Struct):
    """One item of a message's content."""

    type: str
    text: str = ""
    refusal: str = ""


class Invocation(Struct):
    """The function and arguments of an earlier call."""

    name: str
    arguments: str | dict[str, Any] = "{}"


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
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class Function(Struct, omit_defaults=True):
    """What the model is told of a function; `parameters` is a JSON schema."""

    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    """A function that the model may call, or in `tool_choice` must."""

    type: Literal["function"]
    function: Function


class ChatBody(Body, kw_only=True):
    """A request to `/v1/chat/completions`."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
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


def check_tool_sizes(tools: Sequence[Tool]) -> None:
    """A template writes the tools out with indentation, which takes their size times their depth."""
    values = 0
    for tool in tools:
        for depth, level in enumerate(levels_of(tool.function.parameters)):
            values += len(level)
            if depth > MAX_NESTING:
                problem = f"is nested deeper than the limit of {MAX_NESTING} levels"
            elif values > MAX_TOOL_VALUES:
                problem = f"takes the tools past their limit of {MAX_TOOL_VALUES:,} JSON values"
            else:
                continue
            raise ApiError(400, f"The schema of the tool {tool.function.name} {problem}.", "tools")


B = TypeVar("B", bound=Body)


def read_body(kind: type[B], content: bytes) -> B:
    """A null option is one that is left out."""
    if content.count(b"[") + content.count(b"{") > MAX_CONTAINERS:
        raise ApiError(400, f"The body has more opening brackets and braces than the limit of {MAX_CONTAINERS:,}.")
    try:
        given = msgspec.json.decode(content.decode(json.detect_encoding(content)))
    except RecursionError:
        raise ApiError(400, "The body's JSON is nested too deeply.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {printable(str(error))}.") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name not in kind.__struct_fields__ and value not in _UNSUPPORTED.get(name, (value,)):
            raise ApiError(
                400, f"{name} is not supported here, and would change the answer.", name, "unsupported_parameter"
            )
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        place = re.search(r"at `\$\.([^`]+)`|field `(\w+)`$", str(error))
        raise ApiError(400, f"{printable(str(error))}.", place and (place[1] or place[2])) from None
