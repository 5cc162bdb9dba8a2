import asyncio
import itertools
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from layerswarm.common.errors import PeerError
from layerswarm.dht import records
from layerswarm.dht.kademlia import Dht
from layerswarm.dht.lookup import Lookup
from layerswarm.dht.lost import GIVE_UP_S, LostPeers
from layerswarm.dht.table import K, Table, distance
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keys import Identity
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.peers import Peers
from layerswarm.sim_net.memory import Machine, MemoryNet
from support.swarms import now, virtual

KEY = "5" * 64


@dataclass
class Peer:
    machine: Machine
    peers: Peers
    dht: Dht


@asynccontextmanager
async def dht_swarm(count):
    net, members = MemoryNet(), []

    async def add(listens=True, identity=None):
        machine = net.add_machine(delay_s=net.rng.uniform(0.001, 0.02), identity=identity)
        peers = Peers(machine.host.identity, machine)
        peer = Peer(machine, peers, Dht(peers, machine.host.rng))
        await peers.widen_reach([machine.ip])
        if listens:
            peers.addresses = (f"{machine.ip}:{await peers.listen(Address(machine.ip, 1))}",)
        if alive := [each for each in members if each.peers.addresses and not each.machine.is_dead]:
            await peer.dht.join([Address(net.rng.choice(alive).machine.ip, 1)])
        if listens:
            await peer.dht.refresh()
        members.append(peer)
        return peer

    try:
        yield [await add() for _ in range(count)], add
    finally:
        for peer in members:
            await peer.dht.close()
            await peer.peers.close()


@pytest.mark.slow
@virtual
async def test_records_lie_at_the_k_closest_peers_and_outlive_a_third_of_the_swarm():
    async with dht_swarm(60) as (peers, add):
        signer = peers[-1]
        assert await signer.dht.put(KEY, b"here") == K
        holders = [peer for peer in peers[:-1] if peer.dht._store.get(KEY, now())]
        closest = sorted(peers[:-1], key=lambda peer: distance(peer.peers.peer_id, KEY))[:K]
        assert {peer.peers.peer_id for peer in holders} == {peer.peers.peer_id for peer in closest}

        for peer in [signer, *peers[:20]]:  # the bootstrap peer among them
            peer.machine.kill()
        for _ in range(5):
            assert await (await add(listens=False)).dht.get(KEY) == {signer.peers.peer_id: b"here"}


@virtual
async def test_a_record_expires_and_can_be_replaced_or_withdrawn():
    async with dht_swarm(4) as ((one, two, three, reader), _):
        for peer, values in ((one, [b"old", b"new"]), (two, [b"old", b""])):
            for value in values:
                await peer.dht.put(KEY, value)
        await asyncio.sleep(records.TTL_S - 10)
        await three.dht.put(KEY, b"late")
        assert await reader.dht.get(KEY) == {one.peers.peer_id: b"new", three.peers.peer_id: b"late"}
        await asyncio.sleep(11)
        assert await reader.dht.get(KEY) == {three.peers.peer_id: b"late"}


@virtual
async def test_a_restarted_signer_outranks_its_old_record():
    async with dht_swarm(3) as ((old, reader, _), add):
        for _ in range(3):
            await old.dht.put(KEY, b"before")
        old.machine.kill()
        await (await add(identity=Identity(old.peers.identity.key, starts=1))).dht.put(KEY, b"after")
        assert await reader.dht.get(KEY) == {old.peers.peer_id: b"after"}


@virtual
async def test_clients_store_and_read_records_and_are_in_nobodys_table():
    async with dht_swarm(3) as (peers, add):
        writer = await add(listens=False)
        reader = await add(listens=False)
        await writer.dht.put(KEY, b"here")
        assert await reader.dht.get(KEY) == {writer.peers.peer_id: b"here"}
        assert [len(peer.dht.table) for peer in peers] == [2, 2, 2]


@virtual
async def test_a_far_holder_with_many_pages_is_read_to_its_end():
    async with dht_swarm(3) as (peers, _):
        count = 5 * m.RECORDS_PER_REPLY + 20
        for number in range(count):
            signer = Identity(Ed25519PrivateKey.from_private_bytes(number.to_bytes(32)))
            peers[1].dht._store.put(records.sign(signer, KEY, 1, b"here"), now())
        peers[1].machine.delay_s = 0.1
        assert len(await peers[0].dht.get(KEY)) == count


@virtual
async def test_forged_borrowed_and_replayed_records_are_not_stored():
    async with dht_swarm(3) as ((holder, signer, stranger), _):
        record = records.sign(signer.peers.identity, KEY, 5, b"mine").record

        async def store(sender, record):
            link = await sender.peers.dial(Address(holder.machine.ip, 1))
            return await link.request(m.Store(record), m.Stored)

        with pytest.raises(PeerError, match="only its signer"):
            await store(stranger, record)
        with pytest.raises(PeerError):
            await store(signer, replace(record, payload=record.payload.replace(b"mine", b"evil")))
        assert await holder.dht.get(KEY) == {}
        await store(signer, record)
        with pytest.raises(PeerError, match="stale"):
            await store(signer, record)


@virtual
async def test_a_lookup_does_not_wait_out_a_frozen_peer():
    async with dht_swarm(6) as (peers, _):
        await peers[0].dht.put(KEY, b"here")
        peers[1].machine.freeze()
        for limit_s in (1.0, 0.4):
            began = now()
            assert await peers[2].dht.get(KEY)
            assert now() - began < limit_s


def test_a_lookup_goes_on_when_a_late_answer_names_a_whole_nearer_neighbourhood():
    far, near = ([m.Contact(f"{first}{number:063x}", ()) for number in range(K)] for first in "f0")
    lookup = Lookup("0" * 64, "a" * 64, far)
    lookup.record_answer(lookup.next_queries()[0], [])  # the nearest that we know knows nobody nearer
    lookup.record_answer(lookup.next_queries()[-1], near)
    assert (lookup.next_queries(), lookup.is_waiting) == (near[:1], True)


def test_a_full_bucket_keeps_old_contacts_and_refills_from_its_reserve():
    table = Table("0" * 64)
    contacts = [m.Contact(f"f{number:063x}", ("10.0.0.1:1",)) for number in range(K + 1)]
    for contact in contacts:
        table.see(contact)
    assert table.closest("0" * 64, 99) == contacts[:K]
    table.drop(contacts[0])
    assert table.closest("0" * 64, 99) == contacts[1:]
    assert [target[0] >= "8" for target in table.refresh_targets(random.Random(0))] == [False, True]


def test_a_liar_that_fills_the_neighbourhood_with_accomplices_misleads_only_its_own_path():
    liar, honest, helper, holder = (m.Contact(first * 64, ()) for first in "cde1")
    accomplices = [m.Contact(f"{number + 1:064x}", ()) for number in range(K)]
    knows = {liar: accomplices, honest: [holder]} | dict.fromkeys(accomplices, accomplices)
    lookup, waiting, asked = Lookup("0" * 64, "a" * 64, [liar, honest, helper]), [], []
    while waiting := sorted(waiting + lookup.next_queries(), key=lambda contact: contact is honest):
        asked.append(waiting.pop(0))  # the honest peer answers last
        lookup.record_answer(asked[-1], knows.get(asked[-1], []))
    assert holder in asked


@pytest.mark.parametrize("silently", [False, True])
@virtual
async def test_peers_that_were_all_cut_off_from_each_other_meet_again_without_a_bootstrap_peer(silently):
    async with dht_swarm(3) as (peers, add):
        everyone, net = [*peers, await add(listens=False)], peers[0].machine.net
        for one, other in itertools.combinations(everyone, 2):
            net.cut(one.machine, other.machine, silently=silently, lasting=True)
        while any(len(peer.dht.table) for peer in everyone):
            await asyncio.gather(*(peer.dht.get(KEY) for peer in everyone))
        await asyncio.sleep(2 * GIVE_UP_S)
        net.partitions.clear()
        await peers[2].dht.put(KEY, b"back")
        assert await everyone[-1].dht.get(KEY) == {peers[2].peers.peer_id: b"back"}


@virtual
async def test_a_node_that_is_left_alone_does_not_wait_for_lost_peers():
    async with dht_swarm(2) as ((alone, gone), _):
        gone.machine.freeze()
        await alone.dht.get(KEY)
        began = now()
        await alone.dht.put(KEY, b"here")
        assert now() == began


def test_a_lost_peer_is_tried_ever_more_rarely_and_then_no_more():
    lost, contact = LostPeers(), m.Contact(KEY, ("10.0.0.1:1",))
    lost.add(contact, 0, has_answered=True)
    tries = [now for now in range(3600) if lost.take_due(now, is_alone=False)]
    assert tries[:3] == [1, 2, 3] and len(tries) < 25 and GIVE_UP_S / 2 < tries[-1] < GIVE_UP_S
    assert lost.take_due(3600, is_alone=True) == [contact]
    lost.discard(KEY)
    assert lost.take_due(3601, is_alone=True) == []


def test_contacts_that_never_answered_displace_no_lost_peer_and_are_given_up():
    lost, real = LostPeers(), m.Contact(KEY, ("10.0.0.1:1",))
    lost.add(real, 0, has_answered=True)
    for number in range(3 * K):
        lost.add(m.Contact(f"{number:064x}", ("10.0.0.2:1",)), 0, has_answered=False)
    assert len(lost.take_due(1, is_alone=True)) == K
    assert lost.take_due(1, is_alone=True) == lost.take_due(GIVE_UP_S, is_alone=True) == [real]
