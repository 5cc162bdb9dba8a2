"""`/v1/chat/completions`."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from functools import partial
from typing import Any

from layerswarm.client import Token
from layerswarm.gateway.answers import Answers
from layerswarm.gateway.core.bodies import Unsupported
from layerswarm.gateway.core.reply import Reply, describe_logprobs, start_chat
from layerswarm.gateway.core.sending import new_id
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.events import Arguments, CallBegins, Content, Event, Reasoning
from layerswarm.gateway.openai.bodies import ChatBody
from layerswarm.gateway.openai.replies import Choice, Choices
from layerswarm.gateway.openai.translation import chat_request
from layerswarm.gateway.served import Served


def new_choices(answers: Answers) -> Choices:
    return Choices(answers, "chatcmpl-", ("chat.completion", "chat.completion.chunk"), _join)


async def start(body: ChatBody, choices: Choices, unsupported: Unsupported) -> None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs: true.", "top_logprobs")
    options = [
        body.sampling(body.longest, body.stop, index) | {"top_logprobs": body.top_logprobs} for index in range(body.n)
    ]
    translate = partial(chat_request, body, unsupported)
    choices.replies = await start_chat(choices.answers, translate, options, "response_format")
    for index, reply in enumerate(choices.replies):
        choices.chunks.append(_choice(index, reply, body, choices.answers.served))


async def _choice(index: int, reply: Reply, body: ChatBody, served: Served) -> AsyncGenerator[Choice]:
    def chunk(delta: dict[str, Any], tokens: Sequence[Token] = (), finish_reason: str | None = None) -> Choice:
        entries = describe_logprobs(tokens, served) if body.logprobs else []
        logprobs = {"content": entries, "refusal": None} if entries else None
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

    deltas = _Deltas()
    yield chunk({"role": "assistant", "content": ""})
    async for events, tokens in reply.updates():
        delta = deltas.of(events)
        if delta or (body.logprobs and tokens):
            yield chunk(delta, tokens)
    yield chunk({}, finish_reason="length" if reply.is_cut_off else reply.finish)


class _Deltas:
    def __init__(self) -> None:
        self._calls = 0

    def of(self, events: Iterable[Event]) -> dict[str, Any]:
        thought = ""
        content = ""
        calls = dict[int, dict[str, Any]]()
        for event in events:
            match event:
                case Reasoning(text):
                    thought += text
                case Content(text):
                    content += text
                case CallBegins(name):
                    index = self._calls
                    function = {"name": name, "arguments": ""}
                    calls[index] = {"index": index, "id": new_id("call_"), "type": "function", "function": function}
                    self._calls += 1
                case Arguments(text):
                    index = self._calls - 1
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        delta = {"reasoning_content": thought, "content": content, "tool_calls": list(calls.values())}
        return {name: value for name, value in delta.items() if value}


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
