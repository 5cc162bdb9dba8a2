"""From a chat request to each of its answers as a stream of events, in no dialect's terms."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from layerswarm.client import Token
from layerswarm.client.options import Options
from layerswarm.gateway.answers import Answers
from layerswarm.gateway.chat_request import ChatRequest
from layerswarm.gateway.conversation import Conversation, prepare
from layerswarm.gateway.events import CallEnds, Content, Event, Reasoning
from layerswarm.gateway.served import Served

Finish = Literal["stop", "tool_calls", "length", "context"]  # "length" is the request's limit, "context" the route's

_OWN_ENDINGS = ("stop", "stop_token_ids", "ignore_eos", "min_tokens")


class Update(NamedTuple):
    """The next events of an answer, which may be none, and the tokens since the last update."""

    events: list[Event]
    tokens: list[Token]


class _PlainParser:
    def feed(self, text: str) -> list[Event]:
        return [Content(text)] if text else []

    def finish(self) -> list[Event]:
        return []


class Reply:
    """One answer. Its counts and its ending are final once `updates` has ended."""

    def __init__(self, answers: Answers, conversation: Conversation, options: Options) -> None:
        self.prompt_tokens = len(conversation.ids)
        self.cached_tokens = 0  # of the prompt's
        self.completion_tokens = 0
        self.reasoning_tokens = 0  # of the completion's
        self.finish: Finish = "stop"
        self.stop_string: str | None = None
        self.ended_by_itself = False  # the model wrote an end token
        self._answers = answers
        self._conversation = conversation
        self._max_tokens = options.get("max_tokens")
        self._pending = answers.generate(conversation.ids, options)

    @property
    def is_cut_off(self) -> bool:
        return self.finish in ("length", "context")

    async def updates(self) -> AsyncGenerator[Update]:
        stream = await self._pending
        self.cached_tokens = min(stream.cached_tokens, self.prompt_tokens - 1)  # the last hop computes the last again
        parser = self._conversation.new_parser()
        has_called = False
        async for text, tokens in self._answers.pieces(stream, with_markers=not isinstance(parser, _PlainParser)):
            events = parser.feed(text)
            if stream.finish_reason is not None:
                events = [*events, *parser.finish()]
            call_ends = [index for index, event in enumerate(events) if isinstance(event, CallEnds)]
            has_called = has_called or bool(call_ends)
            self.completion_tokens = stream.completion_tokens
            if any(isinstance(event, Reasoning) for event in events):
                self.reasoning_tokens = self.completion_tokens
            if call_ends and self._conversation.ends_after_call:
                events = events[: call_ends[0] + 1]
                await stream.close()
            yield Update(events, tokens)
        self.ended_by_itself = stream.finish_reason == "stop" and stream.stop_reason is None
        if stream.finish_reason == "length":
            self.finish = "length" if self.completion_tokens == self._max_tokens else "context"
        elif has_called:
            self.finish = "tool_calls"
        elif isinstance(stream.stop_reason, str):
            self.stop_string = stream.stop_reason


async def start_chat(
    answers: Answers, translate: Callable[[], ChatRequest], choices: Sequence[Options], schema_option: str
) -> list[Reply]:
    """Begin an answer for each of `choices`. `schema_option` is the dialect's name for the answer's schema."""

    def make_conversation() -> tuple[Conversation, str]:
        has_stop = any(choices[0].get(name) for name in _OWN_ENDINGS)
        request = replace(translate(), has_stop=has_stop)
        return prepare(request, answers.served), _constraining_option(request, schema_option)

    conversation, constrained_by = await answers.offloader.run(make_conversation)
    answers.offloader.end_turn()
    matcher = await answers.compile(None, conversation.grammar, choices[0].get("stop"), constrained_by)
    answers.prompt_tokens = len(conversation.ids)
    return [Reply(answers, conversation, options | {"grammar": matcher}) for options in choices]


def _constraining_option(request: ChatRequest, schema_option: str) -> str:
    """Return the option to name in a message about the answer's grammar."""
    if request.grammar:
        return "grammar"
    return "tools" if request.schema is None else schema_option


async def start_text(
    answers: Answers, prompt: str, options: Options, schema: dict[str, Any] | None, schema_option: str
) -> Reply:
    """Begin a continuation of plain text. All of it is content."""
    ids = await answers.offloader.run(lambda: answers.served.swarm.encode(prompt))
    answers.offloader.end_turn()
    matcher = await answers.compile(schema, None, options.get("stop"), schema_option)
    answers.prompt_tokens = len(ids)
    return Reply(answers, Conversation(ids, None, _PlainParser, False), options | {"grammar": matcher})


def describe_logprobs(tokens: Sequence[Token], served: Served) -> list[dict[str, Any]]:
    """All dialects that have log-probabilities write them alike."""

    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        return {"token": served.text_of(token_id), "logprob": logprob, "bytes": list(served.bytes_of([token_id]))}

    return [describe(each.id, each.logprob) | {"top_logprobs": [describe(*top) for top in each.top]} for each in tokens]
