"""Returning freed memory to the system: now and then while a node works, and when an engine was closed."""

import asyncio
import gc
import sys
from collections.abc import Callable

from layerswarm.common.system.memory import trim_heap
from layerswarm.engine.devices.selection import Device

TRIM_EVERY_S = 60.0


async def trim_heap_forever(work_done: Callable[[], int]) -> None:
    """Small objects that last, as in the prefix cache, leave gaps in the C heap that no budget counts."""
    seen = work_done()
    while True:
        await asyncio.sleep(TRIM_EVERY_S)
        if work_done() != seen:
            seen = work_done()
            trim_heap()


def give_back_memory(device: Device) -> None:
    """Weights and pages go with their objects. The allocators keep what is freed until they are told otherwise."""
    gc.collect()
    if not device.is_cpu and "torch" in sys.modules:
        from layerswarm.engine.pytorch import device as torch_device

        torch_device.give_back_memory(device.name)
    trim_heap()


def holds_cuda_context() -> bool:
    """A context takes some hundred MB of a card, and torch cannot go on without it, so only a new process has none."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.cuda.is_initialized())
