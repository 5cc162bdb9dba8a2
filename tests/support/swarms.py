"""Running swarms in tests."""

import asyncio
import functools
import os
import random
import socket
import subprocess
import sys
import time

from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.virtual import VirtualSwarm

THIRDS = [(0, 2), (2, 4), (4, 6)]
COMMAND = [sys.executable, "-P", "-m", "layerswarm.cli"]
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "seed": 7, "ignore_eos": True}


def virtual(test):
    """Run an async test on the virtual clock."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        async def limited():
            async with asyncio.timeout(15_000):
                await test(*arguments, **fixtures)

        run_in_virtual_time(limited())

    return run


def now():
    return asyncio.get_running_loop().time()


def some_ids(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(4, 260) for _ in range(count)]


async def collect(stream):
    return [token async for token in stream]


async def take(stream, count):
    return [await anext(stream) for _ in range(count)]


async def alone(model, home, work, **serving):
    """Return what `work(client)` gives on one undisturbed node that holds the whole model."""
    async with VirtualSwarm(model, home) as swarm:
        await swarm.add_node((0, 6), **serving)
        return await work(await swarm.add_client())


async def until(condition, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def run_command(*arguments, env=None, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONUTF8": "1"} | (env or {}),
        timeout=240,
        **options,
    )


def error_of(result):
    """Return the one message of a command that failed."""
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    return message


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
