"""A conversation as one model's template needs it.

Only the gateway's own markup goes through `as_markup`, so that nothing of the caller's can become a control token.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec

from layerswarm.gateway.chat_request import MAX_TOOLS, ChatMessage, FunctionSpec, ToolCall
from layerswarm.gateway.core.messages import in_turns
from layerswarm.gateway.formats.probe import REASONING_FIELDS, ChatFormat, Turn
from layerswarm.gateway.parsers.tool_formats import ToolFormat
from layerswarm.grammar.calls.syntax import Json

AsMarkup = Callable[[str], str]

_BEFORE_TOOLS = "You can call these functions:\n<tools>\n"
_AFTER_TOOLS = "\n</tools>\nTo call one, answer with nothing but:\n"
_EXAMPLE = ("the function's name", "each parameter", "its value")
_ACKNOWLEDGEMENT = ChatMessage("assistant", "OK.")  # Mistral's templates refuse an empty answer


def tool_entry(function: FunctionSpec, chat_format: ChatFormat) -> dict[str, Any]:
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    if chat_format.needs_whole_tools:
        fields["description"] = function.description or ""
        fields["parameters"] = function.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def write_turns(
    messages: Sequence[ChatMessage], tools: Sequence[Turn], chat_format: ChatFormat, as_markup: AsMarkup
) -> list[Turn]:
    """`tools` are the entries that the model is to be told of."""
    calls = chat_format.calls
    messages = list(_with_names_and_ids(messages, calls))
    if chat_format.system_messages != "any":
        messages = _with_one_system_message(messages)
    if chat_format.can_think and not chat_format.renders_thinking:
        messages = list(_with_thinking_as_text(messages, chat_format, as_markup))
    if calls and chat_format.renders_calls and calls.separator is None:
        messages = list(_with_one_call_each(messages))
    if calls and not chat_format.renders_calls:
        messages = [_with_calls_as_text(message, calls, as_markup) for message in messages]
    if calls and not chat_format.renders_results:
        messages = _with_results_as_text(messages, as_markup)
    if calls and tools and not chat_format.renders_tools:
        messages = _with_tools_as_text(messages, tools, calls, as_markup)
    if chat_format.needs_alternation:
        messages = in_turns(messages)
    messages = list(_with_missing_turns(messages, chat_format))
    if chat_format.system_messages == "none":
        messages = _without_system_message(messages)
    return [_turn(message, chat_format) for message in messages]


def _turn(message: ChatMessage, chat_format: ChatFormat) -> Turn:
    content = message.content
    reasoning = message.reasoning
    if message.tool_calls and content and not chat_format.takes_text_with_calls:
        reasoning = f"{reasoning}\n\n{content}" if reasoning else content
        content = ""
    return {
        "role": message.role,
        "content": content,
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call, chat_format) for call in message.tool_calls] or None,
        **dict.fromkeys(REASONING_FIELDS, reasoning),
    }


def _call(call: ToolCall, chat_format: ChatFormat) -> dict[str, Any]:
    arguments = _parsed(call)
    if chat_format.needs_text_arguments and not isinstance(arguments, str):
        arguments = _json(arguments)
    elif chat_format.calls and not isinstance(chat_format.calls.syntax, Json) and not isinstance(arguments, dict):
        arguments = {"arguments": arguments}  # these templates go through the keys
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _parsed(call: ToolCall) -> object:
    try:
        return msgspec.json.decode(call.arguments or "{}") if isinstance(call.arguments, str) else call.arguments
    except (ValueError, msgspec.DecodeError, RecursionError):
        return call.arguments  # a model's broken call comes back with the error that it caused


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_names_and_ids(messages: Sequence[ChatMessage], calls: ToolFormat | None) -> Iterator[ChatMessage]:
    """Give each result the name and id of its call. Without an id, it belongs to the first that it can answer."""
    waiting: dict[str, list[ToolCall]] = {}  # by the caller's ids
    count = 0
    for message in messages:
        if message.tool_calls:
            waiting = {}
            renamed = []
            for call in message.tool_calls:
                renamed.append(replace(call, id=_call_id(call, count, calls)))
                waiting.setdefault(call.id, []).append(renamed[-1])
                count += 1
            yield replace(message, tool_calls=renamed)
        elif message.role == "tool":
            given = message.tool_call_id or _first_waiting(waiting, message.name)
            unknown = ToolCall(given, message.name or "", "")
            candidates = waiting.get(given) or [replace(unknown, id=_call_id(unknown, count, calls))]
            call = candidates.pop(0)
            if not candidates:
                waiting.pop(given, None)
            yield replace(message, name=message.name or call.name or None, tool_call_id=call.id or None)
        else:
            yield message


def _first_waiting(waiting: Mapping[str, Sequence[ToolCall]], name: str | None) -> str:
    """Return the caller's id of the first call of that function, or else of the first call."""
    nearest = islice(waiting.items(), MAX_TOOLS)  # or a huge row of calls would take its length squared
    return next((given for given, calls in nearest if calls[0].name == name), next(iter(waiting), ""))


def _call_id(call: ToolCall, number: int, calls: ToolFormat | None) -> str:
    style = calls.ids if calls else "any"
    if style == "name and number":
        return f"functions.{call.name}:{number}"
    if style == "nine characters" and not (len(call.id) == 9 and call.id.isalnum()):
        return hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]
    return call.id


def _with_one_system_message(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    instructions = [message.content for message in messages if message.role == "system"]
    others = [message for message in messages if message.role != "system"]
    return [ChatMessage("system", "\n\n".join(instructions)), *others] if instructions else others


def _without_system_message(messages: list[ChatMessage]) -> list[ChatMessage]:
    match messages:
        case [ChatMessage("system", instructions), ChatMessage("user", question) as first, *others]:
            return [replace(first, content=f"{instructions}\n\n{question}"), *others]
    return messages


def _with_missing_turns(messages: Sequence[ChatMessage], chat_format: ChatFormat) -> Iterator[ChatMessage]:
    previous = None  # of those that are no system message
    for message in messages:
        follows_calls = previous is not None and (previous.role == "tool" or bool(previous.tool_calls))
        if message.role == "assistant" and previous is None and chat_format.needs_question_first:
            yield ChatMessage("user")
        elif message.role == "user" and follows_calls and chat_format.needs_answer_after_calls:
            yield _ACKNOWLEDGEMENT
        yield message
        if message.role != "system":
            previous = message


def _with_thinking_as_text(
    messages: Sequence[ChatMessage], chat_format: ChatFormat, as_markup: AsMarkup
) -> Iterator[ChatMessage]:
    """As other templates do, keep the thinking that led to the calls since the user last spoke."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    thinking = chat_format.thinking
    for index, message in enumerate(messages):
        if index > last_user and message.reasoning and message.tool_calls:
            thought = as_markup(thinking.opener) + thinking.padding + message.reasoning + thinking.padding
            content = thought + as_markup(thinking.closer) + thinking.padding + message.content
            yield replace(message, content=content, reasoning=None)
        else:
            yield message


def _with_one_call_each(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Turn parallel calls into a row of single ones, each in front of its result."""
    waiting: dict[str, list[ToolCall]] = {}
    opening = ChatMessage("assistant")  # the text and thinking, which go with the first call
    for message in [*messages, None]:
        if message is not None and message.role == "tool":
            due = waiting.get(message.tool_call_id or "", [])
            calls = [due.pop(0)] if due else []
        else:
            calls = [call for each in waiting.values() for call in each]
            waiting = {}
        for call in calls:
            yield replace(opening, tool_calls=[call])
            opening = ChatMessage("assistant")
        if message is not None and len(message.tool_calls) > 1:
            opening = message
            for call in message.tool_calls:
                waiting.setdefault(call.id, []).append(call)
        elif message is not None:
            yield message


def _with_calls_as_text(message: ChatMessage, calls: ToolFormat, as_markup: AsMarkup) -> ChatMessage:
    if not message.tool_calls:
        return message
    written = []
    for call in message.tool_calls:
        before, after = map(as_markup, calls.heads[0].replace("$ID", "\0").split("$NAME"))
        name = _json(call.name)[1:-1]
        head = before + name + after.replace("\0", call.id.rpartition(":")[2])
        written.append(head + _json(_parsed(call)) + as_markup(calls.tails[0]))
    text = as_markup(calls.opener + calls.gap) + as_markup(calls.separator or "").join(written)
    return replace(message, content=message.content + text + as_markup(calls.closer), tool_calls=())


def _with_results_as_text(messages: Sequence[ChatMessage], as_markup: AsMarkup) -> list[ChatMessage]:
    merged: list[tuple[ChatMessage, list[str]]] = []  # each with the parts of its content
    for message in messages:
        if message.role != "tool":
            merged.append((message, [message.content]))
            continue
        if not merged or merged[-1][0].role != "user":
            merged.append((ChatMessage("user"), []))
        merged[-1][1].append(as_markup("<tool_response>\n") + message.content + as_markup("\n</tool_response>"))
    return [replace(message, content="\n".join(parts)) for message, parts in merged]


def _with_tools_as_text(
    messages: Sequence[ChatMessage], tools: Sequence[Turn], calls: ToolFormat, as_markup: AsMarkup
) -> list[ChatMessage]:
    described = "\n".join(_json(tool["function"]) for tool in tools)
    example = next(calls.examples(*_EXAMPLE)).replace("$ID", "0")
    note = as_markup(_BEFORE_TOOLS) + described + as_markup(_AFTER_TOOLS + example)
    if messages[0].role == "system":
        return [ChatMessage("system", f"{messages[0].content}\n\n{note}"), *messages[1:]]
    return [ChatMessage("system", note), *messages]
