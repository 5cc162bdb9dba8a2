"""From an OpenAI conversation to a prompt, and to the grammar that its answer must follow."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from layerswarm.common.errors import printable
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.openai.bodies import Call, ChatBody, Function, Message, Tool, check_tool_sizes
from layerswarm.gateway.parsers import reasoning
from layerswarm.gateway.parsers.tool_formats import HERMES, MISTRAL, ToolFormat, call_rules, format_of
from layerswarm.gateway.served import Served
from layerswarm.grammar.rules import schema_rule

Turn = dict[str, Any]

_BEFORE_TOOLS = "You can call these functions:\n<tools>\n"
_AFTER_TOOLS = """
</tools>
To call one, answer with nothing but:
<tool_call>
{"name": "the function's name", "arguments": {"each parameter": "its value"}}
</tool_call>"""


@dataclass(frozen=True)
class Conversation:
    """A chat's prompt, and how its answer is to be constrained and parsed."""

    ids: list[int]
    grammar: str | None
    tool_format: ToolFormat | None  # None if the answer can hold no call
    is_thinking: bool


def prepare(body: ChatBody, served: Served) -> Conversation:
    swarm = served.swarm
    turns = [_turn(message) for message in body.messages]
    if not swarm.tokenizer.template.exists:
        raise ApiError(400, f"{served.name} has no chat template. Use /v1/completions.", "model")
    check_tool_sizes(body.tools)
    functions, must_call = _functions(body)
    if functions and body.grammar:
        raise ApiError(400, "grammar cannot go with tools, unless tool_choice is none.", "grammar")
    tools = msgspec.to_builtins(body.tools) if functions else None
    template = swarm.tokenizer.template.text(with_tools=bool(tools))
    tool_format = format_of(template)
    if tool_format is None and "tool" not in template:
        tool_format = HERMES
        turns = _in_plain_turns(turns, tools, swarm.tokenizer.as_markup)
        tools = None
    elif tool_format is None and functions:
        raise ApiError(400, f"{served.name} writes tool calls in a format that is not supported.", "tools")
    elif tool_format is not None and tool_format.opener == MISTRAL.opener:
        _shorten_ids(turns)
    variables = dict(body.chat_template_kwargs)
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in template and "enable_thinking" not in template:
            raise ApiError(400, f"{served.name} has no reasoning_effort.", "reasoning_effort", "unsupported_parameter")
        variables = {
            "reasoning_effort": body.reasoning_effort,
            "enable_thinking": body.reasoning_effort != "none",
        } | variables
    ids = swarm.encode_chat(turns, tools, variables, parse_special=body.parse_special)

    schema = None if must_call else body.schema()
    rules = {} if schema is None else {"answer": schema_rule("answer", schema)}
    if tool_format is not None and functions and (must_call or rules):
        rules["call"] = call_rules(tool_format, functions, served.marker_ids)
    grammar = "\n".join([f"start: {' | '.join(rules)}", *rules.values()]) if rules else body.grammar or None
    is_thinking = served.bytes_of(ids[-12:]).rstrip().endswith(reasoning.OPENER.encode())
    if is_thinking and grammar:
        ids = ids + swarm.tokenizer.encode(f"{reasoning.CLOSER}\n\n", add_special_tokens=False)
        is_thinking = False
    return Conversation(ids, grammar, tool_format if functions else None, is_thinking)


def _functions(body: ChatBody) -> tuple[list[Function], bool]:
    """Return those that may be called, and whether one must be."""
    choice = body.tool_choice
    functions = [tool.function for tool in body.tools]
    if isinstance(choice, Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if choice not in ("none", "auto") and not functions:
        raise ApiError(400, "tool_choice asks for a function that is not among the tools.", "tool_choice")
    return [] if choice == "none" else functions, choice not in ("none", "auto")


def _turn(message: Message) -> Turn:
    content = message.content or ""
    if not isinstance(content, str):
        other = next((part.type for part in content if part.type not in ("text", "refusal")), None)
        if other:
            raise ApiError(400, f"Only text is supported in messages, not {printable(other, 40)}.", "messages")
        content = "\n".join(part.text or part.refusal for part in content)
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call) for call in message.tool_calls] if message.tool_calls else None,
    }


def _call(call: Call) -> dict[str, Any]:
    arguments = call.function.arguments
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = arguments  # a model's broken call comes back with the error that it caused
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": parsed}}


def _shorten_ids(turns: Sequence[Turn]) -> None:
    """Mistral's templates insist on ids of nine letters and digits."""
    for turn in turns:
        for holder, key in [(turn, "tool_call_id"), *((call, "id") for call in turn["tool_calls"] or ())]:
            if holder[key] is not None and not (len(holder[key]) == 9 and holder[key].isalnum()):
                holder[key] = hashlib.sha256(holder[key].encode()).hexdigest()[:9]


def _in_plain_turns(turns: Sequence[Turn], tools: Sequence[Any] | None, as_markup: Callable[[str], str]) -> list[Turn]:
    """For a template that knows no tools, write them, the calls and the results as text in the Hermes format.

    Only our own tags go through `as_markup`, so that only they can become control tokens.
    """

    def tagged(tag: str, text: str) -> str:
        return as_markup(f"<{tag}>\n") + text + as_markup(f"\n</{tag}>")

    def described(each: Turn) -> str:
        return json.dumps(each["function"], ensure_ascii=False)

    plain: list[Turn] = []
    parts: list[list[str]] = []  # of each plain turn's content
    for turn in turns:
        calls = (tagged("tool_call", described(call)) for call in turn["tool_calls"] or ())
        content = turn["content"] + "".join(calls)
        if turn["role"] != "tool":
            plain.append(turn | {"tool_calls": None})
            parts.append([content])
            continue
        if not plain or plain[-1]["role"] != "user":
            plain.append({"role": "user"})
            parts.append([])
        parts[-1].append(tagged("tool_response", content))
    for turn, contents in zip(plain, parts, strict=True):
        turn["content"] = "\n".join(contents)
    if tools:
        note = as_markup(_BEFORE_TOOLS) + "\n".join(map(described, tools)) + as_markup(_AFTER_TOOLS)
        opening = f"{plain.pop(0)['content']}\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": opening + note})
    return plain
