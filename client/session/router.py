"""Gets one session a route: at the start, and again after each failure."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from layerswarm.client.discovery.selection import RouteSelector
from layerswarm.client.errors import BusyError, ContextLengthError
from layerswarm.client.session.failure_detector import Failure
from layerswarm.client.session.retry import Place, RetryPolicy, WaitBudget
from layerswarm.common.errors import SwarmError
from layerswarm.routing.route import Route

FIRST_PAUSE_S = 0.1
LONGEST_PAUSE_S = 1.0
_LOCKSTEP_SEARCHES = 40  # after so many without a token, the pauses are random


def _place_of(failure: Failure, route: Route) -> Place:
    is_between_hops = failure.kind in ("link", "disputed")
    successor = route[failure.hop + 1].peer_id if is_between_hops else ""
    return route[failure.hop].peer_id, successor


class Router:
    """Rules out the nodes that fail, and searches until its `selector` finds a route or the wait is over."""

    def __init__(self, selector: RouteSelector, *, is_running: bool = False) -> None:
        self.selector = selector
        self.budget = WaitBudget(selector.requirements.wait_s)
        self.is_running = is_running  # the stream was admitted, so a want of room may delay it but never end it
        self._candidates = selector.candidates
        self._directory = selector.candidates.directory
        self._retries = RetryPolicy(self.budget)
        self._searches = 0  # since the last progress
        self._likely_down: set[str] = set()  # with no control to prove it; they are blamed if the stream fails

    def note_admitted(self) -> None:
        self.is_running = True

    def note_progress(self) -> None:
        self.is_running = True
        self._searches = 0
        self._likely_down.clear()
        self.budget.reset()
        self._retries.reset()
        self._candidates.readmit_full()
        self._candidates.readmit_unreached()

    def _is_repeat(self, place: Place) -> bool:
        """The time that an attempt took to fail counts as waiting only if it has failed there before."""
        if self._retries.has_broken(place):
            return True
        return self._searches > 0 and place[0] in self._candidates.troubles

    @contextmanager
    def waiting_for(self, peer_id: str) -> Iterator[None]:
        self.budget.count_time(as_waiting=self._is_repeat((peer_id, "")))
        with self.budget.waiting():
            yield

    def note_failure(self, route: Route, failure: Failure) -> bool:
        """Return whether to try the same route once more."""
        place = _place_of(failure, route)
        is_preempted = self.is_running and failure.kind == "full"
        self.budget.count_time(as_waiting=self._is_repeat(place) and not is_preempted)
        if self._retries.note_failure(place, failure):
            return True
        self._candidates.note_trouble(route[failure.hop], failure.reason)
        self._rule_out(place, failure)
        return False

    def _rule_out(self, place: Place, failure: Failure) -> None:
        peer_id, successor = place
        match failure.kind:
            case "link":
                self._directory.avoid_pair(peer_id, successor)
            case "disputed":
                self._candidates.note_dispute(peer_id, successor)
            case "doubled":
                self._candidates.note_doubled(peer_id)
            case "full":
                self._candidates.note_full(peer_id)
            case "outage" | "unreachable":
                self._candidates.note_unreached(peer_id)
                if failure.kind == "unreachable" and not failure.is_excused:
                    self._likely_down.add(peer_id)
            case _:
                if failure.kind != "left" and not failure.is_excused:
                    self._directory.reputation.note_failure(peer_id)
                self._directory.avoid(peer_id)
                if failure.kind == "wrong":
                    self._candidates.ban(peer_id)

    async def pause_before_retry(self) -> None:
        repeats = self._retries.most_breaks - 1
        if repeats > 0:
            await asyncio.sleep(min(FIRST_PAUSE_S * repeats, LONGEST_PAUSE_S / 2))

    async def find(self, before: Route, tokens: int, before_waiting: Callable[[], None]) -> Route:
        """Return a route for so many tokens that keeps what it can of the one `before`, or raise why there is none."""
        if not before:
            await self._directory.ensure_recent()
        before = self._candidates.worth_keeping(before)
        route = self.selector.choose(before, tokens)
        while route is None:
            route = await self._wait_and_search(before, tokens, before_waiting)
        self.budget.count_time(as_waiting=False)
        return route

    async def _wait_and_search(self, before: Route, tokens: int, before_waiting: Callable[[], None]) -> Route | None:
        """The first search since the last progress starts at once."""
        began = self.budget.now()
        error = self.selector.explain(tokens, is_running=self.is_running) if self._searches else None
        is_endless = isinstance(error, BusyError) and self.is_running
        if error is not None:
            left_s = math.inf if is_endless else self.budget.left_s
            if left_s <= 0 or isinstance(error, ContextLengthError):
                return await self._choose_or_give_up(before, tokens, error)
            before_waiting()
            await asyncio.sleep(min(self._pause_s(), left_s))
        self._searches += 1
        route = await self._search(before, tokens, has_paused=error is not None)
        if not is_endless:
            self.budget.spend(self.budget.now() - began)
        return route

    async def _choose_or_give_up(self, before: Route, tokens: int, error: SwarmError) -> Route:
        await self._directory.wait_for_stragglers()
        route = self.selector.choose(before, tokens)
        if route:
            return route
        for peer_id in sorted(self._likely_down):
            self._directory.reputation.note_failure(peer_id)
        raise error

    def _pause_s(self) -> float:
        """Two streams that try at the same moments can each take a node that the other needs, for ever."""
        if self._searches > _LOCKSTEP_SEARCHES:
            return LONGEST_PAUSE_S * self._directory.rng.uniform(0.5, 3)
        return min(FIRST_PAUSE_S * self._searches, LONGEST_PAUSE_S)

    async def _search(self, before: Route, tokens: int, *, has_paused: bool) -> Route | None:
        self._candidates.readmit_unreached()
        if has_paused:
            if self._searches % 2:  # full nodes and suspect ones get their next try in turn
                self._candidates.readmit_full()
            # A far node answers during the pause, and a refresh would again take it for a straggler.
            route = self.selector.choose_forgiving(before, tokens)
            if route:
                return route
        await self._directory.refresh()
        route = self.selector.choose_forgiving(before, tokens)
        if route is None and has_paused:
            self._candidates.readmit_full()
            route = self.selector.choose_forgiving(before, tokens)
        return route
