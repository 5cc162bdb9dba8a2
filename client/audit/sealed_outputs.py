"""The outputs that a hop has sealed: asking it for them, and holding them to its seals."""

import asyncio
from collections.abc import Sequence

from layerswarm.client.session.request import Claim
from layerswarm.common.errors import PeerError
from layerswarm.common.tasks import gather_or_cancel
from layerswarm.model.formats import dtype_for
from layerswarm.protocol.messages import HopKey, Outputs, ReadOutputs
from layerswarm.protocol.seals import output_digest, running_hashes
from layerswarm.protocol.tensors import (
    VALUE_BYTES,
    Floats,
    as_received,
    is_finite,
    join_rows,
    split_rows,
    tokens_per_step,
    unpack,
)
from layerswarm.protocol.transport.peers import Peers
from layerswarm.routing.route import Route

REPLY_TIMEOUT_S = 8.0
_ROUND_S = 1.0  # more pages are asked for at once while they all come within this time
_MAX_PAGES = 8


class SealedOutputs:
    """The outputs of one hop of a route from position 0 on, as its successor read them."""

    def __init__(self, route: Route, index: int, width: int, is_narrow: bool) -> None:
        self.hop = route[index]
        self.dtype = dtype_for(self.hop.precision)
        self.digests: list[bytes] = []
        self._index = index
        self._width = width
        self._is_passed_on = index < len(route) - 1
        self._is_narrow = is_narrow and self._is_passed_on
        self._rows: list[bytes] = []  # as the hop gave them, mostly in bfloat16

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, positions: slice) -> Floats:
        return unpack(join_rows(self._as_read(self._rows[positions]), "float32" if self._is_narrow else self.dtype))

    def _as_read(self, rows: Sequence[bytes]) -> Sequence[bytes]:
        return as_received(rows, self.dtype) if self._is_narrow else rows

    def hash_next(self, ids: Sequence[int], rows: Sequence[bytes]) -> list[bytes]:
        """Return the running hashes that these rows would add. `ids` begin at position 0."""
        return running_hashes(self.digests, ids[len(self) : len(self) + len(rows)], self._as_read(rows))

    def sealed_in(self, claim: Claim) -> bytes:
        return output_digest(claim.seals, self._index)

    def extend(self, rows: Sequence[bytes], digests: Sequence[bytes]) -> None:
        if self._is_passed_on:
            self._rows += rows
        self.digests += digests

    async def fetch_next(self, peers: Peers, session_id: bytes, claim: Claim) -> list[bytes]:
        """Ask the hop for its further rows up to a claim's. They are sound, but not yet held to the seal."""
        now = asyncio.get_running_loop().time
        key = HopKey(peers.peer_id, session_id, *self.hop.layers)
        page_rows = tokens_per_step(self._width * VALUE_BYTES[self.dtype])
        end = claim.position + 1
        rows: list[bytes] = []
        pages = 1
        while len(self) + len(rows) < end:
            starts = range(len(self) + len(rows), end, page_rows)[:pages]
            digest = self.sealed_in(claim)
            requests = [ReadOutputs(key, claim.position, digest, at, min(page_rows, end - at)) for at in starts]
            began = now()
            for page in await gather_or_cancel(self._fetch_page(peers, request) for request in requests):
                rows += page
            pages = min(2 * pages, _MAX_PAGES) if now() - began < _ROUND_S else max(1, pages // 2)
        return rows

    async def _fetch_page(self, peers: Peers, request: ReadOutputs) -> list[bytes]:
        link = await peers.connect(self.hop.server.contact)
        try:
            reply = await link.request(request, Outputs, REPLY_TIMEOUT_S)
        except PeerError as error:
            if str(error) != link.failure:
                raise
            link = await peers.connect(self.hop.server.contact)  # a hop keeps its outputs when its link breaks
            reply = await link.request(request, Outputs, REPLY_TIMEOUT_S)
        tensor = reply.activations
        if (tensor.dtype, tensor.shape) != (self.dtype, (request.count, self._width)) or not is_finite(tensor):
            raise PeerError("sent outputs that no layer gives")
        return split_rows(tensor)
