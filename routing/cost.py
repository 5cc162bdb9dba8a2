"""One stream's time per token: its hops' compute, plus the one-way delays between them."""

from dataclasses import dataclass

from layerswarm.common.units import Range
from layerswarm.protocol.messages import Contact, Offer

HOP_OVERHEAD_S = 0.001  # encoding, encrypting and waking up; it also makes fewer hops win a near tie
PROMPT_SPEEDUP = 4  # a CPU prefills about this many times as fast as it decodes
TYPICAL_ANSWER_TOKENS = 200
CONTEXT_DOUBLES_TIME = 4096  # tokens; an offer's speed is that at the start of a stream
LOAD_SHARE = 0.25  # what each other stream adds to a batch's time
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
    measured = [sender.offer.round_trips_s.get(receiver.peer_id), receiver.offer.round_trips_s.get(sender.peer_id)]
    # Unmeasured, two nodes are taken to be as far apart as the client is from the farther one.
    assumed_s = max(sender.round_trip_s, receiver.round_trip_s)
    to_relays = [each.offer.relay_round_trip_s for each in (sender, receiver)]
    if all(to_relays):  # neither can dial the other
        assumed_s = max(assumed_s, sum(to_relays))
    return max((each for each in measured if each is not None), default=assumed_s) / 2


def compute_s(server: Server, layer_count: int) -> float:
    return HOP_OVERHEAD_S + layer_count * server.offer.layer_s * _slowdown(server)


def _slowdown(server: Server) -> float:
    return server.slowness * (1 + LOAD_SHARE * server.streams)


def hop_s(server: Server, layers: Range) -> float:
    """Estimate one token's time at a hop, with the head if the hop has it."""
    has_head = layers[1] == server.offer.layer_count
    head_s = server.offer.head_s if has_head else 0.0
    return compute_s(server, layers[1] - layers[0]) + head_s * _slowdown(server)


def work_s(server: Server, layers: Range, need: Need) -> float:
    """Estimate a hop's time for each token of an answer, with its share of prefill and of sending the prompt's rows."""
    prompt_share = need.prompt_tokens / need.answer_tokens
    prefill_s = prompt_share * (layers[1] - layers[0]) * server.offer.layer_s * _slowdown(server) / PROMPT_SPEEDUP
    sends_rows = layers[1] < server.offer.layer_count
    sent_bytes = (1 + prompt_share) * need.row_bytes if sends_rows else 0.0
    sending_s = sent_bytes / (server.offer.uplink_bytes_per_s or USUAL_UPLINK_BYTES_PER_S)
    return hop_s(server, layers) + prefill_s + sending_s
