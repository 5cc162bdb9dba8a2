"""Whom a client uses: its list of trusted nodes, and what it remembers."""

import logging
from pathlib import Path

import pytest

from layerswarm.client import LocalError, NoRouteError, Swarm
from layerswarm.client.discovery.reputation import HALF_LIFE_S, Standing, path_beside, read_standings
from layerswarm.client.discovery.trust import read_trust
from layerswarm.protocol import codec
from layerswarm.protocol.identity.keystore import client_identity
from layerswarm.protocol.messages import HopMessage
from layerswarm.sim_net.testing.liars import corrupt
from layerswarm.sim_net.virtual import VirtualSwarm
from support.swarms import SAMPLED, collect, error_of, run_command, take, virtual

ID = "ab" * 32


def ask(client):
    return client.generate([5, 6], max_tokens=30, **SAMPLED)


@pytest.mark.parametrize("audit", [0, 0.999, 1])
@virtual
async def test_an_unlisted_node_gets_nothing_even_in_failover_or_for_an_audit(tiny, home, audit):
    async with VirtualSwarm(tiny, home) as swarm:
        faster = await swarm.add_node((0, 6), compute_s=0.001)
        chosen, leaked = [await swarm.add_node((0, 6), compute_s=0.05) for _ in range(2)], []

        def listen(_sender, receiver, payload):
            if receiver is faster.machine and isinstance(codec.decode(payload).message, HopMessage):
                leaked.append(payload)
            return payload

        swarm.net.tamper = listen
        stream = ask(await swarm.add_client(trust=[node.peer_id for node in chosen], audit=audit))
        await take(stream, 3)
        for node in chosen:
            node.kill()
        with pytest.raises(NoRouteError, match="layers 0:6"):
            await collect(stream)
        with pytest.raises(NoRouteError, match=f"{faster.peer_id[:8]} is not on the list"):
            await ask(await swarm.add_client(trust=[]))
        assert not leaked


@pytest.mark.slow
def test_a_prompt_is_in_no_log_record_or_file_and_the_help_says_who_sees_it(tiny, local, tmp_path):
    nodes, marker = [local.start((0, 6), {"LAYERSWARM_VERBOSE": "1"}) for _ in range(2)], "zebra-marker-7731"
    with Swarm(tiny, local.addresses, trust=[node.address for node in nodes], audit=1, home=tmp_path) as swarm:
        assert len(list(stream := swarm.generate(marker, max_tokens=5, ignore_eos=True))) == 5
        assert stream.audited == "exact"
    assert marker not in run_command("status", "--json", "--join", local.addresses[0]).stdout
    assert [node.stop() for node in nodes] == [0, 0]
    files = [path for folder in (local.folder, tmp_path) for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 5
    assert not [path for path in files if marker.encode() in path.read_bytes()]
    for text in (run_command("chat", "--help").stdout, (Path(__file__).parents[2] / "README.md").read_text("utf-8")):
        assert "sees the prompt and the answer" in " ".join(text.split())


def test_trust_takes_ids_as_people_paste_them_and_refuses_short_ones():
    assert read_trust(ID) == read_trust([f" {ID.upper()}@10.0.0.1:7447\n"]) == read_trust(f"{ID}, {ID}") == {ID}
    for wrong in (ID[:8], "", [None], 7):
        with pytest.raises(LocalError, match="not a whole peer id"):
            read_trust(wrong)


@pytest.mark.slow
def test_a_lie_outlasts_the_run_until_it_is_pardoned(tiny, home, tmp_path, caplog):
    identity, seen = client_identity(tmp_path), []

    @virtual
    async def run(lies):
        async with VirtualSwarm(tiny, home) as swarm:
            liar, *_ = [await swarm.add_node((0, 6), compute_s=each) for each in (0.001, 0.05, 0.05)]
            if lies:
                corrupt(liar.node.engine, "skips a layer", tiny, home)
            stream = ask(await swarm.add_client(swarm.net.add_machine(identity=identity), audit=1))
            await collect(stream)
            seen.append((liar.peer_id, stream.route[0].peer_id == liar.peer_id, stream.failovers))

    run(lies=True)
    run(lies=False)
    liar = seen[0][0]
    assert f"{liar}  never used" in run_command("reputation", "--home", tmp_path).stdout
    assert "0 of the nodes" in error_of(run_command("reputation", "--home", tmp_path, "--pardon", "xyz"))
    assert run_command("reputation", "--home", tmp_path, "--pardon", liar[:8]).returncode == 0
    run(lies=False)
    assert [each[1:] for each in seen] == [(False, 1), (False, 0), (True, 0)]
    assert [record.levelno for record in caplog.records if "wrong results" in record.message] == [logging.WARNING]


@virtual
async def test_a_node_that_failed_or_hides_its_slowness_is_remembered(tiny, home, tmp_path):
    identity = client_identity(tmp_path)
    async with VirtualSwarm(tiny, home) as swarm:
        dying, boasting = await swarm.add_node((0, 6), compute_s=0.001), await swarm.add_node((0, 6), compute_s=0.005)
        honest = await swarm.add_node((0, 6), compute_s=0.02)
        boasting.machine.compute_s, worker = 0.4, boasting.node._service._shard.worker
        finish = worker._finish
        worker._finish = lambda seat, *rest: (finish(seat, *rest), setattr(seat.timing, "token_s", 0.005))
        client = await swarm.add_client(swarm.net.add_machine(identity=identity), audit=0)
        await take(stream := ask(client), 3)
        dying.kill()
        await collect(stream)
        assert [stream.route[0].peer_id, (await ask(client)).route[0].peer_id] == [boasting.peer_id, honest.peer_id]
    stored = read_standings(path_beside(identity.path))
    assert (stored[dying.peer_id].failures, stored[boasting.peer_id].slowness > 5) == (1, True)


def test_failures_and_slowness_fade_and_a_lie_does_not():
    assert Standing(0, "lied", 0, 4, 5).aged(HALF_LIFE_S) == Standing(HALF_LIFE_S, "lied", 0, 2, 3)


def test_format_1_opens_and_a_damaged_file_is_named_and_kept(tmp_path):
    (path := tmp_path / "client.reputation.json").write_text(f'{{"format":1,"nodes":{{"{ID}":{{"at":1,"lie":"x"}}}}}}')
    assert read_standings(path) == {ID: Standing(1, "x")}
    path.write_text("{")
    with pytest.raises(LocalError, match=r"client\.reputation\.json is damaged"):
        read_standings(path)
