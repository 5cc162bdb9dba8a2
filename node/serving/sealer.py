"""Checks the seals that reach a hop, and adds the hop's own to what leaves it. It does no I/O."""

from collections.abc import Sequence

from layerswarm.common.errors import PeerError
from layerswarm.node.serving.hop import Hop
from layerswarm.protocol.identity.keys import Identity
from layerswarm.protocol.messages import Dtype, Holding, Step
from layerswarm.protocol.seals import (
    SEAL_BYTES,
    Terms,
    add_seal,
    ends_in_seal_of,
    hash_ids,
    output_digest,
    running_hashes,
)
from layerswarm.protocol.tensors import as_received, tokens_per_step


class Sealer:
    """Only positions for which results are due carry seals. Their running hashes cover all earlier ones."""

    def __init__(self, identity: Identity, dtype: Dtype) -> None:
        self._identity, self._dtype = identity, dtype

    def check(self, hop: Hop, step: Step, taken: range) -> None:
        """Keep the chains of the positions that a hop has just taken from a step, or raise `PeerError`."""
        plan = hop.plan
        if not plan.numerics or not plan.place:
            return
        first = step.position + len(step.ids) - len(step.seals)
        for position in range(max(taken.start, plan.delivered), taken.stop):
            chain = step.seals[position - first] if position >= first else b""
            if (
                len(chain) != plan.place * SEAL_BYTES
                or output_digest(chain, plan.place - 1) != hop.digests[position]
                or not ends_in_seal_of(chain, plan.predecessor_key, plan.predecessor_terms, _ids_digest(hop, position))
            ):
                raise PeerError("sent a seal that does not fit its activations")
            hop.chains[position] = chain

    def seal(self, hop: Hop, position: int, count: int) -> tuple[bytes, ...]:
        """Return the chains that go with so many computed positions: one for each of the final ones."""
        plan = hop.plan
        if not plan.numerics:
            return ()
        terms = Terms.of(plan).digest()
        self._hash_outputs(hop, position + count)
        return tuple(
            add_seal(hop.chains.pop(at, b""), self._identity, terms, _ids_digest(hop, at), hop.output_digests[at])
            for at in range(max(position, plan.delivered), position + count)
        )

    def resume_from(self, hop: Hop, holding: Holding) -> int | None:
        """Say from where the successor needs outputs, or None until this hop has computed enough to tell.

        What it holds may come from a node that is gone, and this hop can seal only what it would have sent itself.
        """
        if not hop.plan.numerics or not holding.count:
            return holding.count
        if hop.computed < holding.count:
            return None
        self._hash_outputs(hop, holding.count)
        return holding.count if hop.output_digests[holding.count - 1] == holding.digest else 0

    def _hash_outputs(self, hop: Hop, length: int) -> None:
        while (first := len(hop.output_digests)) < length:
            end = min(length, first + tokens_per_step(len(hop.outputs[first])))
            rows: Sequence[bytes] = hop.outputs[first:end]
            if hop.plan.wire == "int8" and hop.plan.successor is not None:
                rows = as_received(rows, self._dtype)
            hop.output_digests += running_hashes(hop.output_digests, hop.ids[first:end], rows)


def _ids_digest(hop: Hop, position: int) -> bytes:
    hop.id_digests += hash_ids(hop.id_digests, hop.ids[len(hop.id_digests) : position + 1])
    return hop.id_digests[position]
