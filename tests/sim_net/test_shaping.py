import asyncio
import random
import threading
import time

import pytest

from layerswarm.client import Swarm
from layerswarm.sim_net import shaping
from layerswarm.sim_net.shaping import PortTable, Shape, ShapedSwarm, Wire
from support.swarms import SAMPLED, some_ids, until
from support.systems import lists_connections


def test_a_wire_delays_queues_jitters_and_stalls():
    wire, thin = Wire(random.Random(0)), Shape(delay_s=0.05, bytes_per_s=1000)
    assert [wire.arrival(thin, 500, now) for now in (0, 0.1, 5)] == pytest.approx([0.55, 1.05, 5.55])
    jitters = [wire.arrival(Shape(jitter_s=0.02), 1, now) - now for now in range(10, 60)]
    assert 0 < min(jitters) < 0.005 < 0.015 < max(jitters) < 0.02
    waits = [wire.arrival(Shape(stall_s=1, stall_every_s=10), 1, now / 10) - now / 10 for now in range(1000, 1100)]
    assert (sum(wait > 0 for wait in waits), max(waits) <= 1) == (10, True)


def test_dials_that_come_during_a_scan_of_the_ports_share_the_next_one(monkeypatch):
    scans = []
    may_end = threading.Event()

    def scan(nodes):
        scans.append(nodes)
        may_end.wait(60)
        return {}, {len(scans): None}

    async def dial(table):
        await table.refresh([])
        return next(iter(table.owners))

    async def dial_in_a_crowd():
        table = PortTable()
        first = asyncio.create_task(dial(table))
        await until(lambda: scans)
        later = asyncio.gather(*(dial(table) for _ in range(50)))
        await asyncio.sleep(0)
        may_end.set()
        return await first, await later

    monkeypatch.setattr(shaping, "_scan_ports", scan)
    assert asyncio.run(dial_in_a_crowd()) == (1, [2] * 50)


@pytest.mark.slow
@lists_connections
def test_real_processes_feel_the_shape_of_each_link_and_ride_out_a_stall(tiny, home):
    """Only lower bounds on time are checked, which a slow machine cannot break."""
    with ShapedSwarm(tiny, home / "cache") as local:
        first, last = local.start_all([(0, 3), (3, 6)])
        with Swarm(tiny, local.addresses, draft=None) as client:
            expected = list(client.generate(some_ids(20), max_tokens=10, **SAMPLED))
            local.shape(first, last, Shape(delay_s=0.03, bytes_per_s=100_000), both_ways=False)
            local.stall(None, last, 0.5)
            began = time.monotonic()
            assert list(client.generate(some_ids(20), max_tokens=10, **SAMPLED)) == expected
            assert time.monotonic() - began > 0.5 + 5 * 0.03
            local.sent_bytes.clear()
            began = time.monotonic()
            client.score(some_ids(500, seed=1))
            least_bytes = 0.6 * 500 * 96 * 2  # a link this thin compresses the activations
            assert time.monotonic() - began > least_bytes / 100_000
            assert local.sent_bytes[first, last] > least_bytes > 3 * local.sent_bytes[last, first]
