"""Calling off blocking work that runs on several threads."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed


class StoppedError(Exception):
    """The work was called off."""


def check_stop(stop: threading.Event) -> None:
    if stop.is_set():
        raise StoppedError


def run_together(jobs: Iterable[Callable[[], None]], threads: int, stop: threading.Event) -> None:
    """Run jobs that watch `stop`. The first failure sets it, and is raised once the others have ended."""
    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(job) for job in jobs]
        try:
            for future in as_completed(futures):
                if not isinstance(future.exception(), StoppedError):  # wait for the failure that stopped it
                    future.result()
        except BaseException:
            stop.set()
            raise
    check_stop(stop)
