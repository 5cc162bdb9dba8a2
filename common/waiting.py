"""Waiting for an event, for a limited time."""

import asyncio
from contextlib import suppress


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
