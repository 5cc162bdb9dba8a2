"""`--keep-awake`: the machine does not fall asleep under a stream or a training step."""

import asyncio
import logging
from collections.abc import Callable

from layerswarm.common.errors import explain_os_error
from layerswarm.common.system.power import WakeLock

log = logging.getLogger(__name__)

LOOK_S = 2.0
LINGER_S = 60.0  # the next turn of a chat often follows


async def keep_awake(work_done: Callable[[], int], lock: WakeLock) -> None:
    """Hold the lock while the count grows. An open session is not enough, or any peer could keep the machine up."""
    now = asyncio.get_running_loop().time
    seen = work_done()
    needed_until = now()
    try:
        while True:
            await asyncio.sleep(LOOK_S)
            if work_done() != seen:
                seen = work_done()
                needed_until = now() + LINGER_S
            if now() < needed_until:
                lock.hold()
            else:
                lock.release()
    except OSError as error:
        about = f"{error.filename}: " if error.filename else ""
        log.warning("This node cannot keep the machine awake. %s%s", about, explain_os_error(error))
    finally:
        lock.release()
