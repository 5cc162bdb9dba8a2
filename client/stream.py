"""An answer as it is generated."""

import asyncio
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from layerswarm.client.grammar import Matcher
from layerswarm.client.options import Ending
from layerswarm.client.request import Claim
from layerswarm.client.session import Session
from layerswarm.client.verdict import Grade
from layerswarm.model.tokenizer import StopStrings, Tokenizer
from layerswarm.protocol.errors import LocalError, SwarmError
from layerswarm.routing.route import Hop, HopTime

FinishReason = Literal["stop", "length", "closed"]

READ_AHEAD = 2  # tokens; nodes do not work far ahead of a reader who has paused


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # empty while held back
    logprob: float  # under the model's own distribution
    top: tuple[tuple[int, float], ...] = ()  # the `top_logprobs` likeliest tokens here, with theirs


class Generation:
    """Turns a session's tokens into text, and decides when the answer ends."""

    def __init__(
        self, session: Session, tokenizer: Tokenizer, ending: Ending, matcher: Matcher | None = None, lead: int = 0
    ) -> None:
        self.prompt_tokens = len(session.request.ids)
        self.worded = 0  # tokens that have been turned into text
        self.unread: deque[Token] = deque()
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.has_news = asyncio.Event()
        self._ending, self._lead = ending, lead
        self._end_ids = frozenset() if ending.ignore_eos else tokenizer.end_ids
        self._decoder, self._stops = tokenizer.decoder(session.request.ids), StopStrings(ending.stops)
        self._adopt(session, matcher)

    def _adopt(self, session: Session, matcher: Matcher | None) -> None:
        self.session, self._matcher = session, matcher
        session.request.on_token = self._take
        if self._ending.max_tokens is not None:
            session.request.longest = self.prompt_tokens + self._ending.max_tokens - 1
        self._note_reading()

    @property
    def audited(self) -> Grade:
        return "none"

    async def run(self) -> None:
        try:
            await self._generate()
        except Exception as error:  # the reader gets it
            self.error = error

    async def _generate(self) -> None:
        await self.session.run()

    def _take(self, token: int, _logprob: float) -> None:
        request = self.session.request
        held, ended = len(request.ids), token in self._end_ids
        is_last = ended or held - self.prompt_tokens == self._ending.max_tokens or not self.session.can_hold(held)
        if self._matcher is not None and not is_last and (problem := self._matcher.take(token)):
            self.error, request.is_finished = LocalError(problem), True
        request.is_finished |= is_last
        self._pass_on(request.claims.pop(), is_last)

    def _pass_on(self, claim: Claim, is_last: bool) -> None:
        self._word(claim, is_last)

    def _word(self, claim: Claim, is_last: bool) -> None:
        ended = claim.token in self._end_ids
        reason: FinishReason | None = None
        text = "" if ended else self._decoder.step(claim.token)
        text = self._stops.feed(text + self._decoder.release() if is_last else text)
        if is_last or self._stops.matched:
            text += self._stops.release()
            reason = "stop" if ended or self._stops.matched else "length"
            self.session.request.is_finished = True
        self.worded += 1
        self._give_out(Token(claim.token, text, claim.logprob, claim.top), reason)

    def _give_out(self, token: Token, reason: FinishReason | None) -> None:
        self.unread.append(token)
        self.finish_reason = reason
        self._note_reading()
        self.has_news.set()

    def _note_reading(self) -> None:
        request = self.session.request
        request.wanted = self.prompt_tokens + self.worded - len(self.unread) + READ_AHEAD + self._lead
        if self.finish_reason is None and len(self.unread) <= READ_AHEAD:
            request.is_wanted.set()
        else:
            request.is_wanted.clear()

    def go_on(self) -> None:
        self._note_reading()
        self.session.carry_tokens()


class AsyncStream:
    """Iterate over it for tokens. Awaiting it waits for the first token, and raises if there will be none."""

    def __init__(self, generation: Generation, task: asyncio.Task[None]) -> None:
        self._generation, self._task = generation, task
        self._texts: list[str] = []
        self._closed = False
        task.add_done_callback(lambda _: generation.has_news.set())

    @property
    def text(self) -> str:
        """The text of the tokens read so far."""
        return "".join(self._texts)

    @property
    def finish_reason(self) -> FinishReason | None:
        return "closed" if self._closed else None if self._generation.unread else self._generation.finish_reason

    @property
    def failovers(self) -> int:
        return self._generation.session.failovers

    @property
    def audited(self) -> Grade:
        """How the tokens read so far were checked on other nodes: "exact", "rough", "none" or "disputed"."""
        return self._generation.audited

    @property
    def route(self) -> list[Hop]:
        return list(self._generation.session.route)

    @property
    def hop_times(self) -> list[HopTime]:
        """Where a token's time goes, for each hop of `route`."""
        return self._generation.session.hop_times()

    @property
    def guesses_sent(self) -> int:
        return speculation.sent if (speculation := self._generation.session.request.speculation) else 0

    @property
    def guesses_accepted(self) -> int:
        return speculation.accepted if (speculation := self._generation.session.request.speculation) else 0

    @property
    def seed(self) -> int:
        return self._generation.session.request.sampling.seed

    @property
    def prompt_tokens(self) -> int:
        return self._generation.prompt_tokens

    @property
    def completion_tokens(self) -> int:
        """How many tokens have been read."""
        return len(self._texts)

    async def wait_until_admitted(self) -> None:
        """Return once every hop of a route has taken the stream, which can be long before its first token."""
        admission = asyncio.create_task(self._generation.session.request.is_admitted.wait())
        try:
            await asyncio.wait([admission, self._task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            admission.cancel()
        if self._task.done():
            await self._wait_for_token()

    async def _wait_for_token(self) -> Self:
        generation = self._generation
        while not generation.unread and not self._task.done():
            generation.has_news.clear()
            await generation.has_news.wait()
        if not generation.unread and self.finish_reason is None:
            raise generation.error or SwarmError("The swarm was closed before the answer ended.")
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._wait_for_token().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        await self._wait_for_token()
        if not self._generation.unread:
            raise StopAsyncIteration
        token = self._generation.unread.popleft()
        self._texts.append(token.text)
        self._generation.go_on()
        return token

    async def close(self) -> None:
        """Stop generating, and free the nodes."""
        self._closed = self.finish_reason in (None, "closed")
        self._generation.session.request.is_finished = True
        self._task.cancel()
        await asyncio.wait([self._task])
        self._generation.unread.clear()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __del__(self) -> None:
        if not self._task.done():
            with suppress(RuntimeError):  # the loop has closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
