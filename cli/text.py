"""Printing what models and peers wrote."""

import re
import sys
from typing import TextIO

from layerswarm.cli.console import line_is_open
from layerswarm.routing.route import Hop, HopTime

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_answer(text: str, file: TextIO | None = None) -> None:
    """The last hop chooses the tokens, so they may not steer a terminal."""
    file = file or sys.stdout
    print(_CONTROLS.sub("", text) if file.isatty() else text, end="", flush=True, file=file)
    if text:
        if text.endswith("\n"):
            line_is_open.clear()
        else:
            line_is_open.set()


def format_route(route: list[Hop]) -> str:
    return " -> ".join(map(str, route))


def format_hop_times(times: list[HopTime]) -> str:
    return " -> ".join(
        f"{hop}: {1000 * delay_s:.0f} ms away, {1000 * compute_s:.0f} ms a token" for hop, delay_s, compute_s in times
    )
