"""Checks a route's hops one at a time, each on the inputs that its predecessor sealed."""

import asyncio
from collections.abc import Sequence
from typing import Literal, NamedTuple

from layerswarm.client.audit.convictions import Convictions
from layerswarm.client.audit.hop_check import HopCheck, Method
from layerswarm.client.audit.hop_verdict import tolerance_for
from layerswarm.client.audit.verifier import AuditedStream
from layerswarm.client.discovery.candidates import Candidates, uncovered
from layerswarm.client.errors import NoRouteError
from layerswarm.client.session.request import Claim
from layerswarm.common.errors import PeerError, SwarmError
from layerswarm.common.tasks import gather_or_cancel
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.features import Feature, supports
from layerswarm.routing.cost import Server
from layerswarm.routing.route import Hop, Route
from layerswarm.routing.verifiability import can_seal, can_verify_exactly, is_sealed

MAX_VERSIONS = 8  # of the activations, in one batch of claims; honest routes seldom have a second
_CONTROLS = 3
_RETRY_S = 1.0

_Reply = Literal["sealed", "other", "none"]  # the outputs that a hop gives when it is asked


class Findings(NamedTuple):
    """What is left open by a check that has found no fault."""

    unchecked: Route = ()
    withheld: Route = ()  # these did not give the outputs that they had sealed


def choose_method(spec: ModelSpec, hop: Hop, others: Sequence[Server]) -> Method | None:
    """Return None for a hop whose outputs can be had neither from an exact verifier nor from itself."""
    offer = hop.server.offer
    if not uncovered((each for each in others if can_verify_exactly(offer, each.offer)), hop.layers):
        return "exact"
    if not supports(offer, Feature.OUTPUTS):
        return None
    comparable = (each for each in others if tolerance_for(spec, offer, each.offer) is not None)
    return "none" if uncovered(comparable, hop.layers) else "close"


class HopAudit:
    """Follows one route of one session. It goes from the first hop to the last, and stops at the first fault.

    A hop's seal covers its inputs too, so an honest hop passes whatever its predecessor has given it.
    """

    def __init__(
        self, stream: AuditedStream, convictions: Convictions, route: Route, session_id: bytes, *, is_secret: bool
    ) -> None:
        self._stream = stream
        self._convictions = convictions
        self._route = route
        self._session_id = session_id
        own = frozenset(hop.peer_id for hop in route)
        self._shunned = [own if is_secret else frozenset({hop.peer_id}) for hop in route]
        self._checks: list[HopCheck] = []  # while they have all passed the same positions

    def is_needed(self, tokens: int) -> bool:
        """Say whether a hop has no exact verifier, and can be checked by itself."""
        return "close" in self._plan(tokens)

    def _plan(self, tokens: int) -> list[Method]:
        """Return how to check each hop, as far as the first whose outputs cannot be had."""
        if not is_sealed(self._route):
            return []
        candidates = Candidates(self._stream.dispatcher.directory, self._stream.requirements)
        unusable = candidates.avoided(0)[0] | self._convictions.dismissed
        servers = [each for each in candidates.allowed(tokens) if can_seal(each) and each.peer_id not in unusable]
        methods = []
        for hop, shunned in zip(self._route, self._shunned, strict=True):
            others = [each for each in servers if each.peer_id not in shunned]
            method = choose_method(self._stream.request.spec, hop, others)
            if method is None:
                break
            methods.append(method)
        return methods

    async def check(self, ids: Sequence[int], claims: Sequence[Claim]) -> Findings:
        """Raise as `Audit.check` does. The claims are consecutive, and their seals are true.

        A hop that computes positions again may seal other bits for them. Each such version is checked by itself.
        """
        left = list(range(len(claims)))
        last = left[-1]
        for _ in range(MAX_VERSIONS):
            findings, count = await self._check_version(ids[: claims[last].position + 1], claims[: last + 1])
            left = [index for index in left if not last - count < index <= last]
            if findings.withheld or not left:
                return findings
            last = self._stream.dispatcher.connection.rng.choice(left)
        return Findings(self._route)

    async def _check_version(self, ids: Sequence[int], claims: Sequence[Claim]) -> tuple[Findings, int]:
        """Check the version of the last claim. Also returns how many of the final claims are of that version."""
        while True:
            methods = self._plan(len(ids))
            try:
                return await self._walk(methods, ids, claims)
            except NoRouteError:
                if self._plan(len(ids)) == methods:  # otherwise a verifier has left, and others may do
                    raise

    async def _walk(self, methods: list[Method], ids: Sequence[int], claims: Sequence[Claim]) -> tuple[Findings, int]:
        checks = self._checks
        self._checks = []
        is_same_plan = bool(checks) and [each.method for each in checks] == methods
        goes_on = is_same_plan and len(checks[0].outputs) <= claims[0].position
        replies = await self._gather(checks, ids, claims[-1]) if goes_on else {}
        if not goes_on or "other" in replies.values():  # what has been checked so far may be of another version
            checks = [self._new_check(index, method) for index, method in enumerate(methods)]
            replies = await self._gather(checks, ids, claims[-1])
        withheld = tuple(hop for hop, reply in replies.items() if reply != "sealed")
        passed = []
        inputs = None
        for check in checks:
            if check.hop in withheld:
                break
            claims = await check.run(ids, inputs, claims)
            inputs = check.outputs
            if check.method != "none":
                passed.append(check.hop)
        if not withheld:
            self._checks = checks
        return Findings(tuple(hop for hop in self._route if hop not in passed), withheld), len(claims)

    def _new_check(self, index: int, method: Method) -> HopCheck:
        return HopCheck(self._stream, self._convictions, self._route, index, method, self._shunned[index])

    async def _gather(self, checks: Sequence[HopCheck], ids: Sequence[int], claim: Claim) -> dict[Hop, _Reply]:
        """Get all outputs before any is checked, since hops do not keep them for long."""
        asked = [check for check in checks if check.method != "exact"]
        replies = await gather_or_cancel(self._fetch(check, ids, claim) for check in asked)
        return {check.hop: reply for check, reply in zip(asked, replies, strict=True)}

    async def _fetch(self, check: HopCheck, ids: Sequence[int], claim: Claim) -> _Reply:
        """A failure counts only if other nodes answered before the attempt and after it. It may be the client's own."""
        peers = self._stream.dispatcher.connection.peers
        now = asyncio.get_running_loop().time
        deadline = now() + self._stream.requirements.wait_s + _RETRY_S
        was_online = False
        while True:
            try:
                rows = await check.outputs.fetch_next(peers, self._session_id, claim)
                return "sealed" if check.take(ids, rows, claim) else "other"
            except PeerError:
                is_online = await self._hears_others(check.hop)
            if was_online and is_online:
                return "none"
            was_online = is_online
            if not is_online:
                if now() > deadline:
                    raise SwarmError("The answer cannot be checked, since no node answers.")
                await asyncio.sleep(_RETRY_S)

    async def _hears_others(self, hop: Hop) -> bool:
        dispatcher = self._stream.dispatcher
        others = [each for each in dispatcher.directory.servers() if each.peer_id != hop.peer_id]

        async def answers(server: Server) -> bool:
            try:
                await dispatcher.connection.describe(server.contact)
            except PeerError:
                return False
            return True

        controls = dispatcher.connection.rng.sample(others, min(_CONTROLS, len(others)))
        return any(await gather_or_cancel(map(answers, controls)))
