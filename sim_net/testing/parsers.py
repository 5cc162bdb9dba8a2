"""Four parsers of others' bytes, with the first things done to their results. The tests and the fuzzer feed them.

Each function returns, or raises `SwarmError`. Anything else is a bug.
"""

from collections.abc import Callable

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from layerswarm.client.discovery.survey import NodeStatus, format_missing_memory, group_by_model
from layerswarm.dht.records import RecordStore, sign, verify
from layerswarm.model.fingerprint import config_key
from layerswarm.model.gguf import architectures, tokenizer
from layerswarm.model.gguf.header import read_header as read_gguf_header
from layerswarm.model.gguf.vocabulary import Vocabulary
from layerswarm.model.sources.safetensors import read_header
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keys import Identity
from layerswarm.protocol.seals import find_forger
from layerswarm.protocol.tensors import read_activations, widen
from layerswarm.protocol.transport.address import Address, relay_of
from layerswarm.routing.cost import Need, Server
from layerswarm.routing.holding import Holder
from layerswarm.routing.placement import decide
from layerswarm.routing.route import answer_s, choose_route
from layerswarm.sim_net.testing import gguf_samples

_SIGNER = Identity(Ed25519PrivateKey.from_private_bytes(bytes(32)))
_FOOTPRINT = m.Footprint(100, 10, 5, 5, 0)
_MAX_PLACED_LAYERS = 64  # more would only slow the search down


def take_message(payload: bytes) -> None:
    message = codec.decode(payload).message
    if message is None:
        return
    codec.decode(codec.encode(message))
    if isinstance(message, m.NarrowStep):
        message = widen(message, 4)
    match message:
        case m.Step():
            for chain in message.seals:
                find_forger(chain, [(_SIGNER.public_key, b"")], b"")
            read_activations(message, 4)
        case m.Store():
            verify(message.record)
        case m.Description(offer=m.Offer() as offer):
            take_offer(offer)
        case m.Find() | m.Found() | m.DialBack():
            for text in message.addresses:
                Address.parse(str(relay_of(text) or Address.parse(text)))


def take_record(value: bytes) -> None:
    """Anyone can sign anything, so the bytes are tried as a whole record, and then as a signed value."""
    if value[:1] == b"\x83":
        verify(codec.decode_as(m.Record, value))
    record = codec.decode_as(m.Record, msgspec.msgpack.encode(sign(_SIGNER, "0" * 64, 1, value).record))
    entry = verify(record)
    RecordStore().put(entry, 0.0)
    take_offer(codec.decode_as(m.Offer, entry.value))


def take_offer(offer: m.Offer) -> None:
    servers = [Server(peer, offer, 0.01) for peer in "ab"]
    route = choose_route(servers, (offer.start, offer.stop), need=Need(9, 9, 9, ring=True))
    if route:
        answer_s(route, 9, (), 9)
    if offer.layer_count <= _MAX_PLACED_LAYERS:
        format_missing_memory(group_by_model([NodeStatus("a", offer, m.Description(), 0.0)])[0])
        for share in (None, m.Share(0, 1, "bf16")):
            own = Holder("b", offer.layer_count, share, 1.0, 150, {"bf16": _FOOTPRINT}, is_new=share is None)
            decide("b", [own, *filter(None, [Holder.of("a", offer)])])


def take_header(content: bytes) -> None:
    for span in read_header("file", len(content), lambda begin, end: content[begin:end]).values():
        assert 8 < span.begin <= span.end <= len(content)


def take_gguf(content: bytes) -> None:
    header = read_gguf_header("file", len(content), lambda begin, end: content[begin:end])
    spans = header.tensors
    for span in spans.values():
        assert header.length <= span.begin < span.end <= len(content)
    vocabulary = Vocabulary(header, "file")
    for describe in tokenizer.FILES.values():
        msgspec.json.encode(describe(vocabulary))
    spec = architectures.read_spec(header, lambda name: content[spans[name].begin : spans[name].end])
    config_key(spec, vocabulary.identity())


PARSERS: dict[str, Callable[[bytes], None]] = {
    "message": take_message,
    "record": take_record,
    "header": take_header,
    "gguf": take_gguf,
}


def samples(parser: str) -> list[bytes]:
    """Return sound inputs to start from."""
    if parser == "gguf":
        return [gguf_samples.encode_llama(gguf_samples.LLAMA_KEYS | keys) for keys in gguf_samples.TOKENIZER_KEYS]
    key = m.HopKey("a" * 64, b"s" * 16, 1, 2)
    fingerprint = m.Fingerprint("b" * 64, "c" * 64)
    addresses = ("10.0.0.1:1", f"relay:{'d' * 64}@wss://[::1]:2/a")
    offer = m.Offer("name", fingerprint, 8, 1, 4, "int8", "x", "serving", addresses, 9, 9, 0.1, {"e" * 64: 0.1}, 0.1)
    placing = m.Placing(150, ("bf16", "int4"), m.Share(2, 5, "int4"), True)
    offer = msgspec.structs.replace(offer, footprints={"bf16": _FOOTPRINT, "int4": _FOOTPRINT}, placing=placing)
    record = sign(_SIGNER, "0" * 64, 1, msgspec.msgpack.encode(offer)).record
    if parser == "record":
        return [msgspec.msgpack.encode(each) for each in (offer, record)]
    if parser == "header":
        tensor = {"dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4]}
        header = msgspec.json.encode({"__metadata__": {"a": "b"}, "t": tensor, "u": tensor | {"data_offsets": [4, 8]}})
        return [len(header).to_bytes(8, "little") + header + bytes(8)]
    onward = m.Successor(m.Contact("f" * 64, addresses), 3)
    sampling = m.Sampling(1, 2, 0.5, logit_bias=((1, 1.0),))
    messages = [
        m.Open(key, 1, fingerprint, "generate", (1, 2), "f" * 64, onward, 1, 2, sampling, ring=onward),
        m.Step(key, 1, 2, (3,), m.Tensor("bf16", (1, 4), bytes(8)), seals=(bytes(96),)),
        m.NarrowStep(bytes(32), bytes(16), 1, 2, 3, 4, (5,), bytes(4), bytes(2)),
        m.Results(key, 1, 2, (3,), (-1.0,), (((3, -1.0),),)),
        m.Found((onward.contact,), addresses, (record,)),
        m.Store(record),
        m.Description(offer),
        m.Find("0" * 64, addresses),
        m.Piece(1, b"x", "y"),
        m.Progress(key, 1, 2, 3, 4, 5, 0.1),
        m.Failed(key, 1, "full", "why"),
        m.Mask(key, 1, 2, b"x"),
    ]
    return [codec.encode(message, request=1) for message in messages]
