"""What a node and a client take, and how that grows with the job."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measure import CACHE, GREEDY, PAIRS, arrival_times, fresh_ids, peak_resident_bytes, running, smol
from benchmarks.report import Row
from benchmarks.swarm.streams import LAYERS, MODEL, WHOLE, joint_rate
from layerswarm.cli.commands.status import read_status
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.formats import unit_bytes, weight_bytes
from layerswarm.protocol.messages import Description
from layerswarm.sim_net.processes import LocalSwarm

_CLIENT = """
import pathlib, sys, time
began = time.perf_counter()
from layerswarm.client import Swarm
imported_s = time.perf_counter() - began
with Swarm(sys.argv[1], sys.argv[2], home=sys.argv[3]) as swarm:
    list(swarm.chat([{"role": "user", "content": "Hello"}], max_tokens=32, ignore_eos=True))
print(imported_s, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def _live(local: LocalSwarm) -> Description:
    return asyncio.run(read_status(local.addresses, local.folder))[0].nodes[0].live


def _light() -> Iterator[Row]:
    with running(smol("135M"), [(0, 30)], threads=2) as (local, _):
        command = [sys.executable, "-P", "-c", _CLIENT, smol("135M"), local.addresses[0], str(local.folder)]
        runs = [tuple(map(float, subprocess.check_output(command).split())) for _ in range(PAIRS)]
        yield Row("importing the client", statistics.median(each[0] for each in runs), "s", at_most=1)
        yield Row("a chatting client's peak memory", max(each[1] for each in runs) * 1024 / 1e6, "MB", at_most=150)
        began = time.perf_counter()
        local.start((0, 30), threads=2)
        yield Row("a 135M node is ready after", time.perf_counter() - began, "s", at_most=10)
        process = psutil.Process(local.nodes[0].process.pid)
        yield Row("an idle node's share of a core, over 35 s", process.cpu_percent(35), "%", at_most=2)


def _loading() -> Iterator[Row]:
    spec, layers = open_checkpoint(MODEL, CACHE).spec, (0, LAYERS // 4)
    with tempfile.TemporaryDirectory() as empty, LocalSwarm(MODEL, Path(empty)) as local:
        peak = peak_resident_bytes(local.start(layers, precision="int4").process.pid)
        idle = peak_resident_bytes(local.start((1, 2), precision="int4").process.pid) - unit_bytes(
            spec, "layer-1", "int4"
        )
    allowed = weight_bytes(spec, layers, "int4") + unit_bytes(spec, "layer-0", "float32") + idle
    name = "peak memory while packing, to packed weights + one float32 layer + the idle process"
    yield Row(name, peak / allowed, at_most=1, detail=f"{peak / 1e6:.0f} and {allowed / 1e6:.0f} MB")


def _growth() -> Iterator[Row]:
    spec = open_checkpoint(MODEL, CACHE).spec
    weights, limit = weight_bytes(spec, WHOLE[0], "int8"), 1000 * 10**6
    found: dict[str, tuple[float, int, int]] = {}  # by job: seconds, memory taken, and memory beside weights and cache

    for job, amount in [("tokens", 800), ("tokens", 8000), ("streams", 6), ("streams", 60)]:
        with running(MODEL, WHOLE, precision="int8", threads=2, memory="1000MB") as (local, client):
            pid = local.nodes[0].process.pid
            before = peak_resident_bytes(pid)
            if job == "tokens":
                times = arrival_times(client, fresh_ids(amount), 17)
                seconds = times[0]
                yield Row(f"decoding at {amount} tokens of context", 16 / (times[-1] - times[0]), "tokens/s")
            else:
                seconds = amount / joint_rate(local, amount)
            live, peak = _live(local), peak_resident_bytes(pid)
            found[f"{amount} {job}"] = seconds, peak - before, peak - weights - live.cache_bytes - live.prefix_bytes
            if amount == 8000:  # the cache is now nearly full, and two more prompts overflow it
                for _ in range(2):
                    list(client.generate(fresh_ids(1500), max_tokens=1, **GREEDY))
                yield Row("peak memory with a full cache, to --memory", peak_resident_bytes(pid) / limit, at_most=1)

    def work(tokens: int) -> float:
        """Multiply-adds for each layer: the matrices once per token, and attention once per pair of tokens."""
        return tokens * unit_bytes(spec, "layer-0", "bf16") / 2 + tokens**2 * spec.heads * spec.head_dim

    for small, large, more_work in [
        ("800 tokens", "8000 tokens", work(8000) / work(800)),
        ("6 streams", "60 streams", 10),
    ]:
        (small_s, small_bytes, _), (large_s, large_bytes, _) = found[small], found[large]
        detail = f"{large_s:.2f} and {small_s:.2f} s; the target is the ratio of multiply-adds"
        yield Row(f"time for {large}, to {small}", large_s / small_s, at_most=round(more_work, 1), detail=detail)
        detail = f"{large_bytes / 1e6:.0f} and {small_bytes / 1e6:.0f} MB"
        yield Row(f"memory for {large}, to {small}", large_bytes / small_bytes, at_most=10, detail=detail)
    yield Row(
        "resident memory beside weights and cache", max(each[2] for each in found.values()) / 1e6, "MB", None, 500
    )


def run() -> Iterator[Row]:
    yield from _light()
    yield from _loading()
    yield from _growth()
