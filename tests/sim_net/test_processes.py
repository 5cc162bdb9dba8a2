"""Real node processes, real sockets and real signals."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerswarm.client import JoinError, NoRouteError, Swarm, SwarmError, Timing
from layerswarm.client.discovery.connection import joined
from layerswarm.dht.offers import ALL_MODELS
from layerswarm.protocol.transport.address import Address
from support.network.threaded import ThreadedSwarm
from support.swarms import SAMPLED, THIRDS, call_command, error_of, free_port, some_ids, wait_until

pytestmark = pytest.mark.slow


def ask(client):
    return client.generate(some_ids(40), max_tokens=50, **SAMPLED)


@pytest.fixture(scope="module")
def expected(tiny, home):
    with ThreadedSwarm(tiny, home / "cache") as swarm, Swarm(tiny, swarm.start((0, 6))) as client:
        return list(ask(client))


def status_of(local):
    return json.loads(call_command("status", "--json", "--join", local.addresses[-1]).stdout)["models"]


def test_a_stream_outlives_sigstop_and_sigkill_until_no_spare_is_left(local, tiny, expected):
    local.start_all([*THIRDS, (2, 4), (2, 4), (0, 2)])
    with Swarm(tiny, local.addresses[:1], wait=1, audit=0, timing=Timing(step_timeout_s=2)) as client:
        stream, tokens = ask(client), []
        for token in stream:
            tokens.append(token)
            if len(tokens) == 10:
                (frozen := local.by_id(stream.route[1].peer_id)).freeze()
            if len(tokens) in (20, 30):
                local.by_id(stream.route[len(tokens) == 20].peer_id).kill()
        assert (tokens, stream.failovers >= 3) == (expected, True)

        local.by_id(stream.route[1].peer_id).kill()
        frozen.thaw()
        assert list(ask(client)) == expected
        frozen.kill()
        with pytest.raises(NoRouteError) as raised:
            list(ask(client))
        assert raised.value.missing == [(2, 4)]


def test_one_swarm_object_serves_many_threads_while_garbage_hits_the_port(local, tiny, expected):
    address = Address.parse(local.start((0, 6), threads=2).address)
    with Swarm(tiny, str(address)) as client, ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(lambda: list(ask(client))) for _ in range(8)]
        for garbage in (b"\x00\xff" * 5000, b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01" + b"x" * 200 + b"\r\n\r\n"):
            with socket.create_connection((address.host, address.port)) as connection:
                connection.sendall(garbage)
                assert connection.recv(12).split()[1].startswith(b"4")
        assert [answer.result() for answer in answers] == [expected] * 8
    assert "Traceback" not in local.nodes[0].log
    with pytest.raises(SwarmError, match="closed"):
        ask(client)


@pytest.fixture
def silent_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_a_client_names_each_dead_address_and_its_reason(tiny, silent_address, tmp_path):
    refusing = f"127.0.0.1:{free_port()}"
    message = error_of(call_command("chat", "Hi", "--model", tiny, "--join", refusing, "--join", silent_address))
    assert f"{refusing} cannot be reached" in message
    assert f"{silent_address} did not answer" in message
    with pytest.raises(JoinError, match="No swarm to join"):
        Swarm(tiny, None, home=tmp_path)


def test_a_node_retries_until_its_bootstrap_peer_comes_up_and_one_live_address_is_enough(local, tiny, silent_address):
    late = f"127.0.0.1:{free_port()}"
    node = local.launch((0, 6), join=[late])
    wait_until(lambda: node.log.count("has not joined") >= 2)
    assert (f"{late} cannot be reached" in node.log, node.address) == (True, "")
    local.start(None, listen=late)
    node.wait_until_ready()
    with Swarm(tiny, [silent_address, late]) as client:
        assert len(client.score([5, 6])) == 1


def test_a_first_node_may_join_itself_and_is_found_again_after_a_restart(local, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    first = local.start(None, listen=address, join=[address], home=tmp_path)
    local.start((0, 6))
    first.kill()
    local.start(None, listen=address, join=[address], home=tmp_path)
    wait_until(lambda: status_of(local), 25, pause_s=0.5)  # sooner than the next republishing


def test_a_node_restarted_three_times_is_listed_once_as_it_is_now(local, tiny, expected, tmp_path):
    local.start((0, 3))
    with Swarm(tiny, local.addresses) as client:
        for layers in [(0, 6), (1, 2), (2, 5)]:
            node = local.start(layers, home=tmp_path)
            client.forward([5], (0, 2))
            node.kill()
        node = local.start((3, 6), home=tmp_path)
        (model,) = status_of(local)
        assert len({each.peer_id for each in local.nodes}) == 2
        assert [(each["layers"], f"{each['peer_id']}@{each['address']}") for each in model["nodes"]] == [
            ([0, 3], local.nodes[0].address),
            ([3, 6], node.address),
        ]
        assert list(ask(client)) == expected


async def test_a_node_that_is_asked_to_stop_withdraws_its_offer(local):
    async def offered():
        async with joined(local.addresses[:1]) as connection:
            return set(await connection.find_offers(ALL_MODELS))

    first, second = local.start_all([(0, 3), (3, 6)])
    assert await offered() == {first.peer_id, second.peer_id}
    assert second.stop() == 0
    assert await offered() == {first.peer_id}


def test_nodes_free_the_session_of_a_killed_client(local, tiny):
    local.start_all([(0, 3), (3, 6)])
    code = f"""
from layerswarm.client import Swarm
stream = Swarm({str(tiny)!r}, {local.addresses!r}).generate([5], ignore_eos=True)
print(next(stream).id, flush=True)
input()
"""

    def load():
        return [(node["sessions"], node["cache_bytes"] > 0) for node in status_of(local)[0]["nodes"]]

    with subprocess.Popen([sys.executable, "-P", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline()
        assert load() == [(1, True)] * 2
        client.kill()
    wait_until(lambda: load() == [(0, False)] * 2, 20, pause_s=0.5)
