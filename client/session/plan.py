"""What is fixed for one epoch, and the `open` messages that tell its hops. It is pure."""

from layerswarm.client.session.request import Request
from layerswarm.client.session.transcript import Transcript
from layerswarm.drafting.odds import priced_compute_s
from layerswarm.protocol import messages as m
from layerswarm.protocol.features import Feature, for_earlier_hops, supports
from layerswarm.protocol.seals import numerics_of
from layerswarm.routing.route import Route, offered_compute_s, token_delay_s
from layerswarm.routing.verifiability import is_sealed, signers_of

_LONGEST_S = 3600.0  # that a message can name


class EpochPlan:
    """A route, and what follows from it for one request. Nothing in it changes."""

    def __init__(
        self, request: Request, route: Route, client_id: str, session_id: bytes, number: int, *, allows_ring: bool
    ) -> None:
        self.route = route
        self.number = number
        self.keys = [m.HopKey(client_id, session_id, *hop.layers) for hop in route]
        ends_have_ring = all(supports(hop.server.offer, Feature.RING) for hop in (route[0], route[-1]))
        last = route[-1].server
        masks_can_follow = request.mask is None or supports(last.offer, Feature.RING_MASKS)
        self.has_ring = allows_ring and request.can_use_ring and ends_have_ring and masks_can_follow
        self.masks = request.masks if self.has_ring else None  # otherwise they go one by one, as `Mask`
        self.last_hop_can_draft = self.has_ring and supports(last.offer, Feature.DRAFTS)
        self.context = min(hop.server.offer.context for hop in route)
        self.compute_s = offered_compute_s(route)  # of one token
        self.delay_s = token_delay_s(route, ring=self.has_ring)  # that it spends between hops
        # A right draft token saves that time, and the wait for a mask too.
        self.saved_s = self.delay_s if self.masks is None else max(self.delay_s, last.round_trip_s)
        row_bytes = request.spec.residual_size * (1 if request.wire == "int8" else 2)
        uplinks = [hop.server.offer.uplink_bytes_per_s for hop in route[:-1]]
        self.priced_s = priced_compute_s(self.compute_s, row_bytes, uplinks)  # what draft tokens are priced by
        self._request = request
        self._client_id = client_id
        wants_seals = request.goal == "generate" and is_sealed(route)
        self._signers = signers_of(route, request.wire, request.context.keys_for) if wants_seals else []

    @property
    def shortest_hop(self) -> int:
        """The index of the first hop that holds only `context` tokens."""
        return [hop.server.offer.context for hop in self.route].index(self.context)

    def draft_terms(self, streams: int) -> m.DraftTerms:
        """A runner-up needs a fork of each hop's cache, which with recurrent layers costs more than it gains."""
        can_fork = not self._request.spec.has_recurrent_layers
        all_run_them = all(supports(hop.server.offer, Feature.RUNNER_UPS) for hop in self.route)
        runner_ups = can_fork and all_run_them and self._request.wire != "int8"
        return m.DraftTerms(min(self.saved_s, _LONGEST_S), min(self.priced_s, _LONGEST_S), streams, runner_ups)

    def open_message(
        self,
        index: int,
        transcript: Transcript,
        *,
        age_s: float,
        redial: bool,
        budget: int,
        drafts: m.DraftTerms | None = None,
    ) -> m.Open:
        request = self._request
        route = self.route
        is_first = index == 0
        is_last = index == len(route) - 1
        following = route[0] if is_last else route[index + 1]
        onward = m.Successor(following.server.contact, following.layers[1])
        key, terms = self._signers[index - 1] if self._signers and not is_first else (b"", b"")
        return m.Open(
            key=self.keys[index],
            epoch=self.number,
            fingerprint=route[0].server.offer.fingerprint,
            goal=request.goal,
            ids=tuple(transcript.ids),
            predecessor=self._client_id if is_first else route[index - 1].peer_id,
            successor=None if is_last else onward,
            delivered=transcript.delivered,
            hop_count=len(route),
            sampling=request.sampling if is_last else for_earlier_hops(request.sampling),
            age_s=age_s,
            redial=redial,
            ring=onward if is_last and self.has_ring else None,
            ring_from=route[-1].peer_id if is_first and self.has_ring else None,
            budget=budget,
            wire=request.wire,
            is_masked=request.mask is not None,
            numerics=numerics_of(route[index].server.offer) if self._signers else "",
            place=index,
            predecessor_key=key,
            predecessor_terms=terms,
            is_forced=request.is_forced,
            attachments=request.context.keys_for(route[index]),
            drafts=drafts if is_last else None,
            keeps_outputs=bool(self._signers) and not request.is_forced,
        )
