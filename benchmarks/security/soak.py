"""Half an hour of real processes with churn and 16 clients, on a tiny model so that there are many streams."""

import asyncio
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.generated import tiny
from benchmarks.report import Row
from layerswarm.client import AsyncSwarm, SwarmError
from layerswarm.sim_net.processes import LocalSwarm

SECONDS, CLIENTS, KILL_EVERY_S, THINK_S = 1800, 16, 15, 2.0
# Only the middle layers' nodes are killed, so the two that are watched carry streams all along.
LASTING, PASSING = [(0, 2), (4, 6)], [(2, 4), (2, 4), (0, 4), (2, 6)]
OPTIONS = {"memory": "280MB"}


class Soak:
    def __init__(self, local: LocalSwarm, model: Path) -> None:
        self.counts, self.samples = Counter[str](), defaultdict[str, list[tuple[int, int]]](list)
        self._local, self._model, self._rng = local, model, random.Random(0)
        self._lasting, self._passing = local.start_all(LASTING, **OPTIONS), local.start_all(PASSING, **OPTIONS)
        self._until = time.monotonic() + SECONDS

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(self._new_client(number)) for number in range(CLIENTS)]
            await asyncio.gather(self._churn(), self._sample(), *map(self._ask, clients))

    def _new_client(self, number: int) -> AsyncSwarm:
        return AsyncSwarm(self._model, self._local.addresses[:2], home=self._local.folder / f"client-{number}", wait=60)

    async def _ask(self, client: AsyncSwarm) -> None:
        rng = self._rng
        while time.monotonic() < self._until:
            prompt, tokens = rng.choices(range(256), k=rng.randint(1, 200)), rng.randint(1, 40)
            stream = client.generate(prompt, max_tokens=tokens)
            try:
                async for _ in stream:
                    await asyncio.sleep(0.05)
            except SwarmError as error:
                print(error, flush=True)
            self.counts.update(streams=1, failed=stream.completion_tokens != tokens, failovers=stream.failovers)
            await asyncio.sleep(rng.expovariate(1 / THINK_S))

    async def _churn(self) -> None:
        while time.monotonic() < self._until:
            await asyncio.sleep(KILL_EVERY_S)
            (victim := self._passing.pop(self._rng.randrange(len(self._passing)))).kill()
            self._passing.append(await asyncio.to_thread(self._local.start, victim.layers, **OPTIONS))
            self.counts["kills"] += 1

    async def _sample(self) -> None:
        watched = {f"node {number}": node.process.pid for number, node in enumerate(self._lasting, 1)} | {
            "clients": None
        }
        while time.monotonic() < self._until:
            for name, process in ((name, psutil.Process(pid)) for name, pid in watched.items()):
                self.samples[name].append((process.memory_info().rss, process.num_fds()))
            await asyncio.sleep(5)


def run() -> Iterator[Row]:
    with TemporaryDirectory() as folder, LocalSwarm(model := tiny(Path(folder))) as local:
        asyncio.run((soak := Soak(local, model)).run())
    counts = soak.counts
    detail = f"{counts['streams']} streams, {counts['kills']} kills, {counts['failovers']} failovers"
    yield Row("failed streams", counts["failed"], "", at_most=0, detail=detail)
    for name, samples in soak.samples.items():
        third = len(samples) // 3
        for measure, column, scale in (("memory in MB", 0, 1e6), ("open files", 1, 1)):
            warm, last = (
                statistics.median(s[column] for s in some) / scale
                for some in (samples[third:-third], samples[-third // 2 :])
            )
            yield Row(
                f"{name}: {measure}, last 5 minutes to middle 10",
                last / warm,
                at_most=1.1,
                detail=f"{last:.0f} and {warm:.0f}",
            )
