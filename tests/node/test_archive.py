"""What a node keeps of the outputs that it has sealed, and for how long."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerswarm.node.archive import archive as archive_module
from layerswarm.node.archive import ledger as ledger_module
from layerswarm.node.archive.archive import Archive
from layerswarm.node.archive.ledger import Ledger
from layerswarm.protocol import messages as m
from layerswarm.protocol.seals import running_hashes
from layerswarm.sim_net.virtual import VirtualSwarm
from support.hostile import seeded
from support.room import memory_for
from support.swarms import SAMPLED, collect, some_ids, take, until, virtual


def seal(ledger, ids, rows, epoch=0):
    """Return the digest of the last row."""
    digests = running_hashes((), ids, rows)
    ledger.follow(epoch, ids, digests, rows)
    return digests[-1]


@seeded(60)
@given(st.lists(st.tuples(st.integers(0, 6), st.lists(st.integers(0, 1), min_size=1, max_size=4)), min_size=1))
def test_every_version_stays_readable_until_its_ids_are_settled_as_wrong(changes):
    ledger = Ledger("bf16")
    ids = []
    rows = []
    versions = []
    for number, (position, tokens) in enumerate(changes):
        ledger.drop_from(position)
        ids = ids[:position] + tokens
        rows = rows[:position] + [number.to_bytes(2)] * len(tokens)
        versions.append((ids, rows, seal(ledger, ids, rows)))
    for _, held, digest in versions:
        assert ledger.read(len(held) - 1, digest, range(len(held))) == held
        assert ledger.read(len(held) - 1, digest, range(1, len(held) - 1)) == held[1:-1]
        assert ledger.read(len(held) - 1, digest, range(len(held) + 1)) is None
    ledger.settle(len(ids), versions[-1][2])
    for tokens, held, digest in versions:
        if tokens == ids[: len(tokens)]:
            assert ledger.read(len(held) - 1, digest, range(len(held))) == held


@virtual
async def test_one_client_can_neither_read_nor_push_out_anothers_outputs_and_they_expire():
    handlers = {}
    archive = Archive(SimpleNamespace(handle=handlers.__setitem__))
    archive.fit_to(100_000)

    def finish(client, number):
        key = m.HopKey(client * 64, bytes([number]) * 16, 0, 1)
        digest = seal(archive.open(key, "bf16"), [5], [b"ab"])
        archive.close(key)
        return m.ReadOutputs(key, 0, digest, 0, 1)

    def is_read(client, request):
        return isinstance(handlers[m.ReadOutputs](SimpleNamespace(peer_id=client * 64), request), m.Outputs)

    ours = finish("a", 0)
    theirs = [finish("b", number) for number in range(20)]
    await asyncio.sleep(m.KEEP_OUTPUTS_S - 1)
    assert (is_read("a", ours), is_read("b", ours), is_read("b", theirs[0])) == (True, False, False)
    await asyncio.sleep(2)
    assert (is_read("a", ours), is_read("b", theirs[-1])) == (True, False)


@virtual
async def test_the_archives_size_follows_its_ledgers_and_leaves_out_forgotten_ones():
    archive = Archive(SimpleNamespace(handle=lambda *_: None))
    archive.fit_to(70_000)
    keys = [m.HopKey(client * 64, bytes(16), 0, 1) for client in "ab"]
    rng = random.Random(0)
    ledgers = {key: archive.open(key, "bf16") for key in keys}
    sizes = set()
    for _ in range(300):
        key = rng.choice(keys)
        ids = [rng.randrange(2) for _ in range(3)]
        ledgers[key].drop_from(0)
        digest = seal(ledgers[key], ids, [b"ab"] * 3)
        match rng.randrange(5):
            case 0:
                ledgers[key] = archive.open(key, "bf16")
            case 1:
                ledgers[key].settle(3, digest)
            case 2:
                archive.close(key)
            case 3:
                archive.forget(key)
            case _:
                archive.trim()
                assert archive.size_bytes <= 70_000
        assert archive.size_bytes == sum(ledger.dropped_bytes for ledger in filter(None, map(archive.get, keys)))
        sizes.add(archive.size_bytes)
    assert len(sizes) > 4


@pytest.mark.parametrize("fits_the_reserve", [False, True])
@virtual
async def test_outputs_beyond_the_reserve_push_out_prefixes_and_give_way_to_streams(
    tiny, home, monkeypatch, fits_the_reserve
):
    if not fits_the_reserve:
        monkeypatch.setattr(archive_module, "RESERVED_BYTES", 0)
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6), memory_bytes=memory_for(tiny, home, (0, 6), 256))
        archive = node.node._service._slot._archive
        table = node.node._service._shard.table
        client = await swarm.add_client(audit=0, draft=None)
        await collect(client.generate(some_ids(180), max_tokens=2, **SAMPLED))
        await until(lambda: table.prefixes.size_bytes)

        key = m.HopKey("a" * 64, bytes(16), 0, 6)
        seal(archive.open(key, "bf16"), [5], [bytes(table.capacity_bytes // 2)])
        archive.close(key)
        table.trim()
        assert (archive.get(key) is not None, table.prefixes.size_bytes > 0) == (True, fits_the_reserve)

        await collect(client.generate(some_ids(240, 1), max_tokens=2, **SAMPLED))
        assert (archive.get(key) is not None) == fits_the_reserve


@virtual
async def test_wrong_drafts_and_streams_that_are_not_audited_leave_nothing_behind(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6))
        archive = node.node._service._slot._archive
        stream = (await swarm.add_client(audit=0)).generate(some_ids(9), max_tokens=12, **SAMPLED)
        await take(stream, 2)
        ((key, ledger),) = archive._ledgers.items()
        wrong = [*ledger._ids[:-1], 1]
        sealed = (list(ledger._ids), list(ledger._rows))
        ledger.drop_from(len(wrong) - 1)
        seal(ledger, wrong, sealed[1])
        ledger.drop_from(len(wrong) - 1)
        seal(ledger, *sealed)
        before = ledger.dropped_bytes
        await until(lambda: ledger.dropped_bytes == before // 2)
        await collect(stream)
        await until(lambda: archive.get(key) is None, 1)


@virtual
async def test_a_hop_whose_outputs_are_replaced_too_often_starts_a_new_epoch(tiny, home, monkeypatch):
    monkeypatch.setattr(ledger_module, "MAX_DROPPED_BYTES", 1000)
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6))
        client = await swarm.add_client(audit=0, draft=None)
        expected = await collect(client.generate(some_ids(9), max_tokens=12, **SAMPLED))
        stream = client.generate(some_ids(9), max_tokens=12, **SAMPLED)
        tokens = await take(stream, 2)
        (session,) = node.node._service._shard.table
        session.hop.rewind(3)
        await until(lambda: stream.failovers)
        assert (tokens + await collect(stream), stream.failovers) == (expected, 1)
