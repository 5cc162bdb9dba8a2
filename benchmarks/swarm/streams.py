"""Several hops, many streams, long prompts and the prefix cache, on SmolLM2-360M."""

import asyncio
import itertools
import statistics
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import (
    GREEDY,
    PAIRS,
    THREADS,
    arrival_times,
    decode_rate,
    fresh_ids,
    prefill_rate,
    running,
    side_by_side,
    smol,
)
from benchmarks.report import Row
from layerswarm.client import AsyncSwarm, Swarm
from layerswarm.sim_net.processes import LocalSwarm, even_ranges

MODEL, LAYERS = smol("360M"), 32
WHOLE = [(0, LAYERS)]


def joint_rate(local: LocalSwarm, streams: int, tokens: int = 40, model: str | Path = MODEL) -> float:
    """Return the tokens per second of all streams together, from when the last has begun until the first ends."""

    async def times_of(client: AsyncSwarm) -> list[float]:
        ids = [token % client.spec.vocab_size for token in fresh_ids(4)]
        return [time.perf_counter() async for _ in client.generate(ids, max_tokens=tokens, **GREEDY)]

    async def main() -> list[list[float]]:
        home = local.folder / "client"
        async with AsyncSwarm(model, local.addresses, home=home, cache=local.cache, audit=0, draft=None) as client:
            return await asyncio.gather(*(times_of(client) for _ in range(streams)))

    everyone = asyncio.run(main())
    begin, end = max(times[0] for times in everyone), min(times[-1] for times in everyone)
    if end <= begin:
        raise RuntimeError("The streams never all ran at once.")
    return sum(begin < at <= end for times in everyone for at in times) / (end - begin)


def _ratio_row(name: str, measured: tuple[float, float, float], target: float) -> Row:
    return Row(name, measured[0], at_least=target, detail=f"{measured[1]:.1f} and {measured[2]:.1f} tokens/s")


def _longest_pause_s(client: Swarm) -> float:
    reader = threading.Thread(target=arrival_times, args=(client, fresh_ids(4096), 1))
    with client.generate(fresh_ids(8), **GREEDY) as stream:
        next(stream)
        times = [time.perf_counter()]
        reader.start()
        while reader.is_alive():
            next(stream)
            times.append(time.perf_counter())
    reader.join()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def _prefix_gain(client: Swarm) -> tuple[float, float]:
    prompt = fresh_ids(1024)
    cold_s = arrival_times(client, prompt + fresh_ids(16), 1)[0]
    return cold_s, arrival_times(client, prompt + fresh_ids(16), 1)[0]


def run() -> Iterator[Row]:
    for threads, label in THREADS.items():
        start = partial(running, MODEL, threads=threads)
        with start(WHOLE) as (_, one), start(even_ranges(LAYERS, 3)) as (_, three):
            measured = side_by_side(partial(decode_rate, three), partial(decode_rate, one), 5)
            yield _ratio_row(f"three nodes to one, bf16, {label}", measured, 0.85)

    for threads, label in THREADS.items():
        with running(MODEL, WHOLE, precision="int8", threads=threads) as (local, client):
            measured = side_by_side(partial(joint_rate, local, 16), partial(prefill_rate, client))
            yield _ratio_row(f"16 streams to prefill, int8, {label}", measured, 0.7)

    start = partial(running, MODEL, precision="int8", threads=1)
    # The last hop also applies the head, which is as large as five layers.
    with start(WHOLE) as (one, client), start([(0, 18), (18, LAYERS)]) as (two, _):
        measured = side_by_side(partial(joint_rate, two, 16), partial(joint_rate, one, 16), 5)
        yield _ratio_row("two one-thread nodes to one, 16 streams, int8", measured, 1.7)
        cold_s, warm_s = map(statistics.median, zip(*(_prefix_gain(client) for _ in range(PAIRS)), strict=True))
        detail = f"{cold_s:.2f} s and {warm_s:.2f} s, with 16 new tokens"
        yield Row("first token after a cached 1,024-token prefix, int8", cold_s / warm_s, "x", 10, detail=detail)

    with running(MODEL, WHOLE, threads=1) as (_, client):
        name = "longest pause while a 4,096-token prompt is read, bf16, 1 thread"
        yield Row(name, _longest_pause_s(client), "s", at_most=0.5)
