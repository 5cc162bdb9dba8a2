"""Finds one stream a route, again after each failure, and decides how long to wait for one."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from layerswarm.client.discovery.directory import Directory
from layerswarm.client.discovery.prefix_affinity import CachedPrefix
from layerswarm.client.errors import BusyError, ContextLengthError, NoRouteError
from layerswarm.client.session.failure_detector import Failure
from layerswarm.common.errors import SwarmError
from layerswarm.common.stopwatch import Stopwatch
from layerswarm.common.units import Range, format_ranges
from layerswarm.protocol.features import Feature, missing_features
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.messages import PRECISIONS, Precision
from layerswarm.routing.cost import TYPICAL_ANSWER_TOKENS, Need, Server
from layerswarm.routing.coverage import missing_ranges
from layerswarm.routing.holding import rank
from layerswarm.routing.route import Hop, Route, answer_s, choose_route, offered_compute_s
from layerswarm.routing.verifiability import with_twins

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 1.0
SPREAD = 0.08  # each stream sees each node as up to this much slower, so that clients do not all choose alike
_LOCKSTEP_SEARCHES = 40  # after so many without a token, the pauses are random
RESET_PATIENCE_S = 3.0  # how long a link may go on being reset, without progress, before the stream leaves it
_CLEARLY, _RELUCTANCE = 0.8, 1000.0


@dataclass(frozen=True)
class RouteRequirements:
    layers: Range
    expected_tokens: int  # a route that can hold this many is preferred
    wait_s: float
    min_precision: Precision | None
    warm: CachedPrefix | None = None
    ring: bool = False
    row_bytes: int = 0
    features: frozenset[Feature] = frozenset()  # that every hop needs
    is_narrow: bool = False  # the wire is int8, so results depend on the cuts
    shunned: frozenset[str] = frozenset()
    wants_twins: bool = False  # a route that can be audited exactly comes before a faster one
    second_choice: frozenset[str] = frozenset()  # nodes to use only where no other will do


def _numerics(route: Route, is_narrow: bool) -> list[tuple[Precision, str, bool]]:
    """Return, for each layer, what its result depends on."""
    return [
        (hop.precision, hop.server.offer.backend, is_narrow and layer == hop.layers[0])
        for hop in route
        for layer in range(*hop.layers)
    ]


class Router:
    """Counts the time without progress against `wait`. While `stopwatch` is entered, a sleep does not count."""

    def __init__(self, directory: Directory, wish: RouteRequirements) -> None:
        self.is_running = False  # the stream was admitted, so a want of room may delay it but never end it
        self._directory, self._wish = directory, wish
        self.stopwatch = Stopwatch()
        self._now = self.stopwatch.elapsed_s
        self._banned = set(wish.shunned)  # for the whole stream
        self._disputes: set[tuple[str, str]] = set()  # likewise; either of the pair may be the one at fault
        self._doubled: set[str] = set()
        self._full: set[str] = set()  # until the next pause
        self._unreached: set[str] = set()  # until the next search; it may be this client's fault
        self._likely_down: set[str] = set()  # with no control to prove it; they are blamed if the stream fails
        self._breaks = Counter[tuple[str, str]]()  # of links, and of sessions that a node lost, since the last progress
        self._outages = Counter[tuple[str, str]]()  # those of them that were the client's own
        self._troubles: dict[str, tuple[Hop, str]] = {}
        self._searches, self._waited_s = 0, 0.0  # since the last progress
        self._counted_at = 0.0  # up to when the time has been counted as waiting, or let off
        self._is_waiting = False

    @property
    def left_s(self) -> float:
        """Of `wait`."""
        return self._wish.wait_s - self._waited_s - (self._now() - self._counted_at if self._is_waiting else 0.0)

    def note_progress(self) -> None:
        self.is_running, self._searches, self._waited_s = True, 0, 0.0
        self._counted_at = self._now()
        self._breaks.clear()
        self._outages.clear()
        self._full.clear()
        self._unreached.clear()
        self._likely_down.clear()

    def _count_time(self, *, as_waiting: bool) -> None:
        if as_waiting:
            self._waited_s += self._now() - self._counted_at
        self._counted_at = self._now()

    def _is_repeat(self, pair: tuple[str, str]) -> bool:
        """The time that an attempt took to fail counts as waiting only if it has failed there before."""
        return pair in self._breaks or (self._searches > 0 and pair[0] in self._troubles)

    @contextmanager
    def waiting_for(self, peer_id: str) -> Iterator[None]:
        self._count_time(as_waiting=self._is_repeat((peer_id, "")))
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False
            self._count_time(as_waiting=True)

    def _note_break(self, pair: tuple[str, str], failure: Failure) -> bool:
        """Return whether the route gets another try."""
        self._breaks[pair] += 1
        if failure.kind == "outage":
            self._outages[pair] += 1
            return self._outages[pair] <= 2 or self._waited_s < max(RESET_PATIENCE_S, self._wish.wait_s)
        breaks = self._breaks[pair] - self._outages[pair]
        if failure.symptom == "closed":
            return breaks <= 2 or self._waited_s < RESET_PATIENCE_S
        return breaks <= (2 if failure.kind == "gone" else 1)

    async def pause_before_retry(self) -> None:
        if (breaks := max(self._breaks.values(), default=0)) > 1:
            await asyncio.sleep(min(FIRST_PAUSE_S * (breaks - 1), LONGEST_PAUSE_S / 2))

    def note_failure(self, route: Route, failure: Failure) -> bool:
        """Return whether to try the same route once more."""
        hop = route[failure.hop]
        pair = hop.peer_id, route[failure.hop + 1].peer_id if failure.kind in ("link", "disputed") else ""
        pausing = self.is_running and failure.kind == "full"
        self._count_time(as_waiting=self._is_repeat(pair) and not pausing)
        if (failure.kind in ("link", "gone") or failure.is_node_up) and self._note_break(pair, failure):
            return True
        self._troubles[hop.peer_id] = hop, failure.reason
        if failure.kind == "link":
            self._directory.avoid_pair(*pair)
        elif failure.kind == "disputed":
            self._disputes.add(pair)
        elif failure.kind == "doubled":  # a route that keeps nothing may have it only once
            (self._banned if hop.peer_id in self._doubled else self._doubled).add(hop.peer_id)
        elif failure.kind == "full":
            self._full.add(hop.peer_id)
        elif failure.kind in ("outage", "unreachable"):
            self._unreached.add(hop.peer_id)
            if failure.kind == "unreachable" and not failure.is_excused:
                self._likely_down.add(hop.peer_id)
        else:
            if failure.kind != "left" and not failure.is_excused:
                self._directory.reputation.note_failure(hop.peer_id)
            self._directory.avoid(hop.peer_id)
            if failure.kind == "wrong":
                self._banned.add(hop.peer_id)
        return False

    async def find(self, before: Route, tokens: int, before_waiting: Callable[[], None]) -> Route:
        if not before:
            await self._directory.ensure_recent()
        before = tuple(hop for hop in before if hop.peer_id not in self._doubled)
        route = self._choose(before, tokens)
        while route is None:
            began, error = self._now(), self._explain(tokens) if self._searches else None
            endless = isinstance(error, BusyError) and self.is_running
            if error is not None:
                left_s = math.inf if endless else self._wish.wait_s - self._waited_s
                if left_s <= 0 or isinstance(error, ContextLengthError):
                    await self._directory.wait_for_dawdlers()
                    if route := self._choose(before, tokens):
                        break
                    for peer_id in sorted(self._likely_down):
                        self._directory.reputation.note_failure(peer_id)
                    raise error
                before_waiting()
                await asyncio.sleep(min(self._pause_s(), left_s))
            self._searches += 1
            route = await self._search(before, tokens, has_paused=error is not None)
            self._waited_s += 0 if endless else self._now() - began
        self._count_time(as_waiting=False)
        return route

    def _pause_s(self) -> float:
        """Two streams that try at the same moments can each take a node that the other needs, for ever."""
        if self._searches > _LOCKSTEP_SEARCHES:
            return LONGEST_PAUSE_S * self._directory.rng.uniform(0.5, 3)
        return min(FIRST_PAUSE_S * self._searches, LONGEST_PAUSE_S)

    async def _search(self, before: Route, tokens: int, *, has_paused: bool) -> Route | None:
        self._unreached.clear()
        if has_paused and self._searches % 2:  # full nodes and suspect ones get their next try in turn
            self._full.clear()
        # A far node answers during the pause, and a refresh would again take it for a dawdler.
        if has_paused and (route := self._choose_any(before, tokens)):
            return route
        await self._directory.refresh()
        if (route := self._choose_any(before, tokens)) is None and has_paused:
            self._full.clear()
            route = self._choose_any(before, tokens)
        return route

    def _choose_any(self, before: Route, tokens: int) -> Route | None:
        """Try again what failed longest ago, so that one broken route cannot hide another that has healed."""
        count = sum(len(each) for each in self._directory.avoided())
        steps = sorted({*range(min(count, 8)), count})
        return next(filter(None, (self._choose(before, tokens, forgiven=each) for each in steps)), None)

    def _allowed(self, tokens: int) -> list[Server]:
        lowest = rank(self._wish.min_precision or PRECISIONS[0])
        return [
            server
            for server in self._directory.servers()
            if server.peer_id not in self._banned
            and server.offer.context >= tokens
            and not missing_features(server.offer, self._wish.features)
            and rank(server.offer.precision) >= lowest
        ]

    def can_cover(self, tokens: int) -> bool:
        return not self._gaps(self._allowed(tokens))

    def find_without(self, route: Route, peer_id: str, tokens: int) -> Route | None:
        return self._choose(route, tokens, without=peer_id)

    def is_worth_leaving(self, route: Route, index: int, token_s: float, tokens: int) -> bool:
        """Say whether to leave a hop that takes `token_s`, although others would have to compute its cache anew."""
        hop, wish = route[index], self._wish
        if (other := self.find_without(route, hop.peer_id, tokens)) is None:
            return False
        if _numerics(other, wish.is_narrow) != _numerics(route, wish.is_narrow):
            return False  # speed alone is no reason to change the answer
        slowness = token_s / offered_compute_s((hop,))
        as_it_is = (
            *route[:index],
            replace(hop, server=replace(hop.server, streams=0, slowness=slowness)),
            *route[index + 1 :],
        )
        cost = partial(answer_s, tokens=wish.expected_tokens - tokens, warm=route, cached=tokens, ring=wish.ring)
        if is_worth := cost(other) < _CLEARLY * cost(as_it_is):
            self._directory.note_slowness(hop.peer_id, slowness)
        return is_worth

    def _usable(
        self, before: Route, tokens: int, *, forgiven: int, without: str
    ) -> tuple[list[Server], set[tuple[str, str]]]:
        """Return the nodes to choose among, and the pairs that may not follow each other."""
        warm, (peers, pairs) = self._wish.warm, self._directory.avoided(forgiven)
        left_out, rng = peers | self._full | self._unreached | {without}, self._directory.rng
        familiar = {hop.peer_id for hop in (*before, *(warm.route if warm else ()))}

        def drag(peer_id: str) -> float:
            return (
                _RELUCTANCE
                if peer_id in self._wish.second_choice
                else 1 + SPREAD * rng.random() * (peer_id not in familiar)
            )

        allowed = (server for server in self._allowed(tokens) if server.peer_id not in left_out)
        usable = [replace(server, slowness=server.slowness * drag(server.peer_id)) for server in allowed]
        return usable, pairs | self._disputes

    def _choose(self, before: Route, tokens: int, *, forgiven: int = 0, without: str = "") -> Route | None:
        wish, kept = self._wish, {hop.peer_id for hop in before}
        usable, pairs = self._usable(before, tokens, forgiven=forgiven, without=without)
        answer_tokens = max(1, min(wish.expected_tokens - tokens, TYPICAL_ANSWER_TOKENS))
        need = Need(tokens, answer_tokens, wish.row_bytes, wish.ring)
        roomy = [s for s in usable if s.offer.context >= wish.expected_tokens or s.peer_id in kept]

        def choose(earlier: Route) -> Route | None:
            among = partial(choose_route, layers=wish.layers, before=earlier, broken_pairs=pairs, need=need)
            return (among(with_twins(roomy)) if wish.wants_twins else None) or among(roomy) or among(usable)

        route = choose(before)
        if before or route is None or wish.warm is None:
            return route
        cost = partial(answer_s, warm=wish.warm.route, cached=wish.warm.tokens, tokens=answer_tokens, ring=wish.ring)
        return min(choose(wish.warm.route) or route, route, key=cost)

    def _gaps(self, servers: Iterable[Server]) -> list[Range]:
        return missing_ranges(((each.offer.start, each.offer.stop) for each in servers), self._wish.layers)

    def _explain(self, tokens: int) -> SwarmError:
        name, allowed = self._directory.name, self._allowed(tokens)
        missing = self._gaps(allowed)
        if missing and not self.is_running and not self._gaps(self._allowed(0)):
            contexts = {server.offer.context for server in self._allowed(0)}
            most = max(context for context in contexts if not self._gaps(self._allowed(context)))
            return ContextLengthError(f"The prompt has {tokens} tokens, but the swarm's nodes hold at most {most}.")
        full = sorted({self._troubles[each.peer_id][0].layers for each in allowed if each.peer_id in self._full})
        if full and not missing:
            return BusyError(f"The nodes with layers {format_ranges(*full)} of {name} are full. Try again soon.", full)
        missing = missing or sorted({hop.layers for hop, _ in self._troubles.values()})
        reasons = "".join(
            f" Node {short(peer)} {why}." for peer, why in list(self._reasons(missing, tokens).items())[:5]
        )
        start = f"layerswarm node {name} --layers {format_ranges(*missing[:1])} --join ADDRESS"
        start += " --precision float32" * (self._wish.min_precision == "float32")
        start += " --secret-file FILE" * self._directory.is_private
        if not reasons and not allowed:
            reasons = " `layerswarm status` shows what the swarm serves."
        advice = f"To add one: {start}" if self._directory.trust is None else "Only the trusted nodes count."
        return NoRouteError(
            f"No usable node serves layers {format_ranges(*missing)} of {name}.{reasons} {advice}", missing
        )

    def _reasons(self, missing: list[Range], tokens: int) -> dict[str, str]:
        """Say, for each node that holds missing layers, why it is of no use."""
        known = {peer: ((o.start, o.stop), why) for peer, (o, why) in self._directory.problems.items()}
        allowed = {server.peer_id for server in self._allowed(tokens)}
        for server in (each for each in self._directory.servers() if each.peer_id not in allowed):
            offer = server.offer
            why = f"holds only {offer.context} tokens" if offer.context < tokens else f"runs at {offer.precision}"
            if server.peer_id in self._wish.shunned:
                why = "failed an audit of this stream"
            lacking = missing_features(offer, self._wish.features)
            if lacking:
                why = f"runs an earlier release, which lacks an option of this request: {', '.join(lacking)}"
            known[server.peer_id] = (offer.start, offer.stop), why
        known |= {peer: (hop.layers, why) for peer, (hop, why) in self._troubles.items()}
        return {peer: why for peer, ((a, b), why) in known.items() if any(a < y and x < b for x, y in missing)}
