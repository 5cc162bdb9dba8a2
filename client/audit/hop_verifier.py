"""Other nodes that run one hop's layers on that hop's own inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layerswarm.client.audit.hop_verdict import Strains, Word, compare, dither
from layerswarm.client.audit.verifier import AuditedStream, as_forced
from layerswarm.client.audit.verifier_selection import VerifierCandidates, VerifierSelector
from layerswarm.client.discovery.prefix_affinity import CachedPrefix
from layerswarm.client.errors import NoRouteError
from layerswarm.client.session.request import Claim, Rows
from layerswarm.client.session.router import Router
from layerswarm.client.session.session import Session
from layerswarm.client.session.transcript import Transcript
from layerswarm.common.units import Range, format_ranges
from layerswarm.protocol.messages import Sampling
from layerswarm.protocol.tensors import Floats
from layerswarm.routing.route import Route

_ATTEMPTS = 4


class Assignment(NamedTuple):
    """What a hop was given, from position 0 on, and which of its outputs are in question."""

    ids: Sequence[int]
    inputs: Rows | None  # None for the first hop, which embeds the ids
    first: int  # the rows from this position on
    claims: Sequence[Claim] = ()  # and for the last hop these tokens, which are consecutive up to the end


class _MovedError(Exception):
    """Other nodes took over, so nobody could be held to the whole result."""


class HopVerifier:
    """Stands in for the one hop of its `candidates`. Each assignment must extend the inputs of the one before.

    Its sessions all have one name, so its nodes go on from their prefix caches, and are sent only the new inputs.
    """

    def __init__(self, stream: AuditedStream, candidates: VerifierCandidates) -> None:
        self.route: Route = ()  # the nodes whose word it last gave
        self.floor = Strains()  # the most that `measure_floor` has found
        self._stream = stream
        self._candidates = candidates
        (self._hop,) = candidates.route
        self._session: Session | None = None
        self._claims: dict[int, Claim] = {}  # of its present nodes, by position

    async def recompute(self, assignment: Assignment) -> Word:
        for _ in range(_ATTEMPTS):
            try:
                rows = await self._forward(assignment)
                return Word(assignment.first, rows, await self._predict(assignment))
            except _MovedError:
                self._session = None
                self._claims.clear()
        layers = self._hop.layers
        raise NoRouteError(f"No further node has lasted through a check of layers {format_ranges(layers)}.", [layers])

    async def measure_floor(self, assignment: Assignment, word: Word, tolerance: float) -> None:
        """Find how far its own word moves when the inputs are rounded differently."""
        start, stop = self._hop.layers
        inputs = assignment.inputs
        if inputs is None:  # ids cannot be rounded, so the first layer's outputs are
            _, start = self._stream.request.spec.widened((0, 1))
            if start >= stop:
                return
            inputs = (await self._on_same_nodes((0, start)).recompute(Assignment(assignment.ids, None, 0))).rows
        dithered = dither(inputs[:], self._stream.dispatcher.connection.rng.getrandbits(64))
        moved = await self._on_same_nodes((start, stop)).recompute(assignment._replace(inputs=dithered))
        self.floor = Strains(*map(max, self.floor, compare(moved, word, tolerance)))

    def _on_same_nodes(self, layers: Range) -> "HopVerifier":
        own = {hop.peer_id for hop in self.route}
        hop = replace(self._hop, layers=layers)
        return HopVerifier(self._stream, VerifierCandidates((hop,), [()], accepts=lambda each: each.peer_id in own))

    async def _forward(self, assignment: Assignment) -> Floats:
        request = replace(
            self._stream.request,
            goal="forward",
            sampling=Sampling(),
            wire="bf16",
            inputs=assignment.inputs,
            mask=None,
            masks=None,
        )
        transcript = Transcript(request, assignment.ids, delivered=assignment.first)
        await self._run(transcript)
        return np.concatenate(transcript.outputs)

    async def _predict(self, assignment: Assignment) -> list[Claim]:
        masks = {claim.position: claim.mask for claim in assignment.claims}
        self._claims = {position: claim for position, claim in self._claims.items() if position in masks}
        missing = masks.keys() - self._claims.keys()
        if not missing:
            return [self._claims[position] for position in masks]

        def take(claim: Claim) -> None:
            self._claims[claim.position] = claim
            if claim.position == len(assignment.ids) - 1:
                transcript.finish()

        forced = as_forced(self._stream.request, lambda: masks[transcript.delivered])
        request = replace(forced, wire="bf16", inputs=assignment.inputs)
        transcript = Transcript(request, assignment.ids, delivered=min(missing))
        transcript.add_listener(take)
        await self._run(transcript)
        return [self._claims[position] for position in masks]

    async def _run(self, transcript: Transcript) -> None:
        stream = self._stream
        requirements = replace(
            stream.requirements,
            layers=self._hop.layers,
            cached_prefix=CachedPrefix(self.route, len(transcript.ids)) if self.route else None,
            ring=False,
            is_narrow=False,
        )
        selector = VerifierSelector(stream.dispatcher.directory, requirements, self._candidates)
        router = Router(selector, is_running=stream.began_at is not None)
        earlier = self._session
        session = Session(stream.dispatcher, transcript, router, began_at=stream.began_at, after=earlier)
        self._session = session
        await session.run()
        self.route = session.route
        if session.failovers or (earlier is not None and earlier.route != session.route):
            raise _MovedError
