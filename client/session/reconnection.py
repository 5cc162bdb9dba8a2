"""A stream's way back to its route, after the client's link to one of its nodes has closed or fallen silent."""

from contextlib import ExitStack
from dataclasses import replace

from layerswarm.client.discovery.diagnosis import Diagnosis
from layerswarm.client.discovery.directory import Directory
from layerswarm.client.session.epoch import Epoch
from layerswarm.client.session.failure_detector import Failure
from layerswarm.client.session.router import Router
from layerswarm.common.stopwatch import Stopwatch
from layerswarm.common.tasks import gather_or_cancel
from layerswarm.common.waiting import wait_for_event
from layerswarm.protocol.transport.peers import Peers

_POLL_S = 0.25
_REFRESH_S = 1.0  # a peer that is new to us may be the only one that can answer
_LEAST_DIALS = 2  # a diagnosis gets the time of so many, even when `wait` is spent
_OWN_LINK = "and no other peer as far away answered, so this machine's own link may be down"


class Reconnection:
    """Belongs to one epoch. It looks into a silence while that lasts, so that the verdict adds no delay."""

    def __init__(self, peers: Peers, directory: Directory, router: Router, epoch: Epoch) -> None:
        self._peers = peers
        self._directory = directory
        self._router = router
        self._epoch = epoch
        self._instances = [directory.instance_of(hop.peer_id) for hop in epoch.route]
        self._early: dict[int, Diagnosis] = {}  # by hop
        self._inquiries = ExitStack()

    def close(self) -> None:
        self._early.clear()
        self._inquiries.close()

    def note_heartbeat(self) -> None:
        quiet = self._epoch.quiet_hops
        if not set(self._early) <= set(quiet):
            self.close()
        for index in quiet:
            if index not in self._early:
                self._early[index] = self._inquire(index)

    def _inquire(self, index: int) -> Diagnosis:
        links = self._epoch.links
        broken = links[index] if index < len(links) else None
        return self._inquiries.enter_context(self._directory.diagnoses.of(self._epoch.route[index].server, broken))

    async def explain(self, failure: Failure, tokens: int) -> Failure:
        """Return what the loss of a link turns out to be. If the node is up, the route's other links are mended too."""
        route = self._epoch.route
        with self._router.waiting_for(route[failure.hop].peer_id):
            found = await self._diagnose(failure, tokens)
            if not found.is_node_up:
                return found
            others = [
                Failure("lost", index, "closed the connection", symptom="closed")
                for index, hop in enumerate(route)
                if self._peers.open_link(hop.peer_id) is None
            ]
            findings = await gather_or_cancel(self._diagnose(each, tokens) for each in others)
        return next((each for each in findings if not each.is_node_up), found)

    async def _diagnose(self, failure: Failure, tokens: int) -> Failure:
        index = failure.hop
        has_begun = failure.symptom == "silent" and index in self._early
        diagnosis = self._early[index] if has_begun else self._inquire(index)
        await self._wait_for(diagnosis, self._epoch.route[index].peer_id, tokens)
        other_links_held = diagnosis.other_links_held
        self._drop_dead_links(diagnosis)
        if not diagnosis.is_decided.is_set():
            if diagnosis.points_at_node:
                return replace(failure, kind="unreachable")
            return replace(failure, kind="unreachable", reason=f"{failure.reason}, {_OWN_LINK}", is_excused=True)
        if diagnosis.answer is None or diagnosis.answer.description.instance != self._instances[index]:
            if not other_links_held:  # so the directory has lost the nodes that are well, too
                await self._directory.refresh()
            return failure
        if index < len(self._epoch.links):
            self._epoch.links[index].close("stopped answering")
        self._directory.note_answer(self._epoch.route[index].peer_id, diagnosis.answer)
        if other_links_held:
            return replace(failure, kind="reset")
        self._directory.refresh_if_older(0)
        return replace(failure, kind="outage")

    async def _wait_for(self, diagnosis: Diagnosis, peer_id: str, tokens: int) -> None:
        with Stopwatch() as stopwatch:
            while not diagnosis.is_decided.is_set():
                least_s = _LEAST_DIALS * diagnosis.dial_timeout_s - stopwatch.elapsed_s()
                left_s = max(self._router.budget.left_s, least_s)
                if left_s < 1e-3:
                    return
                if diagnosis.reaches_nearer_peers:
                    self._drop_dead_links(diagnosis)
                    if self._router.selector.can_replace(self._epoch.route, peer_id, tokens):
                        return
                await wait_for_event(diagnosis.is_decided, min(_POLL_S, left_s))
                if not diagnosis.is_decided.is_set():
                    self._directory.refresh_if_older(_REFRESH_S)

    def _drop_dead_links(self, diagnosis: Diagnosis) -> None:
        for link in diagnosis.dead_links():
            link.close("stopped answering")
            self._directory.note_closed(link)
