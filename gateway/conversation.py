"""From a chat request to a prompt, and to the grammar and the parser of its answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from layerswarm.gateway.chat_request import ChatRequest, check_request
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.events import AnswerParser
from layerswarm.gateway.formats.constraints import answer_grammar, is_enforced, schema_of
from layerswarm.gateway.formats.efforts import effort_variables
from layerswarm.gateway.formats.history import tool_entry, write_turns
from layerswarm.gateway.formats.probe import ChatFormat
from layerswarm.gateway.formats.probe import Turn as Turn
from layerswarm.gateway.parsers.answer import new_parser
from layerswarm.gateway.parsers.reasoning import Phase, ThinkingFormat
from layerswarm.gateway.served import Served
from layerswarm.grammar.calls.lark import LarkWriter

MAX_TOKENIZED = 1 << 18  # tokens of a text that is not answered; or the model's context, if that is longer
_TAIL_TOKENS = 32  # of a prompt; enough to hold a marker of thinking, even byte by byte

_EncodeChat = Callable[..., list[int]]


@dataclass(frozen=True)
class Conversation:
    """A chat's prompt, and how its answer is to be constrained and parsed."""

    ids: list[int]
    grammar: str | None
    new_parser: Callable[[], AnswerParser]
    ends_after_call: bool  # the caller closes the stream at the first `CallEnds`


def most_tokenized(served: Served) -> int:
    return max(MAX_TOKENIZED, served.swarm.spec.context)


def tokenize_chat(request: ChatRequest, served: Served) -> list[int]:
    """Return the prompt even if the model cannot hold it, since callers count to learn how much they must drop."""
    return _prepare(request, served, partial(served.swarm.tokenizer.encode_chat, limit=most_tokenized(served))).ids


def prepare(request: ChatRequest, served: Served) -> Conversation:
    return _prepare(request, served, served.swarm.encode_chat)


def _prepare(request: ChatRequest, served: Served, encode_chat: _EncodeChat) -> Conversation:
    if not served.swarm.tokenizer.template.exists:
        raise ApiError(400, f"{served.name} has no chat template. Use /v1/completions.", "model")
    check_request(request)
    schemas = {function.name: schema_of(function) for function in request.callable_functions()}
    chat_format = served.tools_format if schemas else served.plain_format
    if schemas and chat_format.calls is None:
        example = f": {chat_format.unknown_example}" if chat_format.unknown_example else "."
        raise ApiError(400, f"{served.name} writes tool calls in a format that is not supported{example}", "tools")
    thinking = chat_format.thinking
    ids = _encode(request, chat_format, served, encode_chat)
    phase = _phase(request, thinking, served.bytes_of(ids[-_TAIL_TOKENS:]))

    grammar = request.grammar or None
    skips_thinking = phase == "opened" and is_enforced(request) and request.reasoning_effort == "none"
    if grammar or skips_thinking:  # a caller's own grammar describes the whole answer
        ids = ids + served.swarm.tokenizer.encode(_lead_to_answer(thinking, phase), add_special_tokens=False)
        phase = "answer" if thinking.answer_openers or phase == "answer" else "closed"
    if is_enforced(request):
        grammar = answer_grammar(request, chat_format, phase, LarkWriter(served.marker_ids))
    parser = partial(new_parser, thinking, chat_format.calls, schemas, phase, parallel=request.parallel_calls)
    # An enforced answer holds no second call anyway, and is checked at its end.
    return Conversation(ids, grammar, parser, ends_after_call=not request.parallel_calls and grammar is None)


def _encode(request: ChatRequest, chat_format: ChatFormat, served: Served, encode_chat: _EncodeChat) -> list[int]:
    functions = request.callable_functions()
    if functions and is_enforced(request):  # the grammar keeps the model to the allowed ones
        functions = list(request.functions)
    tools = [tool_entry(function, chat_format) for function in functions]
    return encode_chat(
        write_turns(request.messages, tools, chat_format, served.swarm.tokenizer.as_markup),
        tools if tools and chat_format.renders_tools else None,
        effort_variables(request.reasoning_effort, chat_format.efforts) | dict(request.template_variables),
        parse_special=request.parse_special,
        continue_final_message=request.continue_final_message,
    )


def _phase(request: ChatRequest, thinking: ThinkingFormat, prompt_end: bytes) -> Phase:
    if request.continue_final_message:
        begun = request.messages[-1].content
        return "thinking" if begun.lstrip().startswith(thinking.opener) and thinking.closer not in begun else "answer"
    if prompt_end.rstrip().endswith(thinking.opener.encode()):
        return "opened"
    # With channels, the closer is also how every answer begins.
    is_closed = prompt_end.rstrip().endswith(thinking.closer.encode()) and not thinking.answer_openers
    return "closed" if is_closed else "start"


def _lead_to_answer(thinking: ThinkingFormat, phase: Phase) -> str:
    """Return the markup after which the model goes straight to its answer."""
    if thinking.answer_openers:
        return "" if phase == "answer" else thinking.answer_openers[0]
    return thinking.closer + 2 * thinking.padding if phase in ("opened", "thinking") else ""
