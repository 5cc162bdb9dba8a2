"""What audits cost, and what a flood takes from a normal stream, with real processes on loopback."""

import asyncio
import multiprocessing
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import CACHE, GREEDY, decode_rate, fresh_ids, running, side_by_side, smol
from benchmarks.report import Row
from layerswarm.client import AsyncSwarm, Swarm
from layerswarm.sim_net.flood import Flood
from layerswarm.sim_net.processes import LocalSwarm

AT_ONCE, TOKENS = 8, 32


def _throughput(local: LocalSwarm, audit: float, streams: int, audited: list[bool]) -> float:
    async def ask(client: AsyncSwarm, left: Iterator[int]) -> None:
        for _ in left:
            stream = client.generate(fresh_ids(TOKENS), max_tokens=TOKENS, **GREEDY)
            async for _ in stream:
                pass
            audited.append(stream.audited == "exact")

    async def main() -> float:
        home, left = local.folder / "client", iter(range(streams))
        async with AsyncSwarm(smol("135M"), local.addresses, home=home, cache=CACHE, audit=audit) as client:
            began = time.perf_counter()
            await asyncio.gather(*(ask(client, left) for _ in range(AT_ONCE)))
            return streams * TOKENS / (time.perf_counter() - began)

    return asyncio.run(main())


def _flood(port: int, home: Path) -> None:
    async def main() -> None:
        await Flood(port, home).run_forever()

    asyncio.run(main())


def _rate_in_flood(local: LocalSwarm, client: Swarm) -> float:
    port = int(local.addresses[0].rpartition(":")[2])
    flooder = multiprocessing.get_context("spawn").Process(target=_flood, args=(port, local.folder / "flood"))
    flooder.start()
    try:
        time.sleep(4)
        rate = decode_rate(client, tokens=100)
        if not flooder.is_alive():
            raise RuntimeError("The flood ended early.")
        return rate
    finally:
        flooder.kill()
        flooder.join()


def _audits() -> Iterator[Row]:
    with running(smol("135M"), 2 * [(0, 17), (17, 30)], precision="int8") as (local, _):
        for audit, streams, target in ((0.05, 80, 0.9), (1, 24, None)):
            audited: list[bool] = []
            rate = partial(_throughput, local, streams=streams)
            ratio, ours, plain = side_by_side(partial(rate, audit, audited=audited), partial(rate, 0, audited=[]))
            detail = f"{ours:.0f} and {plain:.0f} tokens/s; {sum(audited)} of {len(audited)} streams audited"
            yield Row(f"throughput with `audit={audit}`, to none", ratio, at_least=target, detail=detail)


def _floods() -> Iterator[Row]:
    with running(smol("360M"), [(0, 32)], precision="int8") as (local, client):
        ratio, flooded, calm = side_by_side(
            partial(_rate_in_flood, local, client), partial(decode_rate, client, tokens=100)
        )
        yield Row(
            "a stream in a flood, to one alone", ratio, at_least=0.5, detail=f"{flooded:.1f} and {calm:.1f} tokens/s"
        )


def run(trial: str) -> Iterator[Row]:
    return _audits() if trial == "audits" else _floods()
