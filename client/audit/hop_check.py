"""The check of one hop against other nodes that get its inputs, and who is at fault if they differ."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from layerswarm.client.audit.convictions import FAR_OFF, WRONG, Convictions
from layerswarm.client.audit.hop_verdict import ROWS, TIGHT, WIDE, Word, compare, have_same_results, tolerance_for
from layerswarm.client.audit.hop_verifier import Assignment, HopVerifier
from layerswarm.client.audit.sealed_outputs import SealedOutputs
from layerswarm.client.audit.verdict import WINDOW
from layerswarm.client.audit.verifier import AuditedStream
from layerswarm.client.audit.verifier_selection import VerifierCandidates
from layerswarm.client.errors import AuditError, NoRouteError
from layerswarm.client.session.request import Claim, Rows
from layerswarm.protocol.tensors import join_rows, pack, split_rows, unpack
from layerswarm.routing.cost import Server
from layerswarm.routing.route import Route

# "exact" needs nothing of the hop, since an exact verifier gives its outputs. "none" only passes them on.
Method = Literal["exact", "close", "none"]


class _Opinion(NamedTuple):
    verifier: HopVerifier
    word: Word


class HopCheck:
    """Follows one hop through one version of a stream's activations. `shunned` may not stand in for it."""

    def __init__(
        self,
        stream: AuditedStream,
        convictions: Convictions,
        route: Route,
        index: int,
        method: Method,
        shunned: frozenset[str],
    ) -> None:
        spec = stream.request.spec
        self.hop = route[index]
        self.method = method
        self.outputs = SealedOutputs(route, index, spec.residual_size, stream.request.wire == "int8")
        self._stream = stream
        self._convictions = convictions
        self._route = route
        self._is_last = index == len(route) - 1
        self._shunned = shunned
        self._verifier: HopVerifier | None = None
        self._rows: list[bytes] = []  # the hop's own, as it computed them: the new ones, and a window before those
        self._claims: list[Claim] = []  # of the last hop: a window of those that have passed

    def take(self, ids: Sequence[int], rows: Sequence[bytes], claim: Claim) -> bool:
        """Take the hop's further rows, if they lead to what it sealed in this claim."""
        digests = self.outputs.hash_next(ids, rows)
        if digests[-1] != self.outputs.sealed_in(claim):
            return False
        self.outputs.extend(rows, digests)
        self._rows = [*self._rows[1 - ROWS :], *rows]
        return True

    async def run(self, ids: Sequence[int], inputs: Rows | None, claims: Sequence[Claim]) -> Sequence[Claim]:
        """Return the final claims that this version covers, or raise. Unless it is exact, `take` comes first."""
        if self.method == "exact":
            await self._check_exactly(ids, inputs, claims)
            return claims
        outputs = self.outputs
        covered = itertools.takewhile(
            lambda each: outputs.digests[each.position] == outputs.sealed_in(each), claims[::-1]
        )
        claims = list(covered)[::-1]
        if self.method == "close":
            await self._check_closely(ids, inputs, claims)
        return claims

    async def _check_exactly(self, ids: Sequence[int], inputs: Rows | None, claims: Sequence[Claim]) -> None:
        assignment = Assignment(ids, inputs, len(self.outputs), claims if self._is_last else ())
        dissent: list[_Opinion] = []
        while True:
            opinion = await self._ask(assignment, dissent)
            rows = split_rows(pack(opinion.word.rows, self.outputs.dtype))
            digests = self.outputs.hash_next(ids, rows)
            is_as_sealed = all(
                digests[each.position - assignment.first] == self.outputs.sealed_in(each) for each in claims
            )
            is_for_hop = is_as_sealed and have_same_results(assignment.claims, opinion.word.claims)
            losers = [each for each in dissent if not _are_equal(each.word, opinion.word)]
            if is_for_hop or len(losers) < len(dissent):
                self._decide(opinion, losers, is_for_hop)
                self.outputs.extend(rows, digests)
                return
            dissent.append(opinion)

    async def _check_closely(self, ids: Sequence[int], inputs: Rows | None, claims: Sequence[Claim]) -> None:
        if self._is_last:
            goes_on = bool(self._claims) and self._claims[-1].position + 1 == claims[0].position
            self._claims = [*self._claims[1 - WINDOW :], *claims] if goes_on else list(claims)
        first = len(ids) - len(self._rows)
        assignment = Assignment(ids, inputs, first, self._claims)
        own = Word(first, unpack(join_rows(self._rows, self.outputs.dtype)), self._claims)
        dissent: list[_Opinion] = []
        while True:
            opinion = await self._ask(assignment, dissent)
            is_for_hop = await self._is_close(own, (self.hop,), opinion, assignment)
            losers = [
                each
                for each in dissent
                if not await self._is_close(each.word, each.verifier.route, opinion, assignment)
            ]
            if is_for_hop or len(losers) < len(dissent):
                pairs = zip(own.claims, opinion.word.claims, strict=True)
                position = next((claim.position for claim, other in pairs if claim.token != other.token), None)
                self._decide(opinion, losers, is_for_hop, position)
                return
            dissent.append(opinion)

    async def _is_close(self, word: Word, speakers: Route, opinion: _Opinion, assignment: Assignment) -> bool:
        """Beyond the tolerance, the verifier measures what rounding does to these very inputs.

        So a predecessor cannot get a hop blamed by giving it inputs on which no two nodes agree.
        """
        verifier = opinion.verifier
        spec = self._stream.request.spec
        pairs = itertools.product(speakers, verifier.route)
        tolerance = max(tolerance_for(spec, one.server.offer, other.server.offer) or WIDE for one, other in pairs)
        strains = compare(word, opinion.word, tolerance)
        if not strains.fit(verifier.floor):
            await verifier.measure_floor(assignment, opinion.word, tolerance)
        return strains.fit(verifier.floor)

    def _decide(
        self, winner: _Opinion, losers: Sequence[_Opinion], is_for_hop: bool, position: int | None = None
    ) -> None:
        """Two agree. Whoever a tolerance outvotes is only doubted. `position` is that of the first doubtful token."""
        is_proven = self.method == "exact"
        deed = WRONG if is_proven else FAR_OFF
        self._verifier = winner.verifier
        for loser in losers:
            self._convictions.record(loser.verifier.route, deed, is_proven=is_proven)
        if not is_for_hop:
            self._convictions.convict((self.hop,), deed, is_own=True, is_proven=is_proven, position=position)

    async def _ask(self, assignment: Assignment, dissent: Sequence[_Opinion]) -> _Opinion:
        """Return the word of the usual verifier or, once there is dissent, of nodes that have not spoken."""
        if not dissent:
            verifier = self._verifier or self._new_verifier(())
            return _Opinion(verifier, await verifier.recompute(assignment))
        parties = tuple(hop for each in dissent for hop in each.verifier.route)
        verifier = self._new_verifier(parties)
        try:
            return _Opinion(verifier, await verifier.recompute(assignment))
        except NoRouteError as error:
            names = " and ".join(map(str, (self.hop, *parties)))
            raise AuditError(f"Nodes {names} disagree, and no third can settle it. {error}") from None

    def _new_verifier(self, parties: Route) -> HopVerifier:
        def tolerance_of(server: Server) -> float | None:
            return tolerance_for(self._stream.request.spec, self.hop.server.offer, server.offer)

        servers = self._stream.dispatcher.directory.servers()
        second_best = {server.peer_id for server in servers if tolerance_of(server) != TIGHT}
        candidates = VerifierCandidates(
            (self.hop,),
            [self._shunned | self._convictions.dismissed | {hop.peer_id for hop in parties}],
            exact_hops=int(self.method == "exact"),
            last_resort=second_best | {hop.peer_id for hop in self._route},
            accepts=lambda server: tolerance_of(server) is not None,
        )
        return HopVerifier(self._stream, candidates)


def _are_equal(one: Word, other: Word) -> bool:
    return np.array_equal(one.rows, other.rows) and have_same_results(one.claims, other.claims)
