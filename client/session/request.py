"""What a session asks of its route, and what a route says in return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from layerswarm.client.attachments.context import NO_CONTEXT, Context
from layerswarm.client.decoding.masks import MaskTree
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol import messages as m
from layerswarm.protocol.tensors import Floats
from layerswarm.routing.route import Route


class Rows(Protocol):
    """A row of activations for each position: an array, or something that makes the ones that are asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, positions: slice, /) -> Floats: ...


@dataclass(frozen=True, slots=True)
class Request:
    """The part of a session that never changes. Its ids and results are in its `Transcript`."""

    goal: m.Goal
    spec: ModelSpec
    sampling: m.Sampling = m.Sampling()
    wire: m.Wire = "bf16"
    inputs: Rows | None = None  # for `forward` from a later layer than the first
    longest: int = m.MAX_CONTEXT  # more ids than this never need computing
    mask: Callable[[], bytes] | None = None  # gives a bit for each token that may come next; empty until known
    is_forced: bool = False  # whoever asks supplies the ids, whatever the route samples
    context: Context = NO_CONTEXT  # its adapter and embeddings
    masks: MaskTree | None = None  # behind `mask`, if the masks of later positions can be had too

    @property
    def can_use_ring(self) -> bool:
        """Whether the last hop's token can go straight to the first, with no word from the client."""
        return self.goal == "generate" and not self.is_forced and (self.mask is None or self.masks is not None)


class Claim(NamedTuple):
    """What a route says follows `position`."""

    position: int
    token: int
    logprob: float
    top: m.Top
    seals: bytes
    route: Route
    mask: bytes = b""
