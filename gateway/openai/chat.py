"""`/v1/chat/completions`."""

import secrets
from collections.abc import AsyncGenerator, Iterable, Sequence
from functools import partial
from typing import Any

from layerswarm.client import AsyncStream, Token
from layerswarm.gateway.answers import Answers, Choice
from layerswarm.gateway.conversation import Conversation, prepare
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.openai.bodies import ChatBody
from layerswarm.gateway.parsers.reasoning import ReasoningParser
from layerswarm.gateway.parsers.tool_calls import Arguments, CallBegins, Event, ToolCallParser
from layerswarm.gateway.served import Served


def new_answers(served: Served) -> Answers:
    return Answers(served, "chatcmpl-", ("chat.completion", "chat.completion.chunk"), _join)


async def start(body: ChatBody, answers: Answers) -> None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs: true.", "top_logprobs")
    if body.longest == 0:
        raise ApiError(400, "max_tokens must be at least 1.", "max_tokens")
    conversation = await answers.offloader.run(partial(prepare, body, answers.served))
    answers.offloader.end_turn()
    matcher = await answers.compile(None, conversation.grammar, body.stop, body.constrained_by)
    answers.prompt_tokens = len(conversation.ids)
    for index in range(body.n):
        options = body.options(index) | {"top_logprobs": body.top_logprobs, "grammar": matcher}
        stream = answers.served.swarm.generate(conversation.ids, **options)
        answers.streams.append(stream)
        answers.choices.append(_choice(index, stream, body, conversation, answers))


async def _choice(
    index: int, stream: AsyncStream, body: ChatBody, conversation: Conversation, answers: Answers
) -> AsyncGenerator[Choice]:
    def chunk(delta: dict[str, Any], tokens: Sequence[Token] = (), finish_reason: str | None = None) -> Choice:
        entries = [_entry(token, answers.served) for token in tokens] if body.logprobs else []
        logprobs = {"content": entries, "refusal": None} if entries else None
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

    thinking = ReasoningParser(conversation.is_thinking)
    deltas = _Deltas(most_calls=None if body.parallel_tool_calls else 1)
    names = [tool.function.name for tool in body.tools]
    parser = conversation.tool_format and ToolCallParser(conversation.tool_format, names)
    yield chunk({"role": "assistant", "content": ""})
    async for text, tokens in answers.pieces(stream, with_markers=True):
        thought, said = thinking.feed(text, is_last=stream.finish_reason is not None)
        events = [*parser.feed(said), *(parser.finish() if stream.finish_reason else ())] if parser else [said]
        delta = deltas.of(thought, events)
        if delta or (body.logprobs and tokens):
            yield chunk(delta, tokens)
        # An enforced answer holds one call anyway, and is checked at its end.
        if parser and parser.complete_calls and not body.parallel_tool_calls and conversation.grammar is None:
            await stream.close()
    reason = "stop"
    if stream.finish_reason == "length":
        reason = "length"
    elif parser and parser.complete_calls:
        reason = "tool_calls"
    yield chunk({}, finish_reason=reason)


class _Deltas:
    def __init__(self, most_calls: int | None) -> None:
        self.calls = 0
        self._most_calls = most_calls

    def of(self, thought: str, events: Iterable[Event]) -> dict[str, Any]:
        content = ""
        calls = dict[int, dict[str, Any]]()
        for event in events:
            match event:
                case CallBegins() if self.calls == self._most_calls:
                    break
                case CallBegins(name):
                    call_id = f"call_{secrets.token_hex(12)}"
                    function = {"name": name, "arguments": ""}
                    calls[self.calls] = {"index": self.calls, "id": call_id, "type": "function", "function": function}
                    self.calls += 1
                case Arguments(text):
                    call = calls.setdefault(self.calls - 1, {"index": self.calls - 1, "function": {"arguments": ""}})
                    call["function"]["arguments"] += text
                case str():
                    content += event
        delta = {"reasoning_content": thought, "content": content, "tool_calls": list(calls.values())}
        return {name: value for name, value in delta.items() if value}


def _entry(token: Token, served: Served) -> dict[str, Any]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        return {"token": served.text_of(token_id), "logprob": logprob, "bytes": list(served.bytes_of([token_id]))}

    return describe(token.id, token.logprob) | {"top_logprobs": [describe(*each) for each in token.top]}


def _join(chunks: Sequence[Choice]) -> Choice:
    deltas = [chunk["delta"] for chunk in chunks]
    calls = list[dict[str, Any]]()
    content, thought = ("".join(delta.get(name, "") for delta in deltas) for name in ("content", "reasoning_content"))
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            calls.append({name: value for name, value in call.items() if name != "index"})
        else:
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    message = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
    extras = {name: value for name, value in (("reasoning_content", thought), ("tool_calls", calls)) if value}
    entries = [entry for chunk in chunks if chunk["logprobs"] for entry in chunk["logprobs"]["content"]]
    return {
        "index": chunks[0]["index"],
        "message": message | extras,
        "logprobs": {"content": entries, "refusal": None} if entries else None,
        "finish_reason": chunks[-1]["finish_reason"],
    }
