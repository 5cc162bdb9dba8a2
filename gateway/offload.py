"""Running a request's parsing, templating and tokenizing away from the event loop, which all streams share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_SMALL_BYTES = 1000  # the way to a thread and back would take longer
_LARGE_BYTES = 32_000

# Each busy thread makes the event loop wait longer for the GIL. So large requests take turns, which also bounds their
# memory, and the others have a queue of their own.
_usual_queue = ThreadPoolExecutor(1, "layerswarm-requests")
_large_queue = ThreadPoolExecutor(1, "layerswarm-large-requests")


async def offload(work: Callable[[], T], body_bytes: int) -> T:
    """Run work whose time grows with the size of a request's body."""
    if body_bytes < _SMALL_BYTES:
        return work()
    queue = _usual_queue if body_bytes < _LARGE_BYTES else _large_queue
    return await asyncio.get_running_loop().run_in_executor(queue, work)
