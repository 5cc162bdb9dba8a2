"""A generation that is audited: alongside, or with each token held back until it has been checked."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from layerswarm.client.audit.auditor import Audit, CaughtError
from layerswarm.client.audit.verdict import Grade
from layerswarm.client.audit.verifier import CrampedError
from layerswarm.client.decoding.generation import FinishReason, Generation, Token
from layerswarm.client.errors import AuditError, NoRouteError
from layerswarm.client.options import Ending
from layerswarm.client.session.request import Claim
from layerswarm.client.session.session import Session
from layerswarm.common.errors import SwarmError
from layerswarm.common.tasks import task_group
from layerswarm.grammar.matcher import BaseMatcher
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.protocol.host import Compute
from layerswarm.routing.route import Route

log = logging.getLogger(__name__)

BATCH = 24  # tokens that a witness checks in one pass, unless a reader waits for them
LEAD = 16  # how far the route may run ahead of the checked tokens
LEAST_PATIENCE_S = 10.0

# Given the answer so far, the nodes to shun and those of second choice, returns a session that goes on from there.
Start = Callable[[Sequence[int], Collection[str], Collection[str]], tuple[Session, BaseMatcher | None]]


class AuditedGeneration(Generation):
    """With `is_strict`, no token is given out unchecked. Otherwise only the last one waits, and not for long."""

    def __init__(
        self,
        start: Start,
        tokenizer: Tokenizer,
        ending: Ending,
        *,
        is_strict: bool,
        background: Compute = asyncio.to_thread,
    ) -> None:
        session, matcher = start((), (), ())
        super().__init__(session, tokenizer, ending, matcher, lead=LEAD * is_strict, background=background)
        self._start, self._is_strict = start, is_strict
        wish = session.wish if is_strict else replace(session.wish, wait_s=0)
        self._audit = Audit(
            session.dispatcher,
            session.request,
            wish,
            is_secret=not is_strict,
            began_at=session.began_at if is_strict else None,
        )
        self._unchecked: deque[tuple[Claim, bool]] = deque()  # and whether it ends the answer
        self._checked: list[int] = []
        self._ending_token: tuple[Token, FinishReason] | None = None
        self._has_claims = asyncio.Event()
        self._has_given_up = self._is_disputed = False

    @property
    def audited(self) -> Grade:
        if self._is_disputed:
            return "disputed"
        given = self.worded - len(self.unread) - (self._ending_token is not None)
        return self._audit.grade if self._checked and len(self._checked) >= given else "none"

    @property
    def unchecked_route(self) -> Route:
        return self._unchecked[0][0].route if self._unchecked else ()

    def _pass_on(self, claim: Claim, is_last: bool) -> None:
        if not self._has_given_up:
            self._unchecked.append((claim, is_last))
            self._has_claims.set()
        if not self._is_strict:
            self._word(claim, is_last)

    def _give_out(self, token: Token, reason: FinishReason | None) -> None:
        if reason is None or self._is_strict or self._has_given_up:
            super()._give_out(token, reason)
        else:
            self._ending_token = token, reason

    async def _generate(self) -> None:
        cramped_at = None
        while True:
            second_choice = set[str]()
            try:
                await self._run_beside_audit()
                break
            except CrampedError:  # the route and its witness may fit the other way round
                if cramped_at == (cramped_at := len(self._checked)):
                    raise
                second_choice = {hop.peer_id for hop in self.unchecked_route}
            except CaughtError as caught:
                is_out = caught.position is not None and caught.position < self.prompt_tokens - 1 + self.worded
                if is_out or not self._is_strict:
                    self.unread.clear()
                    raise
            failovers, began_at = self.session.failovers, self.session.began_at
            self._unchecked.clear()
            self._adopt(*self._start(self._checked, self._audit.dismissed, second_choice))
            self.session.failovers, self.session.began_at = failovers + 1, began_at
        if self._ending_token is not None:
            ending, self._ending_token = self._ending_token, None
            super()._give_out(*ending)

    async def _run_beside_audit(self) -> None:
        now = asyncio.get_running_loop().time
        began = now()
        try:
            async with task_group() as tasks:
                auditing = tasks.create_task(self._audit_all())
                await self._run_session()
                self._has_claims.set()
                patience_s = None if self._is_strict else max(LEAST_PATIENCE_S, now() - began)
                await asyncio.wait([auditing], timeout=patience_s)
                auditing.cancel()
        finally:
            await self._audit.drop_witness()

    async def _audit_all(self) -> None:
        try:
            while batch := await self._next_batch():
                await self._audit.check([claim for claim, _ in batch])
                for claim, is_last in batch:
                    self._unchecked.popleft()
                    self._checked.append(claim.token)
                    if self._is_strict and self.finish_reason is None:
                        self._word(claim, is_last)
                self.go_on()
        except CaughtError:
            raise
        except SwarmError as error:
            if self._is_strict:
                raise _with_advice(error) from None
            self._has_given_up, self._is_disputed = True, isinstance(error, AuditError)
            log.log(logging.WARNING if self._is_disputed else logging.DEBUG, "The audit has stopped. %s", error)
            self._unchecked.clear()
            await self._audit.drop_witness()

    async def _next_batch(self) -> list[tuple[Claim, bool]]:
        """The first goes at once, so that the witness reads the prompt while the answer is still being written."""
        least = 1 if self._is_strict or not self._checked else BATCH
        while len(self._unchecked) < least and not self.session.request.is_finished:
            self._has_claims.clear()
            await self._has_claims.wait()
        if not self._unchecked or (self._is_strict and self.finish_reason is not None):
            return []
        route = self.unchecked_route
        return list(itertools.takewhile(lambda each: each[0].route is route, self._unchecked))


def _with_advice(error: SwarmError) -> SwarmError:
    if type(error) is not NoRouteError:
        return error
    advice = "With audit=1, every layer needs a second node. Add one, or lower audit."
    return NoRouteError(f"The answer cannot be checked. {error} {advice}", error.missing)
