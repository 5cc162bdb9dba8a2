import msgpack
import pytest

from layerswarm.common.errors import PeerError, printable
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m

KEY = {"client": "a" * 64, "session": b"s" * 16, "start": 2, "stop": 4}
TENSOR = {"dtype": "bf16", "shape": [1, 2], "values": b"abcd"}
STEP = {"key": KEY, "epoch": 0, "position": 3, "ids": [5], "activations": TENSOR}


def frame(body, kind="step", **envelope):
    return msgpack.packb({"type": kind, "body": body, **envelope})


def test_messages_are_plain_msgpack_in_both_directions():
    step = m.Step(m.HopKey(**KEY), 0, 3, (5,), m.Tensor("bf16", (1, 2), b"abcd"))
    assert codec.decode(frame(STEP, request=9)) == (step, 9, 0)
    assert msgpack.unpackb(codec.encode(step)) == {"type": "step", "body": STEP}


def test_unknown_fields_and_types_pass():
    assert codec.decode(frame(STEP | {"later": [1]}, hint=1)).message == codec.decode(frame(STEP)).message
    assert codec.decode(frame({}, "a-later-type")).message is None


def test_a_callers_own_message_is_sent_under_its_name_and_passes_as_unknown():
    class Novelty(m.Message, frozen=True):
        size: int

    assert codec.encode(Novelty(1), request=2) == frame({"size": 1}, "novelty", request=2)
    assert codec.decode(codec.encode(Novelty(1), request=2)) == (None, 2, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"position": -1},
        {"position": True},
        {"position": "3"},
        {"ids": []},
        {"ids": [1] * (m.MAX_STEP_TOKENS + 1)},
        {"key": KEY | {"client": "a" * 64 + "\n"}},
        {"activations": TENSOR | {"dtype": "float16"}},
        {"activations": TENSOR | {"shape": [2, 2]}},
    ],
)
def test_wrong_types_and_sizes_are_refused(change):
    with pytest.raises(PeerError, match="malformed"):
        codec.decode(frame(STEP | change))


def test_deep_nesting_is_refused():
    with pytest.raises(PeerError):
        codec.decode(b"\x82\xa4type\xa4step\xa4body" + b"\x91" * 200_000 + b"\0")


def test_a_peers_text_cannot_steer_a_terminal_or_forge_a_line():
    assert printable("naïve\x1b[2J\nready\u202e") == "naïve\\x1b[2J\\nready\\u202e"
