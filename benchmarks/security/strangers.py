"""What audits cost, and what clients take from each other, with real processes on loopback."""

import asyncio
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.measure import CACHE, GREEDY, PAIRS, decode_rate, fresh_ids, prefill_rate, running, side_by_side, smol
from benchmarks.report import Row
from layerswarm.client import AsyncSwarm, Swarm
from layerswarm.sim_net.processes import LocalSwarm
from layerswarm.sim_net.testing.flood import Flood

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


def _rates_together(reader: Swarm, decoder: Swarm) -> tuple[float, float]:
    """Return the speed of one client's prompt, and that of another's stream meanwhile."""
    with decoder.generate(fresh_ids(8), **GREEDY) as stream, ThreadPoolExecutor(1) as pool:
        next(stream)
        began = time.perf_counter()
        reading = pool.submit(prefill_rate, reader)
        tokens = 0
        while not reading.done():
            next(stream)
            tokens += 1
        return reading.result(), tokens / (time.perf_counter() - began)


def _prompts() -> Iterator[Row]:
    # Equal shares give each a half. A stream has every fourth pass to itself, which leaves a prompt three sevenths.
    # Two hops compute at once, so there the clients and the messages take their time from the nodes.
    for label, ranges, stream_target in (("one node", [(0, 32)], 0.5), ("two nodes", [(0, 18), (18, 32)], 0.4)):
        with (
            running(smol("360M"), ranges, precision="int8") as (local, reader),
            Swarm(smol("360M"), local.addresses, home=local.folder / "other", cache=CACHE, audit=0) as decoder,
        ):
            rounds = []
            for _ in range(PAIRS):
                alone = prefill_rate(reader), decode_rate(decoder, tokens=64)
                rounds.append(zip(_rates_together(reader, decoder), alone, strict=True))
        prompts, streams = zip(*rounds, strict=True)
        for name, pairs, target in (
            ("a prompt beside another client's stream", prompts, 0.4),
            ("that stream meanwhile", streams, stream_target),
        ):
            ratio = statistics.median(shared / lone for shared, lone in pairs)
            shared, lone = map(statistics.median, zip(*pairs, strict=True))
            yield Row(
                f"{name}, to one alone, {label}", ratio, at_least=target, detail=f"{shared:.1f} and {lone:.1f} tokens/s"
            )


def run(trial: str) -> Iterator[Row]:
    return {"audits": _audits, "flood": _floods, "prompt": _prompts}[trial]()
