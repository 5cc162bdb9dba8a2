"""Finding a model's chat format, by having its template render small conversations."""

import json
import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.sequences import agreement
from layerswarm.gateway.events import Arguments, CallBegins
from layerswarm.gateway.formats.efforts import EFFORTS, effort_variables
from layerswarm.gateway.parsers.reasoning import HARMONY_CHANNELS, THINK_TAGS, THINKING_FORMATS, ThinkingFormat
from layerswarm.gateway.parsers.tool_calls import ToolCallParser
from layerswarm.gateway.parsers.tool_formats import (
    DEEPSEEK_V3,
    FALLBACK,
    FORMATS,
    HARMONY,
    HERMES,
    KIMI_K2,
    LLAMA3,
    MISTRAL,
    MISTRAL_ARGUMENTS,
    MISTRAL_BY_NAME,
    ToolFormat,
    format_of,
)
from layerswarm.grammar.calls.layouts import LayoutPattern
from layerswarm.model.template import ChatTemplate, TemplateLimitError

log = logging.getLogger(__name__)

Turn = dict[str, Any]
SystemMessages = Literal["any", "one", "none"]
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which one they read

_NAME = "some_function"
_KEY = "some_key"
_VALUE = "some_value"
_ARGUMENTS = {_KEY: _VALUE}
_TEXT = "some_text"
_ID = "call00001"
_THOUGHT = "some_thought"
_RESULT = "some_result"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}, "required": [_KEY]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A function.", "parameters": _PARAMETERS}}
_BARE_TOOL = {"type": "function", "function": {"name": _NAME}}
_QUESTION = {"role": "user", "content": "some_question"}
_ANSWER = {"role": "assistant", **dict.fromkeys(REASONING_FIELDS, _THOUGHT)}
_GREETING = {"role": "assistant", "content": _TEXT}
_TOOL_RESULT = {"role": "tool", "content": _RESULT, "name": _NAME, "tool_call_id": _ID}
_ASKS_FOR_HERMES = LayoutPattern('<tool_call>{"name":')


@dataclass(frozen=True)
class ChatFormat:
    """How a model writes, and which parts of a conversation the gateway must write in its template's place."""

    thinking: ThinkingFormat = THINK_TAGS
    can_think: bool = False
    thinks_on_new_line: bool = False  # its answer begins with a line end, as GLM-4.5's does
    calls: ToolFormat | None = FALLBACK  # None if the format is unknown
    unknown_example: str = ""  # then, how the template writes a call
    renders_tools: bool = False
    renders_calls: bool = False
    renders_results: bool = False
    renders_thinking: bool = False  # or it closes the thinking of earlier answers itself
    system_messages: SystemMessages = "any"  # how many it renders
    takes_text_with_calls: bool = True  # gpt-oss's refuses it beside thinking, and Gemma 4's ends the turn with it
    needs_text_arguments: bool = False
    needs_whole_tools: bool = False  # it fails on a function without a description or parameters
    # Gemma 3's and Mistral's refuse a conversation in which the user and the assistant do not take turns.
    needs_alternation: bool = False
    needs_question_first: bool = False
    needs_answer_after_calls: bool = False  # before the user speaks again
    efforts: tuple[str, ...] = EFFORTS  # the levels of reasoning_effort that it takes

    def layouts(self) -> list[str]:
        return [*self.thinking.layouts(), *(self.calls.layouts() if self.calls else ())]


def probe(template: ChatTemplate, vocabulary: Container[str], *, with_tools: bool) -> ChatFormat:
    """A model may have one template for conversations with tools, and another for those without."""
    if not template.exists:
        return ChatFormat()
    try:
        return _read_format(template, vocabulary, with_tools)
    except TemplateLimitError as error:  # each further sample could take as long
        log.warning("%s. The model's chat format stays unknown.", error)
        return ChatFormat()


def _read_format(template: ChatTemplate, vocabulary: Container[str], with_tools: bool) -> ChatFormat:
    renders_tools = with_tools and _NAME in _render(template, [_TOOL], [_QUESTION])
    render = partial(_render, template, [_TOOL] if renders_tools else None)
    source = template.text(with_tools=renders_tools)
    opening = render([_QUESTION])

    arguments: object = _ARGUMENTS
    if _format_in(render(_exchange(arguments))) is None and _VALUE in render(_exchange(json.dumps(_ARGUMENTS))):
        arguments = json.dumps(_ARGUMENTS)
    exchange = render(_exchange(arguments))
    renders_calls = _VALUE in exchange
    calls = _format_in(exchange) if renders_calls else _unrendered_format(opening, source)
    if calls is None and renders_tools and not renders_calls:
        calls = _mentioned_format(source)
    # A model that was distilled from another can have its template, and yet not its tokens or its training.
    if not renders_tools and (calls is None or calls.opener not in vocabulary):
        calls = FALLBACK
        renders_calls = False
    if not renders_calls:
        exchange = render([_QUESTION, _ANSWER | {"content": _TEXT}, _TOOL_RESULT])

    thinking = HARMONY_CHANNELS if calls is HARMONY else _thinking_format(source, vocabulary)
    answer = exchange.partition(_QUESTION["content"])[2].partition(_RESULT)[0]
    with_text = render(_exchange(arguments, _TEXT))
    efforts = tuple(effort for effort in EFFORTS if render([_QUESTION], effort))
    return ChatFormat(
        thinking=thinking or THINK_TAGS,
        can_think=thinking is not None,
        thinks_on_new_line=thinking is not None and exchange.startswith(f"{opening}\n{thinking.opener}"),
        calls=calls,
        unknown_example="" if calls else _example(opening, render(_exchange(_ARGUMENTS)) or exchange),
        renders_tools=renders_tools,
        renders_calls=renders_calls,
        renders_results=renders_calls or (calls is not FALLBACK and _RESULT in exchange),
        renders_thinking=thinking is not None and (_THOUGHT in answer or thinking.closer in answer),
        system_messages=_system_messages(render),
        takes_text_with_calls=not renders_calls
        or (_VALUE in with_text and _TEXT not in with_text.partition(_RESULT)[2]),
        needs_text_arguments=calls is not None and renders_calls and isinstance(arguments, str),
        needs_whole_tools=renders_tools and not _render(template, [_BARE_TOOL], [_QUESTION]),
        needs_alternation=bool(opening) and not render([_QUESTION, _QUESTION]),
        needs_question_first=bool(opening) and not render([_GREETING, _QUESTION]),
        needs_answer_after_calls=renders_calls and not render([*_exchange(arguments), _QUESTION]),
        efforts=(thinking.efforts if thinking else ()) or efforts,
    )


def _render(
    template: ChatTemplate, tools: Sequence[Turn] | None, turns: Sequence[Turn], effort: str | None = None
) -> str:
    """Return nothing if the template refuses."""
    try:
        return template.render(turns, tools, effort_variables(effort))
    except TemplateLimitError:
        raise
    except LocalError:
        return ""


def _exchange(arguments: object, text: str = "") -> list[Turn]:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return [_QUESTION, _ANSWER | {"content": text, "tool_calls": [call]}, _TOOL_RESULT]


def _format_in(exchange: str) -> ToolFormat | None:
    """Where a call is one JSON object, templates also differ in the order of its keys."""
    readable = (each for each in FORMATS if each.is_json_object and _parses_as(each, exchange))
    return format_of(exchange, _NAME, _KEY, _VALUE) or next(readable, None)


def _parses_as(tool_format: ToolFormat, exchange: str) -> bool:
    _, opener, rest = exchange.partition(_RESULT)[0].rpartition(tool_format.opener)
    match ToolCallParser(tool_format, {}, at_start=False).feed(opener + rest):
        case [CallBegins(name), Arguments(text), *_]:
            return name == _NAME and "".join(text.split()) == json.dumps(_ARGUMENTS, separators=(",", ":"))
    return False


def _unrendered_format(opening: str, source: str) -> ToolFormat | None:
    """SmolLM3's template only asks for calls. Some of DeepSeek's and Kimi's have code for calls that cannot run."""
    if _ASKS_FOR_HERMES.occurs_in(opening):
        return HERMES
    if DEEPSEEK_V3.opener in source and "```json" in source:
        return DEEPSEEK_V3
    return KIMI_K2 if KIMI_K2.opener in source else None


def _mentioned_format(source: str) -> ToolFormat | None:
    """The last resort for a template that describes tools and writes no call."""
    if MISTRAL.opener in source:
        return MISTRAL_BY_NAME if MISTRAL_ARGUMENTS in source else MISTRAL
    if HERMES.opener in source and "<function=" not in source and "<arg_key>" not in source:
        return HERMES
    return LLAMA3 if LLAMA3.opener in source or "ipython" in source else None


def _thinking_format(source: str, vocabulary: Container[str]) -> ThinkingFormat | None:
    written = (each for each in THINKING_FORMATS if each.closer in source)
    known = (each for each in THINKING_FORMATS if each.closer in vocabulary)
    return next(written, None) or next(known, None)


def _system_messages(render: Callable[[Sequence[Turn]], str]) -> SystemMessages:
    first = {"role": "system", "content": "first_instruction"}
    second = {"role": "system", "content": "second_instruction"}
    both = render([first, second, _QUESTION])
    if first["content"] in both and second["content"] in both:
        return "any"
    if first["content"] in render([first, _QUESTION]):
        return "one"
    return "none" if render([_QUESTION]) else "any"


def _example(opening: str, exchange: str) -> str:
    answer = exchange[agreement(opening, exchange) :].partition(_RESULT)[0].rpartition(_THOUGHT)[2]
    end = answer.find(_VALUE)
    return printable(json.dumps(answer[max(0, end - 140) : end + 50].strip(), ensure_ascii=False)) if end >= 0 else ""
