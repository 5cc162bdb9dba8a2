"""The real DHT and placement with hundreds of peers, on the in-memory network in virtual time."""

import gc
import math
from collections.abc import Iterator

from benchmarks.report import Row
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.testing.crowd import Crowd
from layerswarm.sim_net.testing.trials import QUIET_S, count_offers_found, grow, try_lookups, try_placement

LOOKUPS = 2000


async def _lookups() -> list[Row]:
    rows, queries = [], {}
    async with Crowd() as crowd:
        for size in (100, 1000):
            await grow(crowd, size)
            result = await try_lookups(crowd, LOOKUPS)
            queries[size] = result.queries
            detail = f"{result.queries:.1f} queries each; median {result.seconds:.2f} s"
            rows.append(Row(f"lookups that succeed, {size} peers", 100 * result.found_share, "%", 99.9, detail=detail))
        growth = math.log(1000) / math.log(100)
        name, detail = "queries with 1000 peers, to 100", "the target is the ratio of the logarithms"
        rows.append(Row(name, queries[1000] / queries[100], at_most=growth, detail=detail))
        rows.append(Row("offers found, of 1000 under one key", await count_offers_found(crowd, 1000), "", 1000))
        result = await try_lookups(crowd, LOOKUPS, vanishing_share=0.3)
        name, detail = "lookups that succeed after 300 of 1000 fall silent", f"median {result.seconds:.2f} s"
        return [*rows, Row(name, 100 * result.found_share, "%", 99, detail=detail)]


async def _placement() -> list[Row]:
    async with Crowd() as crowd:
        result = await try_placement(crowd, 200)
    detail = f"{result.moves} moves; none in the {QUIET_S:.0f} s that follow" if result.is_still else "still moving"
    return [
        Row("throughput of 200 volunteers on 80 layers, of the bound", 100 * result.share_of_bound, "%", 90),
        Row("the last move, after the last arrival", result.last_move_s, "s", at_most=3600, detail=detail),
    ]


async def _attack() -> list[Row]:
    async with Crowd() as crowd:
        await grow(crowd, 500)
        crowd.corrupt(crowd.net.rng.sample(crowd.alive, 100))
        result = await try_lookups(crowd, LOOKUPS)
    name, detail = (
        "lookups that succeed with 100 of 500 hostile",
        f"{result.queries:.1f} queries each; median {result.seconds:.2f} s",
    )
    return [Row(name, 100 * result.found_share, "%", 99, detail=detail)]


def run(trial: str) -> Iterator[Row]:
    usual = gc.get_threshold()
    gc.set_threshold(100_000, 20, 20)  # with a million live objects, the usual pace of collecting doubles the time
    try:
        yield from run_in_virtual_time({"lookups": _lookups, "placement": _placement, "attack": _attack}[trial]())
    finally:
        gc.set_threshold(*usual)
