"""Other nodes that run a stream's ids again, with the same cuts, and say what they would have sampled."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from layerswarm.client.audit.verdict import WITNESS_TOPS
from layerswarm.client.discovery.directory import Directory
from layerswarm.client.errors import NoRouteError
from layerswarm.client.session.dispatcher import Dispatcher
from layerswarm.client.session.request import Claim, Request
from layerswarm.client.session.router import Router, RouteRequirements
from layerswarm.client.session.session import Session
from layerswarm.common.errors import SwarmError
from layerswarm.common.units import format_ranges
from layerswarm.routing.cost import Server
from layerswarm.routing.coverage import missing_ranges
from layerswarm.routing.route import Hop, Route, choose_route
from layerswarm.routing.verifiability import are_twins, can_seal


class CrampedError(NoRouteError):
    """The only nodes that could stand in have no room for so many cuts."""


class VerifierCandidates(NamedTuple):
    """Who may stand in for each hop of a route."""

    route: Route
    shunned: Sequence[Collection[str]]  # by hop
    twins: int = 0  # for so many leading hops, only twins will do
    last_resort: Collection[str] = ()


class _VerifierRouter(Router):
    def __init__(self, directory: Directory, wish: RouteRequirements, summons: VerifierCandidates) -> None:
        super().__init__(directory, wish)
        self._summons = summons

    def _may_stand_in(self, index: int, server: Server) -> bool:
        summons = self._summons
        is_alike = index >= summons.twins or are_twins(summons.route[index].server.offer, server.offer)
        return is_alike and can_seal(server) and server.peer_id not in summons.shunned[index]

    def _choose(self, before: Route, tokens: int, *, forgiven: int = 0, without: str = "") -> Route | None:
        usable, pairs = self._usable(before, tokens, forgiven=forgiven, without=without)
        parts: list[Route] = []  # for each hop of the audited route
        dead_ends: set[tuple[int, str]] = set()  # nodes that nobody can follow after such a hop
        while (index := len(parts)) < len(self._summons.route):
            hop, sender = self._summons.route[index], parts[-1][-1].peer_id if parts else ""
            able = [
                each for each in usable if self._may_stand_in(index, each) and (index, each.peer_id) not in dead_ends
            ]
            servers = [each for each in able if (sender, each.peer_id) not in pairs]
            options = (choose_route(some, hop.layers, before, pairs) for some in self._best_first(hop, index, servers))
            if found := next(filter(None, options), None):
                parts.append(found)
            elif parts:
                dead_ends.add((index - 1, parts.pop()[-1].peer_id))
            else:
                return None
        return sum(parts, ())

    def _best_first(self, hop: Hop, index: int, servers: Sequence[Server]) -> list[list[Server]]:
        """Twins make the check exact, and one node for the whole hop leaves no doubt about whom to blame."""
        twins = [each for each in servers if are_twins(hop.server.offer, each.offer)]
        whole = [each for each in twins if each.offer.start <= hop.layers[0] and hop.layers[1] <= each.offer.stop]
        groups = [whole, *[twins] * (not self._wish.is_narrow or index >= self._summons.twins)]
        groups += [list(servers)] * (index >= self._summons.twins)
        shy = self._summons.last_resort
        return [some for group in groups for some in ([each for each in group if each.peer_id not in shy], group)]

    def _explain(self, tokens: int) -> SwarmError:
        allowed = self._allowed(tokens)
        missing = [
            gap
            for index, hop in enumerate(self._summons.route)
            for gap in missing_ranges(
                ((s.offer.start, s.offer.stop) for s in allowed if self._may_stand_in(index, s)), hop.layers
            )
        ]
        if not missing:
            return super()._explain(tokens)
        layers = format_ranges(*missing)
        old = " Nodes of an earlier release cannot check others." * any(not can_seal(each) for each in allowed)
        if self._doubled & self._banned:
            return CrampedError(f"No further node has room for layers {layers} of {self._directory.name}.", missing)
        return NoRouteError(f"No further node serves layers {layers} of {self._directory.name}.{old}", missing)


class Verifier:
    """Follows `stream` from `position` on. A session of its own survives failures as any other does.

    Given the time at which the stream began, it has that stream's right to room.
    """

    def __init__(
        self,
        board: Dispatcher,
        stream: Request,
        wish: RouteRequirements,
        summons: VerifierCandidates,
        position: int,
        began_at: float | None,
    ) -> None:
        self.route = summons.route
        sampling = structs.replace(stream.sampling, top_logprobs=max(WITNESS_TOPS, stream.sampling.top_logprobs))
        self._request = request = Request("generate", stream.spec, [], sampling, delivered=position, wire=stream.wire)
        self._masks: dict[int, bytes] = {}
        request.is_forced, request.on_token = True, self._note_claim
        if stream.mask is not None:
            request.mask = lambda: self._masks[request.delivered]
        wish = replace(wish, warm=None, ring=False)
        self._session = Session(board, request, wish, planner := _VerifierRouter(board.directory, wish, summons))
        if began_at is not None:
            self._session.began_at, planner.is_running = began_at, True
        self._task: asyncio.Task[None] | None = None
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    def _note_claim(self, _token: int, _logprob: float) -> None:
        self._has_news.set()

    async def _run(self) -> None:
        try:
            await self._session.run()
        except Exception as error:  # `testify` raises it
            self._error = error
            self._has_news.set()

    async def testify(self, ids: Sequence[int], claims: Sequence[Claim]) -> list[Claim]:
        """Return its own claim for each of these, which follow on those before. `ids` are the stream's."""
        request = self._request
        self._masks = {claim.position: claim.mask for claim in claims}
        request.ids += ids[len(request.ids) : claims[-1].position + 1]
        self._task = self._task or asyncio.create_task(self._run())
        request.is_wanted.set()
        self._session.carry_tokens()
        while len(request.claims) < len(claims):
            if self._error is not None:
                raise self._error
            self._has_news.clear()
            await self._has_news.wait()
        request.is_wanted.clear()
        return [request.claims.popleft() for _ in claims]

    async def aclose(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
