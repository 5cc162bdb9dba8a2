"""Common cards and Macs, by their makers' figures."""

import re
from dataclasses import replace

from layerswarm.common.errors import LocalError
from layerswarm.common.units import suggest
from layerswarm.routing.estimate import Machine

# GiB, GB/s, and dense 16-bit TFLOPS with 32-bit sums. Of a card that comes in two sizes, this is the usual one.
_CARDS = {
    "rtx3060": (12, 360, 25),
    "rtx3060ti": (8, 448, 32),
    "rtx3070": (8, 448, 41),
    "rtx3080": (10, 760, 60),
    "rtx3090": (24, 936, 71),
    "rtx4060": (8, 272, 30),
    "rtx4060ti": (8, 288, 44),
    "rtx4070": (12, 504, 58),
    "rtx4070super": (12, 504, 71),
    "rtx4070ti": (12, 504, 80),
    "rtx4070tisuper": (16, 672, 88),
    "rtx4080": (16, 717, 97),
    "rtx4090": (24, 1008, 165),
    "rtx5060": (8, 448, 38),
    "rtx5060ti": (8, 448, 47),
    "rtx5070": (12, 672, 62),
    "rtx5070ti": (16, 896, 88),
    "rtx5080": (16, 960, 113),
    "rtx5090": (32, 1792, 209),
    "a100": (80, 2039, 312),
    "h100": (80, 3350, 989),
    "rx7800xt": (16, 624, 75),
    "rx7900xt": (20, 800, 103),
    "rx7900xtx": (24, 960, 123),
    "rx9070xt": (16, 640, 195),
}
# The least GiB with which it is sold, and the GB/s and GPU cores of the whole chip
_MACS = {
    "m1": (8, 68, 8),
    "m1pro": (16, 200, 16),
    "m1max": (32, 400, 32),
    "m1ultra": (64, 800, 64),
    "m2": (8, 100, 10),
    "m2pro": (16, 200, 19),
    "m2max": (32, 400, 38),
    "m2ultra": (64, 800, 76),
    "m3": (8, 100, 10),
    "m3pro": (18, 150, 18),
    "m3max": (36, 400, 40),
    "m3ultra": (96, 819, 80),
    "m4": (16, 120, 10),
    "m4pro": (24, 273, 20),
    "m4max": (36, 546, 40),
    "m5": (16, 153, 10),
    "m5pro": (24, 307, 20),
    "m5max": (36, 614, 40),
}
_CARD_RESERVE_BYTES = 1 << 30  # for the driver and a desktop
_MAC_SHARE = 2 / 3  # the rest is for the system and its owner
_MAC_CORE_TFLOPS = 0.33  # as the M1's; later chips have somewhat more
_SIZE = re.compile(r"(?:[\s_:-]+|(?<=[a-z]))([1-9][0-9]{0,3})\s*gi?b$")
_NOISE = re.compile(r"[\s_-]|nvidia|geforce|amd|radeon|apple|mac(book)?\s?(air|pro|mini|studio)?")


def read_preset(text: str) -> Machine:
    """A size may follow the name, as in `m4-pro-48gb`. It is all that the machine has."""
    size = _SIZE.search(text.lower())
    name = _NOISE.sub("", _SIZE.sub("", text.lower()))
    name = next((each for each in (f"rtx{name}", f"rx{name}") if each in _CARDS), name)
    label = f"{name}-{size[1]}gb" if size else name
    if name in _CARDS:
        gibibytes, gigabytes_per_s, tflops = _CARDS[name]
        memory_bytes = (int(size[1] if size else gibibytes) << 30) - _CARD_RESERVE_BYTES
        card = Machine(label, memory_bytes, gigabytes_per_s * 1e9, tflops * 1e12 / 2, is_gpu=True)
        return replace(card, api="rocm") if name.startswith("rx") else card
    if name in _MACS:
        gibibytes, gigabytes_per_s, cores = _MACS[name]
        memory_bytes = int(_MAC_SHARE * (int(size[1] if size else gibibytes) << 30))
        remark = (
            "" if size else f"its memory is taken to be {gibibytes} GB; give another as in {name}-{2 * gibibytes}gb"
        )
        multiply_adds_per_s = cores * _MAC_CORE_TFLOPS * 1e12 / 2
        return Machine(
            label, memory_bytes, gigabytes_per_s * 1e9, multiply_adds_per_s, is_gpu=True, guess=remark, api="mps"
        )
    raise LocalError(f"There is no such preset. {suggest(name, [*_CARDS, *_MACS, 'this'])}")
