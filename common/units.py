"""Sizes, rates, times and layer ranges as people type and read them."""

import difflib
import re
from collections.abc import Sequence

from layerswarm.common.errors import LocalError, printable

Range = tuple[int, int]  # half-open

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*([kmgt])(i?)b?", text.strip().lower())
    if match is None:
        raise LocalError(f"'{printable(text)}' is not a size. Write a number with a unit, such as 8GB or 1.5GiB.")
    number, prefix, binary_mark = match.groups()
    return int(_scale(number, prefix, binary_mark))


def _scale(number: str, prefix: str, binary_mark: str) -> float:
    base = 1024 if binary_mark else 1000
    return float(number) * int(base ** _POWERS[prefix.lower()])


def parse_rate(text: str) -> float:
    """Return bytes per second. A lower-case b alone is refused, since people mean both bits and bytes by it."""
    match = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*([kKmMgGtT])(i?)(B(?:/s)?|(?i:bits?(?:/s)?|bps))", text.strip()
    )
    if match is None:
        raise LocalError(
            f"'{printable(text)}' is not a rate. Write bits or bytes per second, such as 20Mbit or 2.5MB/s."
        )
    number, prefix, binary_mark, unit = match.groups()
    rate = _scale(number, prefix, binary_mark)
    return rate if unit in ("B", "B/s", "Bps") else rate / 8


def parse_duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-zµμ]*)", text.strip().lower())
    if match is not None:
        number, unit = match.groups()
        if unit in _SECONDS:
            return float(number) * _SECONDS[unit]
        if not unit and float(number) == 0:  # only zero needs no unit
            return 0.0
    raise LocalError(f"'{printable(text)}' is not a time. Write a number with a unit, such as 20ms, 30s or 5min.")


def suggest(typed: str, known: Sequence[str]) -> str:
    likeliest = difflib.get_close_matches(typed.lower(), known, 1)
    return f"Did you mean {likeliest[0]}?" if likeliest else f"Choose among: {', '.join(known)}."


def format_size(size_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            decimals = 2 if size_bytes < 10 * scale else 0
            return f"{size_bytes / scale:.{decimals}f} {unit}"
    return f"{size_bytes:.0f} B"


def parse_range(text: str) -> Range:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*:\s*([0-9]{1,9})\s*", text)
    if match is None:
        raise LocalError(f"'{printable(text)}' is not a range of layers. Write A:B, such as 0:10 for layers 0 to 9.")
    return int(match[1]), int(match[2])


def format_ranges(*ranges: Range) -> str:
    return ", ".join(f"{start}:{stop}" for start, stop in ranges)


def check_range(layers: Range, layer_count: int) -> None:
    if not 0 <= layers[0] < layers[1] <= layer_count:
        raise LocalError(
            f"Layers {format_ranges(layers)} are not a range of this model, which has layers 0:{layer_count}."
        )
