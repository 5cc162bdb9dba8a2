"""Each limit holds a greedy peer, and spares everyone else."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest

from layerswarm.client import LocalError
from layerswarm.common.errors import PeerError
from layerswarm.dht.records import RecordStore, sign
from layerswarm.dht.table import PEERS_PER_SUBNET, K, Table
from layerswarm.node.serving.early_messages import EarlyMessages
from layerswarm.node.serving.preemption import Tenant, choose_who_yields
from layerswarm.node.serving.scheduler import Demand, plan_batch, share_out
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keystore import client_identity
from layerswarm.protocol.limits import BURST_S, Limits, origin_of, subnet_of
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.peers import Peers
from layerswarm.protocol.transport.websocket import WebSocketNetwork
from layerswarm.sim_net.memory import MemoryNet
from layerswarm.sim_net.virtual import VirtualSwarm
from support.room import memory_for
from support.swarms import SAMPLED, collect, now, some_ids, until, virtual


async def call(swarm, node, origin=None, identity=None):
    machine = swarm.net.add_machine(identity=identity)
    machine.origin = origin or machine.origin
    peers = Peers(machine.host.identity, machine)
    swarm._cleanup.push_async_callback(peers.close)
    link = await peers.dial(node.address)
    await asyncio.sleep(0.05)
    return link, peers


async def squat(swarm, node, count, tokens):
    link, peers = await call(swarm, node)
    fingerprint, me = node.node.describe().offer.fingerprint, peers.peer_id
    for number in range(count):
        key = m.HopKey(me, number.to_bytes(16), 0, 6)
        link.send(m.Open(key, 0, fingerprint, "generate", (7,) * tokens, me, None, tokens - 1, age_s=1e9))
    await asyncio.sleep(1)


@virtual
async def test_links_are_limited_by_peer_by_address_and_in_all(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node(settings={"limits": Limits(links=6, links_per_address=4, links_per_peer=2)})
        identity = swarm.net.add_machine().host.identity

        async def open_links(count, **caller):
            return [(await call(swarm, node, **caller))[0] for _ in range(count)]

        def are_open(links):
            return [link.failure is None for link in links]

        assert are_open(await open_links(3, identity=identity)) == [False, True, True]
        assert are_open(crowd := await open_links(5, origin="crowd")) == [True] * 4 + [False]
        assert (are_open(await open_links(1)), sum(are_open(crowd))) == ([True], 3)


@virtual
async def test_a_peer_that_asks_too_fast_is_slowed_and_no_other(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node(settings={"limits": Limits(requests_per_second=10)})
        (greedy, _), (modest, _) = await call(swarm, node, "lab"), await call(swarm, node, "lab")
        began = now()
        asking = asyncio.gather(*(greedy.request(m.Describe(), m.Description, 60) for _ in range(300)))
        await asyncio.sleep(5)
        await modest.request(m.Describe(), m.Description, 0.01)
        await asking
        assert now() - began == pytest.approx(300 / 10 - BURST_S, abs=1)


@virtual
async def test_a_peer_that_fills_the_buffers_is_dropped(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node(settings={"limits": Limits(buffer_megabytes=5)})
        links = [(await call(swarm, node))[0] for _ in range(2)]
        for pipe, size in zip(node.machine.pipes, (4e6, 3e6), strict=True):
            pipe.buffered_bytes = size
        await until(lambda: links[0].failure, 2)
        assert links[1].failure is None


@pytest.mark.parametrize(("count", "tokens", "wait"), [(50, 60, 1), (1, 500, 40)], ids=["many", "one giant"])
@virtual
async def test_a_client_that_fills_the_cache_gives_way_whatever_age_it_claims(tiny, home, count, tokens, wait):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6), memory_bytes=memory_for(tiny, home, (0, 6), 512), idle_timeout_s=999)
        await squat(swarm, node, count, tokens)
        assert node.node.describe().offer.free_cache_bytes == 0
        stream = (await swarm.add_client(wait=wait)).generate(some_ids(40), max_tokens=60, **SAMPLED)
        await stream
        await squat(swarm, node, count, tokens)
        assert (len(await collect(stream)), stream.failovers) == (60, 0)


@virtual
async def test_sessions_are_limited_by_client_and_shared_at_the_nodes_limit(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6), settings={"limits": Limits(sessions=8, sessions_per_client=6)})
        await squat(swarm, node, 20, 1)
        assert node.node.describe().sessions == 6
        await squat(swarm, node, 20, 1)
        assert list(Counter(each.key.client for each in node.node._service._shard.table).values()) == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("secret", [None, b"s" * 32], ids=["open", "private"])
@virtual
async def test_a_lab_behind_one_address_with_a_busy_gateway_trips_no_limit(tiny, home, secret, tmp_path):
    options = {"audit": 0, "wait": 0}
    if secret:
        (file := tmp_path / "key").write_text(f"layerswarm-secret-1:{secret.hex()}")
        options["secret_file"] = file
    async with VirtualSwarm(tiny, home) as swarm:
        machines = [swarm.net.add_machine() for _ in range(30)]
        for machine in machines:
            machine.origin = "lab"
        for layers, machine in zip([(0, 3), (3, 6), *[None] * 22], machines, strict=False):
            await swarm.add_node(layers, machine=machine, settings={"secret": secret}, memory_bytes=10**9)
        tolls = []
        for link in (link for node in swarm.nodes for link in node.node._peers.all_links()):
            link.toll = lambda *message, toll=link.toll: tolls.append(toll(*message)) or tolls[-1]
        clients = [await swarm.add_client(machine, **options) for machine in machines[24:]]
        streams = [client.generate([5], max_tokens=6, **SAMPLED) for client in [*clients, *[clients[0]] * 127]]
        began = now()
        assert {len(tokens) for tokens in await asyncio.gather(*map(collect, streams))} == {6}
        assert (sum(stream.failovers for stream in streams), now() - began < 5, set(tolls)) == (0, True, {0})


def test_a_greedy_client_gets_no_more_of_a_batch_than_costs_little():
    modest = Demand(1, True, 1, 10.0, 0.01, "modest")
    greedy = [Demand(200, number % 2, 1000, 0.0, 0.01, "greedy") for number in range(100)]
    plan = plan_batch(share_out([*greedy, modest], 3), 96)
    assert (plan.pop(100), sum(plan.values())) == (1, 3)
    assert share_out(greedy, 3) == greedy
    gateways = [replace(modest, client=name) for name in 16 * "ab"]
    assert len(plan_batch(share_out(gateways, 3), 96)) == 32


@virtual
async def test_a_new_prompt_does_not_wait_behind_another_clients_many(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6), compute_s=0.2, memory_bytes=10**9, idle_timeout_s=999)
        await squat(swarm, node, 200, 300)
        client, began = await swarm.add_client(), now()
        await client.generate([5, 6, 7])
        assert now() - began < 1


def test_equal_clients_never_displace_each_other_with_a_new_stream():
    others = [Tenant(name, 10, 0, 0) for name in "abcd"]
    assert choose_who_yields(others, Tenant("e", 10, 5, 5), 40, is_running=False, among_strangers=True) is None
    assert choose_who_yields(others, Tenant("e", 40, -1e9, 5), 40, is_running=True, among_strangers=True) is None
    assert len(choose_who_yields(others, Tenant("e", 40, -1, 5), 40, is_running=True, among_strangers=False)) == 4


def test_early_steps_of_one_sender_cannot_crowd_out_anothers():
    early, tensor = EarlyMessages(), m.Tensor("bf16", (1, 1 << 19), bytes(1 << 20))
    for number, sender in enumerate([*["greedy"] * 30, "modest"]):
        key = m.HopKey("a" * 64, number.to_bytes(16), 1, 2)
        early.hold(m.Contact(sender, ()), m.Step(key, 0, 0, (1,), tensor), 0)
    assert len(early.take(key)) == 1


def test_the_runner_ups_of_early_steps_count_towards_their_limit():
    early = EarlyMessages()
    key = m.HopKey("a" * 64, bytes(16), 1, 2)
    runner_up = m.RunnerUp(0, 1, m.Tensor("bf16", (1, 1 << 19), bytes(1 << 20)))
    for _ in range(30):
        early.hold(m.Contact("sender", ()), m.Step(key, 0, 0, (1,), runner_ups=(runner_up,)), 0)
    assert len(early.take(key)) == 15


@virtual
async def test_records_are_limited_by_signer_and_by_address_and_large_ones_count_for_more():
    store, net = RecordStore(places_per_origin=20), MemoryNet()
    one, other = (net.add_machine().host.identity for _ in range(2))

    def stored(signer, origin, value=b"x", first=0):
        return sum(store.put(sign(signer, f"{key:064x}", 1, value), 0, origin) for key in range(first, first + 30))

    assert [stored(one, "a"), stored(other, "a"), stored(other, "b", bytes(8000), 30)] == [16, 4, 5]


@virtual
async def test_a_relay_limits_guests_by_address(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        relay = await swarm.add_node(settings={"limits": Limits(guests_per_address=1)})
        first, second, third = [(await call(swarm, relay, origin))[0] for origin in "aab"]
        for link in (first, first, third):
            await link.request(m.Reserve(), m.Reserved)
        with pytest.raises(PeerError, match="full"):
            await second.request(m.Reserve(), m.Reserved)


def test_a_subnet_fills_a_bucket_only_while_no_other_wants_it():
    table, rng = Table("0" * 64), random.Random(0)

    def meet(subnet):
        table.see(m.Contact(f"f{rng.getrandbits(252):063x}", (subnet,)), subnet)

    def places():
        return Counter(contact.addresses[0] for contact in table.closest("0" * 64, 99))

    for _ in range(100):
        meet("crowd")
    assert places() == {"crowd": K}
    for number in range(100):
        meet(f"home {number}")
        meet("crowd")
    assert (places()["crowd"], places().total()) == (PEERS_PER_SUBNET, K)


def test_an_ipv6_host_counts_as_one_address():
    assert origin_of("2001:db8::1") == origin_of("2001:db8::ffff:2") != origin_of("2001:db8:0:1::1")
    assert (origin_of("::ffff:1.2.3.4"), subnet_of("1.2.3.4")) == ("1.2.3.4", "1.2.3.0")


async def test_callers_that_never_finish_are_limited_oldest_first_and_by_rate(tmp_path):
    network = WebSocketNetwork(client_identity(tmp_path))
    network.limits = Limits(handshakes_per_address=3, connects_per_second=1)
    address = Address("127.0.0.1", await network.listen("127.0.0.1", 0, None))
    callers = [await asyncio.open_connection(address.host, address.port) for _ in range(30)]

    def waiting():
        return [number for number, (reader, _) in enumerate(callers) if not reader.at_eof() and not reader.exception()]

    await until(lambda: len(waiting()) <= 3)
    assert 0 < min(waiting()) < 20
    for _, writer in callers:
        writer.close()
    await network.close()


@pytest.mark.parametrize(
    ("typed", "complaint"), [("link=3", "Did you mean links"), ("links=0", "from 1"), ("links", "=N")]
)
def test_a_mistyped_limit_is_explained(typed, complaint):
    assert Limits().changed([" Links_per_peer = 3 "]).links_per_peer == 3
    with pytest.raises(LocalError, match=complaint):
        Limits().changed([typed])
