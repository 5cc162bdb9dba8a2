"""Liars among honest nodes, on the in-memory network."""

import asyncio
import json
from typing import get_args

import pytest
from msgspec.structs import replace

from layerswarm.client import AuditError, NoRouteError
from layerswarm.protocol import codec, seals
from layerswarm.protocol import messages as m
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.testing.audits import ALMOST_ALL, Tally, try_audits
from layerswarm.sim_net.testing.liars import Lie, corrupt
from layerswarm.sim_net.virtual import VirtualSwarm
from support import checkpoints
from support.cases import quick_first
from support.room import memory_for
from support.swarms import SAMPLED, alone, collect, some_ids, take, until, virtual

HALVES = [(0, 3), (3, 6)]
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 4}


def ask(client, **options):
    return client.generate(some_ids(70), **{"max_tokens": 40} | (options or SAMPLED))


def reference(tiny, home, **options):
    return alone(tiny, home, lambda client: collect(ask(client, **options)))


@pytest.fixture(scope="module")
def expected(tiny, home):
    """The answer of one undisturbed node."""
    return run_in_virtual_time(reference(tiny, home))


async def halves(swarm, spare_copies=2, **spare):
    route = [await swarm.add_node(layers) for layers in HALVES]
    return route, [await swarm.add_node(layers, compute_s=0.04, **spare) for layers in spare_copies * HALVES]


def barred(client, swarm):
    return [node for node in swarm.nodes if client.is_barred(node.peer_id)]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return checkpoints.save(checkpoints.random_model(seed=1).bfloat16(), tmp_path_factory.mktemp("other"))


@pytest.mark.slow
@pytest.mark.parametrize("lie", get_args(Lie))
@virtual
async def test_each_lie_is_caught_at_each_hop_and_with_audit_1_never_reaches_the_reader(tiny, other, home, lie):
    assert await try_audits(tiny, other, home, lie, 6) == Tally(caught=6, blamed=0, exact=3, right=3)


@pytest.mark.slow
@virtual
async def test_honest_nodes_are_audited_exactly_and_never_blamed(tiny, home):
    assert await try_audits(tiny, tiny, home, None, 6) == Tally(caught=0, blamed=0, exact=6, right=6)


@pytest.mark.parametrize(
    ("liar", "options"),
    [
        pytest.param(0, SAMPLED, id="plain"),
        pytest.param(1, SAMPLED | {"frequency_penalty": 1, "top_logprobs": 3}, id="penalties"),
        pytest.param(1, {"json_schema": SCHEMA, "seed": 1}, id="grammar", marks=pytest.mark.slow),
    ],
)
@virtual
async def test_a_node_that_turns_liar_is_replaced_in_mid_stream(tiny, home, liar, options):
    expected = await reference(tiny, home, **options)
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await halves(swarm)
        client = await swarm.add_client(audit=1)
        stream = ask(client, **options)
        await until(lambda: route[1].node.describe().tokens_computed > 72)
        corrupt(route[liar].node.engine, "adds 1 % noise", tiny, home)
        assert await collect(stream) == expected
        assert (stream.audited, stream.failovers, barred(client, swarm)) == ("exact", 1, [route[liar]])
        assert "json_schema" not in options or len(json.loads(stream.text)) == 4


@virtual
async def test_a_lying_verifier_is_outvoted_and_the_answer_goes_on(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        await halves(swarm)
        corrupt((verifier := await swarm.add_node((0, 3), compute_s=0.02)).node.engine, "skips a layer", tiny, home)
        client = await swarm.add_client(audit=ALMOST_ALL)
        assert await collect(stream := ask(client)) == expected
        assert (stream.audited, stream.failovers, barred(client, swarm)) == ("exact", 0, [verifier])


@pytest.mark.slow
@virtual
async def test_two_liars_that_differ_are_both_caught(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await halves(swarm)
        verifier = await swarm.add_node((0, 3), compute_s=0.02)
        corrupt(route[0].node.engine, "adds 1 % noise", tiny, home)
        corrupt(verifier.node.engine, "skips a layer", tiny, home)
        client = await swarm.add_client(audit=1)
        assert (await collect(ask(client)), barred(client, swarm)) == (expected, [route[0], verifier])


@pytest.mark.slow
@virtual
async def test_an_audited_hop_gets_the_same_messages_as_any_other(tiny, home):
    async def heard(audit):
        async with VirtualSwarm(tiny, home) as swarm:
            route, _ = await halves(swarm)
            client, messages = await swarm.add_client(audit=audit), []

            def listen(_sender, receiver, payload):
                message = codec.decode(payload).message
                if receiver in (node.machine for node in route) and isinstance(message, m.HopMessage):
                    messages.append(message)
                return payload

            swarm.net.tamper = listen
            await collect(stream := ask(client))
            await asyncio.sleep(1)
            return messages, stream.audited

    (plain, plain_grade), (audited, grade) = await heard(0), await heard(ALMOST_ALL)
    assert (audited, plain_grade, grade) == (plain, "none", "exact")


@virtual
async def test_without_a_second_node_only_audit_1_refuses_to_answer(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await halves(swarm, 0)
        stream = ask(await swarm.add_client(audit=ALMOST_ALL))
        assert (len(await collect(stream)), stream.audited) == (40, "none")
        with pytest.raises(NoRouteError, match=r"cannot be checked.*layers 0:3, 3:6") as raised:
            await anext(ask(await swarm.add_client(audit=1)))
        assert raised.value.missing == HALVES


@virtual
async def test_a_disagreement_without_a_third_node_blames_nobody(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await halves(swarm, 1)
        corrupt(route[1].node.engine, "adds 1 % noise", tiny, home)
        client = await swarm.add_client(audit=1)
        with pytest.raises(AuditError, match="disagree, and no third"):
            await anext(ask(client))
        await collect(stream := ask(other := await swarm.add_client(audit=ALMOST_ALL)))
        assert (stream.audited, barred(client, swarm), barred(other, swarm)) == ("disputed", [], [])


@pytest.mark.slow
@virtual
async def test_a_verifier_that_runs_other_ids_gets_no_honest_node_blamed(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        await halves(swarm)
        liar = await swarm.add_node((0, 3), compute_s=0.02)
        traffic = liar.node._service._shard._sessions._forwarder
        take_step = traffic.take_step
        traffic.take_step = lambda seat, step, by: take_step(seat, replace(step, ids=(9,) * len(step.ids)), by)
        client = await swarm.add_client(audit=1)
        assert (await collect(ask(client)), barred(client, swarm)) == (expected, [])
        assert liar.node.describe().tokens_computed > 70


@virtual
async def test_of_two_nodes_that_verify_one_hop_only_the_liar_is_blamed(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6), compute_s=0.001)
        (liar, _), _ = await halves(swarm, 1)
        corrupt(liar.node.engine, "skips a layer", tiny, home)
        client = await swarm.add_client(audit=ALMOST_ALL)
        await collect(stream := ask(client))
        assert (stream.audited, barred(client, swarm)) == ("exact", [liar])


@virtual
async def test_audit_1_passes_over_a_faster_node_that_has_no_exact_verifier(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        await halves(swarm, 1)
        await swarm.add_node((0, 6), precision="int8", compute_s=0.001)
        assert (await collect(stream := ask(await swarm.add_client(audit=1))), stream.audited) == (expected, "exact")


@pytest.mark.slow
@pytest.mark.parametrize("clients", [1, 3])
@virtual
async def test_checked_streams_that_each_need_all_the_room_take_turns(tiny, home, expected, clients):
    async with VirtualSwarm(tiny, home) as swarm:
        for _ in range(2):
            await swarm.add_node((0, 6), memory_bytes=memory_for(tiny, home, (0, 6), 128))
        askers = [await swarm.add_client(audit=1, wait=60) for _ in range(clients)]
        assert await asyncio.gather(*(collect(ask(askers[n % clients])) for n in range(3))) == [expected] * 3


@pytest.mark.parametrize(("audit", "wire"), quick_first([(ALMOST_ALL, "int8"), (1, "bf16"), (1, "int8")]))
@virtual
async def test_a_failover_to_other_numbers_blames_nobody_and_is_audited_roughly(tiny, home, audit, wire):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await halves(swarm, 1, precision="int8")
        await swarm.add_node((0, 6), precision="int4", compute_s=0.3)
        client = await swarm.add_client(audit=audit, wire=wire)
        stream = ask(client)
        await take(stream, 5)
        route[0].kill()
        assert (len(await collect(stream)), stream.failovers) == (35, 1)
        assert (stream.audited, barred(client, swarm)) == ("rough", [])


@pytest.mark.parametrize("audit", quick_first([ALMOST_ALL, 1]))
@virtual
async def test_a_rough_audit_catches_a_gross_lie_and_only_doubts_the_node(tiny, home, audit):
    async with VirtualSwarm(tiny, home) as swarm:
        corrupt((liar := await swarm.add_node((0, 6))).node.engine, "picks other tokens", tiny, home)
        for _ in range(2):
            await swarm.add_node((0, 6), backend="torch", compute_s=0.04)
        client = await swarm.add_client(audit=audit)
        with pytest.raises(AuditError, match=f"{liar.peer_id[:8]}.*avoided for a day"):
            await collect(ask(client))
        assert (await ask(client)).route[0].peer_id != liar.peer_id


@virtual
async def test_what_a_liar_left_in_its_successors_cache_does_not_outlive_it(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await halves(swarm, 1)
        corrupt(route[0].node.engine, "adds 1 % noise", tiny, home)
        client = await swarm.add_client(audit=0)
        stream = ask(client)
        tokens = await take(stream, 5)
        route[0].kill()
        tokens += await collect(stream)
        scores = await client.score(some_ids(70) + [token.id for token in tokens])
        assert [token.logprob for token in tokens[-20:]] == scores[-20:]


@virtual
async def test_a_node_that_forges_its_predecessors_seal_is_blamed_itself(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await halves(swarm)

        def frame(sender, _receiver, payload):
            if sender is route[1].machine and isinstance(results := codec.decode(payload).message, m.Results):
                return codec.encode(replace(results, seals=tuple(bytes(32) + chain[32:] for chain in results.seals)))
            return payload

        swarm.net.tamper, client = frame, await swarm.add_client(audit=1)
        assert (await collect(ask(client)), barred(client, swarm)) == (expected, [route[1]])


@pytest.mark.parametrize("deed", quick_first(["sends other activations than it seals", "accuses every predecessor"]))
@virtual
async def test_a_dispute_between_neighbours_parts_them_and_blames_neither(tiny, home, expected, deed):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await halves(swarm)

        culprit = route[deed.startswith("accuses")].machine

        def tamper(sender, _receiver, payload):
            match codec.decode(payload).message if sender is culprit else None:
                case m.Step(activations=m.Tensor() as tensor) as step:
                    return codec.encode(replace(step, activations=replace(tensor, values=bytes(len(tensor.values)))))
                case m.Progress() as progress if deed.startswith("accuses"):
                    return codec.encode(m.Failed(progress.key, progress.epoch, "input", "sent rubbish"))
            return payload

        swarm.net.tamper, client = tamper, await swarm.add_client(audit=0)
        assert (await collect(stream := ask(client)), barred(client, swarm)) == (expected, [])
        assert stream.failovers


@virtual
async def test_a_signed_chain_with_a_bad_seal_in_it_is_the_fault_of_the_next_hop(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        identities = [swarm.net.add_machine().host.identity for _ in range(3)]
    signers = [(identity.public_key, b"terms") for identity in identities]

    def chain_with(bad_hop):
        chain = b""
        for hop, identity in enumerate(identities):
            chain = seals.add_seal(chain, identity, b"terms", b"other ids" if hop == bad_hop else b"ids", bytes(32))
        return chain

    assert [seals.find_forger(chain_with(bad), signers, b"ids") for bad in (None, 0, 1, 2)] == [None, 1, 2, 2]


@pytest.mark.slow
@virtual
async def test_a_stop_string_ends_a_checked_answer(tiny, home, expected):
    text = "".join(token.text for token in expected)
    stop = next(each for each in text[10:] if each.isascii())
    stopped = await reference(tiny, home, **SAMPLED, stop=stop)
    async with VirtualSwarm(tiny, home) as swarm:
        await halves(swarm)
        for audit in (1, ALMOST_ALL):
            stream = ask(await swarm.add_client(audit=audit), **SAMPLED, stop=stop)
            assert (await collect(stream), stream.finish_reason, stream.audited) == (stopped, "stop", "exact")
        await until(lambda: not any(node.node.describe().sessions for node in swarm.nodes), 2)
