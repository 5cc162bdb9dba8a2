"""Turns a session's tokens into text, and decides when an answer ends."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Literal

from layerswarm.client.audit.verdict import Grade
from layerswarm.client.errors import InvalidAnswerError
from layerswarm.client.options import Ending
from layerswarm.client.session.request import Claim
from layerswarm.client.session.session import Session
from layerswarm.common.errors import SwarmError
from layerswarm.common.tasks import task_group
from layerswarm.grammar.matcher import BaseMatcher
from layerswarm.model.tokenizer import StopStrings, Tokenizer
from layerswarm.protocol.host import Compute
from layerswarm.routing.route import Route

FinishReason = Literal["stop", "length", "closed"]

READ_AHEAD = 2  # tokens; nodes do not work far ahead of a reader who has paused


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # empty while held back
    logprob: float  # under the model's own distribution
    top: tuple[tuple[int, float], ...] = ()  # the `top_logprobs` likeliest tokens here, with theirs


class Generation:
    """One answer. `background` runs the `matcher`'s work away from the event loop."""

    def __init__(
        self,
        session: Session,
        tokenizer: Tokenizer,
        ending: Ending,
        matcher: BaseMatcher | None = None,
        lead: int = 0,
        *,
        background: Compute = asyncio.to_thread,
    ) -> None:
        self._background = background
        self._needs_mask = asyncio.Event()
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

    def _adopt(self, session: Session, matcher: BaseMatcher | None) -> None:
        self.session, self._matcher = session, matcher
        session.request.on_token = self._take
        if self._ending.max_tokens is not None:
            session.request.longest = self.prompt_tokens + self._ending.max_tokens - 1
        self._note_reading()

    @property
    def audited(self) -> Grade:
        return "none"

    @property
    def unchecked_route(self) -> Route:
        """The route whose tokens are next to be audited, if any wait."""
        return ()

    async def run(self) -> None:
        try:
            await self._generate()
        except Exception as error:  # the reader gets it
            self.error = error

    async def _generate(self) -> None:
        await self._run_session()

    async def _run_session(self) -> None:
        if self._matcher is None:
            await self.session.run()
            return
        async with task_group() as tasks:
            masking = tasks.create_task(self._compute_masks(self._matcher))
            await self.session.run()
            masking.cancel()

    async def _compute_masks(self, matcher: BaseMatcher) -> None:
        """Each is worked out while the hops compute the token before it."""
        while True:
            self._needs_mask.clear()
            if not matcher.mask():
                try:
                    await self._background(matcher.compute)
                except SwarmError as error:
                    self._fail(error)
                    self.session.carry_tokens()
                    return
                self.session.carry_tokens()
            await self._needs_mask.wait()

    def _fail(self, error: SwarmError) -> None:
        """End the session. The reader gets the error after the tokens before it."""
        self.error = error
        self.session.request.is_finished = True

    def _take(self, token: int, _logprob: float) -> None:
        request = self.session.request
        held, ended = len(request.ids), token in self._end_ids
        is_last = ended or held - self.prompt_tokens == self._ending.max_tokens or not self.session.can_hold(held)
        if self._matcher is not None and not is_last:
            self._matcher.push(token)
            self._needs_mask.set()
        request.is_finished |= is_last
        self._pass_on(request.claims.pop(), is_last)

    def _pass_on(self, claim: Claim, is_last: bool) -> None:
        self._word(claim, is_last)

    def _word(self, claim: Claim, is_last: bool) -> None:
        ended = claim.token in self._end_ids
        if ended and self._matcher is not None and self._matcher.violation is not None:
            self._fail(InvalidAnswerError(self._matcher.violation))
            return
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
