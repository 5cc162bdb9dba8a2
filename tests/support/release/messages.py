"""Each of the release's messages twice: with only what it requires, and with no field at its default."""

from msgspec.structs import replace

from layerswarm.protocol import messages as m
from layerswarm.protocol.codec import Frame

CLIENT = "c1" * 32
NODE = "d2" * 32
OTHER_NODE = "e3" * 32
ADDRESSES = ("192.0.2.1:7447", f"relay:{OTHER_NODE}@wss://relay.example/node")
SEALS = (b"\x51" * 96,)

CONTACT = m.Contact(peer_id=NODE, addresses=ADDRESSES)
RECORD = m.Record(public_key=b"\x11" * 32, payload=b"payload", signature=b"\x22" * 64)
FINGERPRINT = m.Fingerprint(config="a4" * 32, weights="b5" * 32)
KEY = m.HopKey(client=CLIENT, session=bytes(range(16)), start=2, stop=5)
HOP = {"key": KEY, "epoch": 3}

LEAST_OFFER = m.Offer(
    name="friends/tiny ☃",
    fingerprint=FINGERPRINT,
    layer_count=30,
    start=2,
    stop=5,
    precision="bf16",
    backend="cpu-kernels/1",
    state="serving",
    addresses=ADDRESSES[:1],
    context=32_768,
)
FOOTPRINT = m.Footprint(base_bytes=1 << 33, layer_bytes=70_000, first_bytes=300, last_bytes=200, shared_bytes=100)
SHARE = m.Share(start=4, stop=9, precision="int4")
PLACING = m.Placing(memory_bytes=8 << 30, precisions=("int4", "int8", "bf16", "float32"), target=SHARE)
OFFER = replace(
    LEAST_OFFER,
    state="draining",
    addresses=ADDRESSES,
    free_cache_bytes=1 << 32,
    layer_s=0.001,
    round_trips_s={OTHER_NODE: 0.02},
    relay_round_trip_s=0.04,
    footprints={"int8": FOOTPRINT},
    placing=replace(PLACING, is_new=True),
    revision=2,
    head_s=0.003,
    uplink_bytes_per_s=2_500_000,
    public_key=b"\x11" * 32,
)
SAMPLING = m.Sampling(
    temperature=0.7,
    top_k=40,
    top_p=0.95,
    seed=2**63 - 1,
    min_p=0.05,
    presence_penalty=-0.5,
    frequency_penalty=1.5,
    prompt_tokens=2,
    logit_bias=((7, -100.0), (70_000, 2.5)),
    top_logprobs=5,
)

_FEWEST_FIELDS = {
    "refusal": m.Refusal(reason="this swarm is private"),
    "keepalive": m.KeepAlive(),
    "proof": m.Proof(mac=b"\x33" * 32),
    "dialback": m.DialBack(addresses=ADDRESSES),
    "dialledback": m.DialledBack(),
    "reserve": m.Reserve(),
    "reserved": m.Reserved(),
    "bridge": m.Bridge(circuit=6, target=NODE),
    "bridged": m.Bridged(circuit=7),
    "piece": m.Piece(circuit=6, content=b""),
    "credit": m.Credit(circuit=6, size_bytes=65_536),
    "find": m.Find(target=NODE),
    "found": m.Found(contacts=()),
    "store": m.Store(record=RECORD),
    "stored": m.Stored(),
    "describe": m.Describe(),
    "description": m.Description(),
    "open": m.Open(**HOP, fingerprint=FINGERPRINT, goal="score", ids=(1,), predecessor=CLIENT, successor=None),
    "step": m.Step(**HOP, position=8, ids=(1, 300)),
    "narrowstep": m.NarrowStep(
        client=bytes.fromhex(CLIENT),
        session=KEY.session,
        start=2,
        stop=5,
        epoch=3,
        position=8,
        ids=(300,),
        levels=b"\x7f\x81",
        scales=b"\x80\x3f",
    ),
    "budget": m.Budget(**HOP, length=64),
    "mask": m.Mask(**HOP, position=8, allowed=b"\x05\x80"),
    "facts": m.Facts(**HOP, position=8, ids=(1, 300)),
    "resume": m.Resume(**HOP, asker=replace(KEY, start=0, stop=2)),
    "holding": m.Holding(**HOP, count=8),
    "heartbeat": m.Heartbeat(**HOP),
    "progress": m.Progress(**HOP, received=9, computed=8, passes=1000, arrivals=11),
    "results": m.Results(**HOP, position=8, ids=(300,), logprobs=(-0.25,)),
    "failed": m.Failed(**HOP, fault="refused", reason="holds layers 0:2"),
    "close": m.Close(**HOP),
}
_OTHER_FIELDS = {
    "refusal": {"wants_secret": True},
    "dialledback": {"reached": ADDRESSES[0], "problem": "refused the connection"},
    "piece": {"content": b"\x00\xff", "reason": "the target left"},
    "find": {"addresses": ADDRESSES, "with_records": True, "after": OTHER_NODE, "has_left": True},
    "found": {"contacts": (CONTACT,), "addresses": ADDRESSES[:1], "records": (RECORD,)},
    "description": {
        "offer": OFFER,
        "sessions": 2,
        "cache_bytes": 1 << 20,
        "prefix_bytes": 1 << 16,
        "tokens_computed": 123_456,
        "reachability": "relayed",
        "instance": b"\x44" * 16,
        "uptime_s": 61.5,
    },
    "open": {
        "goal": "generate",
        "ids": (1, 300, 70_000),
        "successor": m.Successor(contact=CONTACT, stop=30),
        "delivered": 2,
        "hop_count": 4,
        "sampling": SAMPLING,
        "age_s": 1.25,
        "redial": True,
        "ring": m.Successor(contact=m.Contact(peer_id=OTHER_NODE, addresses=()), stop=2),
        "ring_from": NODE,
        "budget": 64,
        "wire": "int8",
        "is_masked": True,
        "numerics": "bf16 cpu-kernels/1",
        "place": 1,
        "predecessor_key": b"\x11" * 32,
        "predecessor_terms": b"\x55" * 32,
        "is_forced": True,
    },
    "step": {
        "activations": m.Tensor(dtype="bf16", shape=(2, 1), values=b"\x80\x3f\x00\xc0"),
        "guesses": 1,
        "seals": SEALS,
    },
    "narrowstep": {"seals": SEALS},
    "holding": {"digest": b"\x66" * 32},
    "heartbeat": {"paused": True},
    "progress": {"token_s": 0.015, "is_draining": True, "ringed": 7, "streams": 2},
    "results": {"tops": (((300, -0.25), (1, -2.0)),), "seals": SEALS},
    "failed": {"fault": "full", "is_doubled": True},
    "close": {"length": 9},
}
# The remaining values of each choice, and the fewest fields of the messages that travel inside others.
_VARIANTS = {
    "description, least offer": {"offer": LEAST_OFFER},
    "description, loading": {"offer": replace(LEAST_OFFER, state="loading", placing=PLACING)},
    "open, least sampling": {"goal": "forward", "sampling": m.Sampling()},
    "step, float32": {"activations": m.Tensor(dtype="float32", shape=(2, 1), values=b"\0\0\x80\x3f\0\0\0\xc0")},
    **{f"failed, {fault}": {"fault": fault} for fault in ("link", "input", "compute", "gone")},
}


def _frames():
    frames = {tag: Frame(message) for tag, message in _FEWEST_FIELDS.items()}
    for tag, fields in _OTHER_FIELDS.items():
        frames[f"{tag}, every field"] = Frame(replace(_FEWEST_FIELDS[tag], **fields))
    for name, fields in _VARIANTS.items():
        tag = name.partition(",")[0]
        frames[name] = Frame(replace(_FEWEST_FIELDS[tag], **fields))
    frames["describe, as a request"] = Frame(m.Describe(), request=300)
    frames["stored, as a reply"] = Frame(m.Stored(), reply_to=301)
    return frames


FRAMES = _frames()  # each name begins with the wire tag
