"""A chat request in no dialect's terms. Each dialect translates its own body into this."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from layerswarm.common.errors import printable
from layerswarm.gateway.errors import ApiError
from layerswarm.grammar.rules import MAX_NESTING, levels_of

MAX_TOOLS = 128
MAX_TOOL_VALUES = 1 << 17  # in all tools' parameters together
_FUNCTION_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


@dataclass(frozen=True)
class FunctionSpec:
    """What the model is told of a function; `parameters` is a JSON schema."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # a call that the model begins by itself must follow the schema


@dataclass(frozen=True)
class ToolCall:
    """A call in an earlier answer."""

    id: str
    name: str
    arguments: str | dict[str, Any]  # JSON text, which may be broken, or what it stands for


@dataclass(frozen=True)
class ChatMessage:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True)
class ChatRequest:
    """All that decides a chat's prompt and the form of its answer. Sampling options travel beside it."""

    messages: Sequence[ChatMessage]
    functions: Sequence[FunctionSpec] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # the model is told of all functions, but may call only these
    parallel_calls: bool = True
    schema: dict[str, Any] | None = None  # of the answer
    grammar: str = ""
    reasoning_effort: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    parse_special: bool = False
    has_stop: bool = False  # stop strings cannot go with a grammar, so `strict` alone then asks for none

    def callable_functions(self) -> list[FunctionSpec]:
        if self.tool_choice == "none":
            return []
        return [each for each in self.functions if self.allowed_tools is None or each.name in self.allowed_tools]


def effort_for(thinks: bool) -> str:
    """Return the `reasoning_effort` for a caller who only turns thinking on or off."""
    return "medium" if thinks else "none"


def check_request(request: ChatRequest) -> None:
    """Raise an ApiError for a request that no model could answer."""
    if not request.messages:
        raise ApiError(400, "A chat needs at least one message.", "messages")
    _check_functions(request.functions)
    unknown = set(request.allowed_tools or ()) - {function.name for function in request.functions}
    if unknown or (request.tool_choice == "required" and not request.callable_functions()):
        raise ApiError(400, "tool_choice asks for a function that is not among the tools.", "tool_choice")
    if request.grammar and request.callable_functions():
        raise ApiError(400, "grammar cannot go with tools, unless tool_choice is none.", "grammar")
    if request.grammar and request.schema is not None:
        raise ApiError(400, "Give a schema or a grammar, not both.", "grammar")
    if request.continue_final_message:
        _check_continuation(request)


def _check_continuation(request: ChatRequest) -> None:
    last = request.messages[-1]
    if last.role != "assistant" or last.tool_calls:
        raise ApiError(400, "Only a last message of the assistant's, without calls, can be continued.", "messages")
    if request.schema is not None:
        raise ApiError(400, "A schema describes a whole answer, so it cannot go with a continued message.", "messages")


def _check_functions(functions: Sequence[FunctionSpec]) -> None:
    """A template writes the tools out with indentation, which takes their size times their depth."""
    if len(functions) > MAX_TOOLS:
        raise ApiError(400, f"There are {len(functions):,} tools, and the limit is {MAX_TOOLS}.", "tools")
    values = 0
    for function in functions:
        if not _FUNCTION_NAME.fullmatch(function.name):
            rule = "A tool's name has 1 to 128 letters, digits, and the signs _ . and -"
            raise ApiError(400, f'{rule}, which "{printable(function.name, 140)}" has not.', "tools")
        for depth, level in enumerate(levels_of(function.parameters)):
            values += len(level)
            if depth > MAX_NESTING:
                problem = f"is nested deeper than the limit of {MAX_NESTING} levels"
            elif values > MAX_TOOL_VALUES:
                problem = f"takes the tools past their limit of {MAX_TOOL_VALUES:,} JSON values"
            else:
                continue
            raise ApiError(400, f"The schema of the tool {function.name} {problem}.", "tools")
