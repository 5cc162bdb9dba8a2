"""One stream's time per token: its hops' compute, plus the one-way delays between them."""

from dataclasses import dataclass

from layerswarm.common.units import Range
from layerswarm.protocol.messages import Contact, Offer

HOP_OVERHEAD_S = 0.001  # encoding, encrypting and waking up; it also makes fewer hops win a near tie
PROMPT_SPEEDUP = 4  # a CPU reads a prompt about this many times as fast as it decodes
TYPICAL_ANSWER_TOKENS = 200
CONTEXT_DOUBLES_TIME = 4096  # tokens; an offer's speed is that at the start of a stream
LOAD_SHARE = 0.25  # what each other stream adds to a pass
USUAL_UPLINK_BYTES_PER_S = 12.5e6  # for a node that does not know its own


@dataclass(frozen=True)
class Server:
    """A node as one client sees it."""

    peer_id: str
    offer: Offer
    round_trip_s: float  # from the client
    streams: int = 0  # that it serves already
    slowness: float = 1.0  # how many times as long as it offered its work is taken to need

    @property
    def contact(self) -> Contact:
        return Contact(self.peer_id, self.offer.addresses)


@dataclass(frozen=True)
class Need:
    """What a route is for. The default is decoding without the ring, and without a prompt."""

    prompt_tokens: int = 0
    answer_tokens: int = 1
    row_bytes: int = 0  # one token's activations on the wire
    ring: bool = False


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
    return HOP_OVERHEAD_S + layer_count * server.offer.layer_s * _drag(server)


def _drag(server: Server) -> float:
    return server.slowness * (1 + LOAD_SHARE * server.streams)


def hop_s(server: Server, layers: Range) -> float:
    """Estimate one token's time at a hop, with the head if the hop has it."""
    head_s = server.offer.head_s * (layers[1] == server.offer.layer_count)
    return compute_s(server, layers[1] - layers[0]) + head_s * _drag(server)


def work_s(server: Server, layers: Range, need: Need) -> float:
    """Estimate a hop's time for each token of an answer, with that token's share of reading and sending the prompt."""
    prompt_share = need.prompt_tokens / need.answer_tokens
    reading_s = prompt_share * (layers[1] - layers[0]) * server.offer.layer_s * _drag(server) / PROMPT_SPEEDUP
    sent_bytes = (1 + prompt_share) * need.row_bytes * (layers[1] < server.offer.layer_count)
    return (
        hop_s(server, layers) + reading_s + sent_bytes / (server.offer.uplink_bytes_per_s or USUAL_UPLINK_BYTES_PER_S)
    )
