"""Checks one stream's tokens on other nodes, and has a third party settle any difference."""

import logging
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NoReturn

from layerswarm.client.audit.verdict import (
    WINDOW,
    Grade,
    exact_hops,
    first_difference,
    stand_ins,
    strain,
    tolerance_between,
    word_on,
)
from layerswarm.client.audit.verifier import Verifier, VerifierCandidates
from layerswarm.client.errors import AuditError, NoRouteError
from layerswarm.client.session.dispatcher import Dispatcher
from layerswarm.client.session.request import Claim, Request
from layerswarm.client.session.router import RouteRequirements
from layerswarm.common.errors import SwarmError
from layerswarm.protocol.seals import find_forger, hash_ids
from layerswarm.routing.route import Route
from layerswarm.routing.verifiability import is_sealed, signers_of

log = logging.getLogger(__name__)

_WRONG = "computed wrong results"


class CaughtError(AuditError):
    """Nodes of the stream's own route were outvoted."""

    position: int | None = None  # of the first claim that it may concern, if that is one which had passed


class _WitnessCaughtError(Exception):
    pass


class Audit:
    def __init__(
        self,
        board: Dispatcher,
        stream: Request,
        wish: RouteRequirements,
        *,
        is_secret: bool,
        began_at: float | None = None,
    ) -> None:
        self._began_at = began_at
        self.grade: Grade = "exact"  # the weakest check of any token so far
        self.dismissed: set[str] = set()  # nodes that this stream will not use again
        self._board, self._stream, self._wish, self._is_secret = board, stream, wish, is_secret
        self._ids = list(stream.ids)  # the prompt and the checked tokens
        self._id_digests = hash_ids((), self._ids)
        self._witness: Verifier | None = None
        self._window: deque[tuple[Claim, Claim]] = deque(maxlen=WINDOW)  # of this witness

    async def check(self, claims: Sequence[Claim]) -> None:
        """Pass the next claims, which are all of one route, or raise.

        `CaughtError` says that they are wrong, another `AuditError` that nobody can settle it, and `NoRouteError` that
        there is no witness.
        """
        route, first = claims[0].route, claims[0].position
        self._ids[first + 1 :] = [claim.token for claim in claims]
        self._id_digests[first:] = hash_ids(self._id_digests[max(0, first - 1) : first], self._ids[first:])
        if self._witness is not None and self._witness.route != route:
            await self.drop_witness()
        for claim in claims:
            self._check_seals(claim, is_own=True)
        while True:
            self._witness = self._witness or self._summon(self._summons_for(route), first)
            try:
                for claim, other in zip(claims, await self._witness.testify(self._ids, claims), strict=True):
                    await self._compare(claim, other)
                return
            except _WitnessCaughtError:
                await self.drop_witness()

    def _summons_for(self, route: Route) -> VerifierCandidates:
        """A secret audit shows no node these ids twice. In an open one, a node may check layers that another ran."""
        own = {hop.peer_id for hop in route}
        shunned = [self.dismissed | (own if self._is_secret else {hop.peer_id}) for hop in route]
        return VerifierCandidates(route, shunned, last_resort=own)

    async def drop_witness(self) -> None:
        witness, self._witness = self._witness, None
        self._window.clear()
        if witness is not None:
            await witness.aclose()

    def _summon(self, summons: VerifierCandidates, position: int) -> Verifier:
        return Verifier(self._board, self._stream, self._wish, summons, position, self._began_at)

    def _check_seals(self, claim: Claim, *, is_own: bool = False) -> None:
        if is_sealed(claim.route):
            signers = signers_of(claim.route, self._stream.wire)
            if (index := find_forger(claim.seals, signers, self._id_digests[claim.position])) is not None:
                self._convict(claim.route[index : index + 1], "passed on a false seal", is_own=is_own)

    async def _compare(self, claim: Claim, other: Claim) -> None:
        self._check_seals(other)
        exact = exact_hops(claim.route, other.route, self._wish.is_narrow)
        if (index := first_difference(claim, other, exact)) is not None:
            await self._settle_exactly(claim, other, index)
        if exact < len(claim.route):
            self.grade = "rough"
            self._window.append((claim, other))
            if strain(self._window, tolerance_between(claim.route, other.route)) > 1:
                await self._settle_roughly(exact)

    async def _ask_third(self, summons: VerifierCandidates, claims: Sequence[Claim], parties: Route) -> list[Claim]:
        try:
            async with aclosing(self._summon(summons, claims[0].position)) as third:
                return await third.testify(self._ids, claims)
        except NoRouteError as error:
            named = " and ".join(map(str, parties))
            raise AuditError(f"Nodes {named} disagree, and no third can settle it. {error}") from None

    async def _settle_exactly(self, claim: Claim, other: Claim, index: int) -> NoReturn:
        """All before this hop is agreed, so its stand-ins had the same input. Ask more until two say the same."""
        route, hop, speakers = claim.route, claim.route[index], [claim, other]
        while True:
            parties = tuple(each for speaker in speakers for each in stand_ins(hop, speaker.route))
            shunned: list[Collection[str]] = [self.dismissed] * len(route)
            shunned[index] = self.dismissed | {each.peer_id for each in parties}
            summons = VerifierCandidates(route, shunned, index + 1, {each.peer_id for each in route})
            (third,) = await self._ask_third(summons, [claim], parties)
            try:
                self._check_seals(third)
                if (earlier := first_difference(claim, third, index)) is not None:
                    self._convict(stand_ins(route[earlier], third.route), _WRONG)
            except _WitnessCaughtError:
                continue
            truth = word_on(claim, index, third)
            losers = [each for each in speakers if word_on(claim, index, each) != truth]
            if len(losers) < len(speakers):
                for loser in losers[1:]:
                    self._note_fault(stand_ins(hop, loser.route), _WRONG, is_proven=True)
                if len({each.peer_id for each in stand_ins(hop, losers[0].route)}) > 1:
                    await self._pin_down(losers[0])
                self._convict(stand_ins(hop, losers[0].route), _WRONG, is_own=losers[0] is claim)
            speakers.append(third)

    async def _pin_down(self, wrong: Claim) -> None:
        """Several nodes shared the hop that was outvoted, so audit their route in turn, at its own cuts."""
        inner = Audit(self._board, self._stream, replace(self._wish, wait_s=0), is_secret=False)
        inner._ids, inner._id_digests = list(self._ids), list(self._id_digests)
        try:
            await inner.check([wrong])
        except CaughtError:
            self.dismissed |= inner.dismissed
            raise _WitnessCaughtError from None
        except SwarmError:
            return
        finally:
            await inner.drop_witness()

    async def _settle_roughly(self, exact: int) -> None:
        """Nothing shows which of the unchecked hops is wrong, and a tolerance is no proof, so they are only doubted."""
        claims, others = [claim for claim, _ in self._window], [other for _, other in self._window]
        route, theirs = claims[-1].route, others[-1].route
        ours, theirs = route[exact:], tuple(each for hop in route[exact:] for each in stand_ins(hop, theirs))
        parties = self.dismissed | {hop.peer_id for hop in (*ours, *theirs)}
        shunned = [self.dismissed] * exact + [parties] * len(ours)
        thirds = await self._ask_third(VerifierCandidates(route, shunned), claims, (*ours, *theirs))
        self._window.clear()

        def fits(speakers: Sequence[Claim]) -> bool:
            tolerance = tolerance_between(speakers[-1].route, thirds[-1].route)
            return strain(list(zip(speakers, thirds, strict=True)), tolerance) <= 1

        wrong = "gave results far from those of other nodes"
        match fits(claims), fits(others):
            case False, True:
                self._convict(ours, wrong, is_own=True, is_proven=False, position=claims[0].position)
            case True, False:
                self._convict(theirs, wrong, is_proven=False)
            case False, False:
                raise AuditError(f"Nodes {' and '.join(map(str, (*ours, *theirs)))} disagree, and a third with both.")

    def _note_fault(self, hops: Route, deed: str, *, is_proven: bool) -> str:
        peer_ids, reputation = list(dict.fromkeys(hop.peer_id for hop in hops)), self._board.directory.reputation
        self.dismissed.update(peer_ids)
        if is_proven and len(peer_ids) == 1:
            reputation.note_lie(peer_ids[0], deed)
            news = f"Node {hops[0]} {deed}, and will not be used again."
        else:
            for peer_id in peer_ids:
                reputation.note_doubt(peer_id)
            news = f"Node {' or '.join(map(str, hops))} {deed}, and will be avoided for a day."
        log.warning("%s", news)
        return news

    def _convict(
        self, hops: Route, deed: str, *, is_own: bool = False, is_proven: bool = True, position: int | None = None
    ) -> NoReturn:
        news = self._note_fault(hops, deed, is_proven=is_proven)
        if is_own:
            caught = CaughtError(f"{news} The answer so far cannot be relied on; ask again.")
            caught.position = position
            raise caught
        raise _WitnessCaughtError
