"""An answer as a row of blocks, each of which opens, grows and closes: thinking, text, or one call."""

import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

import msgspec

from layerswarm.client import Token
from layerswarm.gateway.core.reply import Reply, Update
from layerswarm.gateway.events import Arguments, CallBegins, CallEnds, Content, Reasoning

Kind = Literal["reasoning", "content", "call"]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


@dataclass
class Block:
    """One part of an answer. A call's text is its arguments."""

    kind: Kind
    name: str = ""  # of a call's function
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True  # known once it closes

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> dict[str, Any]:
        """For dialects that need an object. Broken JSON is wrapped in one, so that the tool's error can show it."""
        try:
            parsed = json.loads(self.text or "{}", strict=False, parse_constant=_refuse_constant)
            msgspec.json.encode(parsed)  # refuses half a surrogate pair
        except (ValueError, RecursionError):
            parsed = None
        return parsed if isinstance(parsed, dict) else {"invalid_json": self.text}


class Opens(NamedTuple):
    """A block begins, still empty."""

    block: Block


class Grows(NamedTuple):
    """More text of the open block, with the tokens since the last."""

    block: Block
    text: str
    tokens: Sequence[Token]


class Closes(NamedTuple):
    """The open block has all its text."""

    block: Block


Change = Opens | Grows | Closes


class _Splitter:
    def __init__(self) -> None:
        self._open: Block | None = None
        self._tokens: list[Token] = []

    def feed(self, update: Update) -> Iterator[Change]:
        self._tokens += update.tokens
        for event in update.events:
            match event:
                case Reasoning(text):
                    yield from self._grow("reasoning", text)
                case Content(text):
                    yield from self._grow("content", text)
                case Arguments(text):
                    yield from self._grow("call", text)
                case CallBegins(name):
                    yield from self._begin(Block("call", name))
                case CallEnds():
                    yield from self.close(is_whole=True)

    def close(self, *, is_whole: bool) -> Iterator[Change]:
        if self._open is not None:
            self._open.is_whole = is_whole
            yield Closes(self._open)
            self._open = None

    @property
    def is_in_call(self) -> bool:
        return self._open is not None and self._open.kind == "call"

    def _begin(self, block: Block) -> Iterator[Change]:
        yield from self.close(is_whole=not self.is_in_call)
        self._open = block
        yield Opens(block)

    def _grow(self, kind: Kind, text: str) -> Iterator[Change]:
        if self._open is None or self._open.kind != kind:
            yield from self._begin(Block(kind))
        assert self._open is not None
        self._open.pieces.append(text)
        yield Grows(self._open, text, self._tokens)
        self._tokens = []


async def changes_of(reply: Reply) -> AsyncGenerator[Change]:
    """At most one block is open at a time, and every block closes."""
    splitter = _Splitter()
    async for update in reply.updates():
        for change in splitter.feed(update):
            yield change
    is_whole = not reply.is_cut_off and not splitter.is_in_call
    if splitter.is_in_call and reply.ended_by_itself:  # it is broken, not cut off, and only its error can mend it
        is_whole = True
        reply.finish = "tool_calls"
    for change in splitter.close(is_whole=is_whole):
        yield change
