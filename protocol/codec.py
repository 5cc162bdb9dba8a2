"""Messages to and from msgpack."""

from typing import NamedTuple, TypeVar

import msgspec

from layerswarm.protocol import messages as m
from layerswarm.protocol.errors import PeerError, printable

T = TypeVar("T")

_TYPES = (
    *(m.Refusal, m.Find, m.Found, m.Store, m.Stored, m.Describe, m.Description),
    *(m.Open, m.Step, m.NarrowStep, m.Resume, m.Holding, m.Budget, m.Mask, m.Facts),
    *(m.Heartbeat, m.Progress, m.Results, m.Failed, m.Close),
    *(m.Proof, m.DialBack, m.DialledBack, m.Reserve, m.Reserved, m.Bridge, m.Bridged, m.Piece, m.Credit),
    m.KeepAlive,
)
_BY_NAME = {kind.__name__.lower(): kind for kind in _TYPES}


class _Envelope(msgspec.Struct, omit_defaults=True):
    type: m.Text
    body: msgspec.Raw
    request: m.Count = 0
    reply_to: m.Count = 0


class Frame(NamedTuple):
    message: m.Message | None  # None for a type that only a later release knows
    request: int = 0  # non-zero when the sender waits for a reply
    reply_to: int = 0


def encode(message: m.Message, request: int = 0, reply_to: int = 0) -> bytes:
    body = msgspec.Raw(msgspec.msgpack.encode(message))
    return msgspec.msgpack.encode(_Envelope(type(message).__name__.lower(), body, request, reply_to))


def decode(payload: bytes) -> Frame:
    envelope = decode_as(_Envelope, payload)
    kind = _BY_NAME.get(envelope.type)
    return Frame(decode_as(kind, envelope.body) if kind else None, envelope.request, envelope.reply_to)


def decode_as(kind: type[T], payload: bytes | msgspec.Raw) -> T:
    """Decode and check bytes from a peer."""
    try:
        return msgspec.msgpack.decode(payload, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise PeerError(f"sent a malformed message ({printable(str(error), 200)})") from None
