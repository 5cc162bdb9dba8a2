"""A working node gives the gaps in its heap back to the system."""

import asyncio
import platform
import subprocess
import sys

import pytest

from layerswarm.node.guest import memory
from support.swarms import virtual

FRAGMENTING = """
import psutil
from layerswarm.common.system.memory import trim_heap

pairs = [(b"x" * (60_000 + number), b"y" * (1000 + number)) for number in range(500)]
lasting = [small for _, small in pairs]
del pairs
before = psutil.Process().memory_info().rss
trim_heap()
print(before - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It needs glibc's allocator.")
def test_trimming_returns_the_gaps_between_objects_that_last():
    assert int(subprocess.check_output([sys.executable, "-P", "-c", FRAGMENTING])) > 20_000_000


@virtual
async def test_the_heap_is_trimmed_after_each_minute_with_work(monkeypatch):
    work = [0]
    trimmed_after = []
    monkeypatch.setattr(memory, "trim_heap", lambda: trimmed_after.append(work[0]))
    trimming = asyncio.create_task(memory.trim_heap_forever(lambda: work[0]))
    await asyncio.sleep(memory.TRIM_EVERY_S / 2)
    for tokens in (5, 0, 0, 2):
        work[0] += tokens
        await asyncio.sleep(memory.TRIM_EVERY_S)
    trimming.cancel()
    assert trimmed_after == [5, 7]
