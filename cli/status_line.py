"""One line that shows what a running node is doing."""

import asyncio
import logging
import sys
from collections.abc import Callable

import psutil

from layerswarm.cli.console import rich_console
from layerswarm.common.units import format_ranges, format_size
from layerswarm.model.gguf.own_values import format_precision
from layerswarm.protocol.messages import Description

log = logging.getLogger(__name__)

LIVE_S = 1.0
LOGGED_S = 60.0


def format_work(live: Description) -> str:
    offer = live.offer
    if offer is None:
        return "no layers"
    if offer.is_paused:
        return f"paused | {live.tokens_served:,} tokens served"
    state = "" if offer.state == "serving" else f" ({offer.state})"
    layers = f"layers {format_ranges((offer.start, offer.stop))} at {format_precision(offer)}{state}"
    return f"{layers} | {live.sessions} sessions | {live.tokens_served:,} tokens served"


async def show_status_forever(describe: Callable[[], Description]) -> None:
    """At a terminal the line is live. In a log it appears once a minute, if it has changed."""
    process = psutil.Process()

    def line(live: Description) -> str:
        return f"{format_work(live)} | {format_size(process.memory_info().rss)} of memory | {live.reachability}"

    if not sys.stderr.isatty():
        shown = ""
        while True:
            await asyncio.sleep(LOGGED_S)
            live = describe()
            work = format_work(live)
            if work != shown:
                shown = work
                log.info("%s", line(live))
    from rich.live import Live
    from rich.text import Text

    with Live(console=rich_console(), auto_refresh=False, transient=True, redirect_stdout=False) as display:
        display.console.show_cursor()  # a second Ctrl-C ends the process with no chance to bring it back
        while True:
            display.update(Text(line(describe()), no_wrap=True, overflow="ellipsis"), refresh=True)
            await asyncio.sleep(LIVE_S)
