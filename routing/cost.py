"""One stream's time per token: its hops' compute, plus the one-way delays between them."""

from dataclasses import dataclass

from layerswarm.protocol.messages import Contact, Offer

HOP_OVERHEAD_S = 0.001  # encoding, encrypting and waking up; it also makes fewer hops win a near tie
PROMPT_SPEEDUP = 4  # a CPU reads a prompt about this many times as fast as it decodes
TYPICAL_ANSWER_TOKENS = 200


@dataclass(frozen=True)
class Server:
    """A node as one client sees it."""

    peer_id: str
    offer: Offer
    round_trip_s: float  # from the client

    @property
    def contact(self) -> Contact:
        return Contact(self.peer_id, self.offer.addresses)


def delay_s(sender: Server | None, receiver: Server | None) -> float:
    """Estimate the one-way delay between two nodes; None stands for the client."""
    if sender is None or receiver is None:
        return sum(end.round_trip_s for end in (sender, receiver) if end is not None) / 2
    if sender.peer_id == receiver.peer_id:
        return 0.0
    measured = [a.offer.round_trips_s.get(b.peer_id) for a, b in ((sender, receiver), (receiver, sender))]
    # Unmeasured, two nodes are taken to be as far apart as the client is from the farther one.
    guess_s = max(sender.round_trip_s, receiver.round_trip_s)
    if all(to_relays := [each.offer.relay_round_trip_s for each in (sender, receiver)]):  # neither can dial the other
        guess_s = max(guess_s, sum(to_relays))
    return max((each for each in measured if each is not None), default=guess_s) / 2


def compute_s(server: Server, layer_count: int) -> float:
    return HOP_OVERHEAD_S + layer_count * server.offer.layer_s
