"""Running swarms in tests."""

import asyncio
import contextlib
import functools
import io
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

from layerswarm.cli import app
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


def wait_until(condition, timeout_s=60, pause_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause_s)
    return result


def run_command(*arguments, env=None, **options):
    """Run `layerswarm` as a process, which takes about a second."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONUTF8": "1"} | (env or {}),
        timeout=240,
        **options,
    )


def call_command(*arguments, env=None):
    """As `run_command`, but in this process. Variables that libraries read when they are imported have no effect."""
    command = ["layerswarm", *map(str, arguments)]
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    log = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    status = 0
    with (
        _process_settings_restored(),
        mock.patch.dict(os.environ, env or {}),
        mock.patch.multiple(sys, argv=command, stdin=io.StringIO(), stdout=output, stderr=log),
    ):
        try:
            app.run()
        except SystemExit as ending:
            status = ending.code or 0
        if isinstance(status, str):  # as Python ends
            print(status, file=log)
            status = 1
    output.seek(0)
    log.seek(0)
    return subprocess.CompletedProcess(command, status, output.read(), log.read())


@contextlib.contextmanager
def _process_settings_restored():
    """Undo what a command sets for its whole process."""
    with contextlib.ExitStack() as undo:
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.getsignal(number))
        for logger in map(logging.getLogger, ("layerswarm", "huggingface_hub")):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "handlers", list(logger.handlers))
        if sys.platform != "win32":
            import resource

            undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        yield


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
