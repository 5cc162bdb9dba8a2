"""Printing what models and peers wrote."""

import re
import sys

from layerswarm.cli.console import line_is_open
from layerswarm.routing.route import Hop, HopTime

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_answer(text: str) -> None:
    """The last hop chooses the tokens, so they may not steer a terminal."""
    print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
    if text and sys.stdout.isatty():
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
