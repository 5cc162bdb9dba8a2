"""How long jobs tell whoever is watching how far they are."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
Track = Callable[[str, int], AbstractContextManager[Advance]]  # takes a title and the job's size in bytes


@contextmanager
def track_silently(title: str, total_bytes: int) -> Iterator[Advance]:
    yield lambda _: None
