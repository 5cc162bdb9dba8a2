"""A hop converts and hashes each activation once, and its seals are still those that a verifier makes."""

from collections import Counter

import pytest

from layerswarm.node.serving import hop, sealer
from layerswarm.protocol import tensors
from layerswarm.sim_net.virtual import VirtualSwarm
from support.swarms import SAMPLED, collect, some_ids, virtual

HALVES = [(0, 3), (3, 6)]


@pytest.fixture
def rows(monkeypatch):
    """Counts the rows that nodes hash, quantise, and convert from bf16."""
    counts = Counter()

    def count(module, name, label, size):
        function = getattr(module, name)

        def counted(*arguments):
            counts[label] += size(*arguments)
            return function(*arguments)

        monkeypatch.setattr(module, name, counted)

    for module in (hop, sealer):
        count(module, "running_hashes", "hashed", lambda _before, ids, _rows: len(ids))
    count(tensors, "_to_levels", "quantised", len)
    count(tensors, "from_bf16", "converted", lambda bits: bits.size // 96)
    return counts


@pytest.mark.parametrize(
    ("wire", "work"), [("bf16", {"hashed": 4, "converted": 1}), ("int8", {"hashed": 4, "quantised": 1})]
)
@virtual
async def test_two_hops_hash_each_input_and_output_once(tiny, home, rows, wire, work):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in HALVES:
            await swarm.add_node(layers)
        client = await swarm.add_client(wire=wire)
        rows.clear()
        await collect(client.generate(some_ids(100), max_tokens=21, **SAMPLED))
        assert {label: rows[label] / 120 for label in work} == work


@virtual
async def test_a_prefix_hit_hashes_no_output_again(tiny, home, rows):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in HALVES:
            await swarm.add_node(layers)
        client = await swarm.add_client()
        await collect(client.generate(some_ids(100), max_tokens=1))
        rows.clear()
        await collect(client.generate(some_ids(110), max_tokens=1))
        assert rows["hashed"] == 2 * 110 + 2 * 10


@pytest.mark.parametrize("wires", [("bf16", "int8"), ("int8", "int8")], ids=" then ".join)
@virtual
async def test_hashes_kept_with_a_prefix_pass_an_exact_audit_on_any_wire(tiny, home, wires):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in HALVES:
            await swarm.add_node(layers)
        identity = swarm.net.add_machine().host.identity
        first = await swarm.add_client(swarm.net.add_machine(identity=identity), wire=wires[0])
        await collect(first.generate(some_ids(100), max_tokens=1))
        for layers in HALVES:
            await swarm.add_node(layers, compute_s=0.05)
        second = await swarm.add_client(swarm.net.add_machine(identity=identity), wire=wires[1], audit=1)
        await collect(stream := second.generate(some_ids(110), max_tokens=3, **SAMPLED))
        assert (stream.audited, stream.failovers, swarm.nodes[0].node.describe().tokens_computed) == ("exact", 0, 112)
