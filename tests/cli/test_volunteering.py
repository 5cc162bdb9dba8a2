"""What a volunteer types, with real processes on loopback."""

import asyncio
import json
import re
import shutil
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerswarm.client import AsyncSwarm, JoinError, Swarm
from layerswarm.common.system.processes import python_process
from layerswarm.protocol.identity.keystore import client_identity
from support.network.forwarder import forward
from support.room import memory_for
from support.swarms import call_command, error_of, free_port, run_command, some_ids, wait_until
from support.systems import wine_gap

pytestmark = pytest.mark.slow

CHECKS = ["install", "device", "first addresses", "reachability", "NAT"]
CHECKS += ["protocol versions", "swarm secret", "layer coverage"]
SYSTEM_CHECKS = {"firewall", "local network", "unified memory", "sleep"}  # which Windows and macOS add


def status_of(local, *options):
    return json.loads(call_command("status", "--json", "--join", local.addresses[0], *options).stdout)["models"][0]


def doctor(*arguments):
    result = call_command("doctor", *arguments)
    verdicts = {check: verdict for verdict, check in re.findall(r"(?m)^(\w+) +([a-z ]+|NAT):", result.stdout)}
    assert [check for check in verdicts if check not in SYSTEM_CHECKS] == CHECKS, result.stderr
    assert (result.returncode != 0) == ("FAIL" in verdicts.values())
    assert len(re.findall(r"(?m)^(?:FAIL|warn) .*\n      \S", result.stdout)) == len(
        re.findall("(?m)^FAIL|^warn", result.stdout)
    )
    return [check for check, verdict in verdicts.items() if verdict == "FAIL"], result.stdout


def test_three_volunteers_that_fit_only_at_int4_cover_the_model_and_status_says_what_is_missing(local, tiny, home):
    memory = f"{memory_for(tiny, home, (4, 6), 512, 'int4') / 1000 + 1:.0f}kB"
    assert "--join 127.0.0.1:" in local.start(None, volunteer=True, memory=memory).log
    assert status_of(local)["missing_memory_bytes"]["int4"] > 0
    assert re.search(
        r"Memory missing.* \d+MB at bf16, \d+MB at int8, \d+MB at int4", doctor("--join", local.addresses[0])[1]
    )
    for node in [local.launch(None, volunteer=True, memory=memory) for _ in range(2)]:
        node.wait_until_ready()
    model = wait_until(lambda: not (found := status_of(local))["missing"] and found, pause_s=0.5)
    assert ({node["precision"] for node in model["nodes"]}, model["missing_memory_bytes"]) == ({"int4"}, {})


@wine_gap("reads whole DLLs into each process, where Windows maps them")
def test_a_volunteer_states_its_minimum_and_keeps_to_its_memory_and_one_core(local, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    refusal = run_command("node", tiny, "--listen", "127.0.0.1:0", "--memory", "100 MiB", "--cache", tmp_path)
    least = int(re.search(r"One layer at int4 .* at least (\d+)MB", error_of(refusal))[1])
    assert not list(tmp_path.rglob("*.packed"))

    node = local.start(None, volunteer=True, memory=f"{least + 15}m", threads=1)
    assert re.search(r"Layers 0:6 of tiny at bf16: up to \d+ MB of memory", node.log)
    process, peak = python_process(node.process.pid), 0
    began, busy_s = time.monotonic(), sum(process.cpu_times()[:2])
    with Swarm(tiny, local.addresses, wait=120, audit=0) as client, ThreadPoolExecutor(40) as pool:
        for job in [pool.submit(client.score, some_ids(500, seed)) for seed in range(120)]:
            assert len(job.result()) == 499
            peak = max(peak, process.memory_info().rss)
    assert peak < (least + 15) * 10**6
    assert sum(process.cpu_times()[:2]) - busy_s < 1.5 * (time.monotonic() - began)


def test_a_copied_state_folder_gets_a_new_identity_and_keeps_the_old_key(local, tmp_path):
    first = local.start((0, 3), home=tmp_path / "one")
    shutil.copytree(tmp_path / "one", tmp_path / "two", ignore=shutil.ignore_patterns("*.lock"))
    second = local.start((3, 6), home=tmp_path / "two")
    assert ("Duplicate identity" in second.log, len(list(tmp_path.glob("two/identities/*.retired-*.pem")))) == (True, 1)
    assert [node["peer_id"] for node in status_of(local)["nodes"]] == [first.peer_id, second.peer_id]
    assert first.peer_id != second.peer_id


def test_a_restart_needs_no_bootstrap_peer_but_another_one_starts_afresh(local, tiny, tmp_path):
    local.start((0, 3))
    assert local.start((3, 6), home=tmp_path).stop() == 0
    local.start((3, 6), home=tmp_path, join=[]).stop()
    assert "remembered" in local.nodes[-1].log
    local.start((3, 6), home=tmp_path, join=[])
    Swarm(tiny, local.addresses[:1], home=tmp_path).close()
    with Swarm(tiny, home=tmp_path) as client:
        assert len(client.score([5, 6])) == 1
    local.nodes[-1].kill()
    elsewhere = local.launch((3, 6), home=tmp_path, join=[f"127.0.0.1:{free_port()}"])
    wait_until(lambda: elsewhere.log.count("has not joined") >= 2)
    assert "remembered" not in elsewhere.log


def test_a_private_swarm_and_what_the_doctor_says_at_each_step(local, tiny, tmp_path):
    key, wrong = tmp_path / "key", tmp_path / "wrong"
    assert [call_command("secret", each).returncode for each in (key, wrong)] == [0, 0]
    failed, text = doctor("--join", f"127.0.0.1:{free_port()}")
    assert (failed, "Connection refused" in text or "cannot be reached" in text) == (["first addresses"], True)
    address = local.start((0, 3), secret_file=key).address
    assert doctor("--join", address)[0] == doctor("--join", address, "--secret-file", wrong)[0] == ["swarm secret"]
    assert doctor("--join", address, "--secret-file", key)[0] == ["layer coverage"]
    local.start((3, 6), secret_file=key)
    failed, text = doctor("--join", address, "--secret-file", key, "--announce", f"127.0.0.1:{free_port()}")
    assert (failed, "warn  reachability" in text) == ([], True)
    with Swarm(tiny, address, secret_file=key) as client:
        assert len(client.score([5, 6])) == 1
    with pytest.raises(JoinError, match="private swarm"):
        Swarm(tiny, address)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_ipv6_and_host_names(local, tiny):
    local.start((0, 3), listen="[::1]:0")
    local.start((3, 6), announce="localhost:0")
    assert [re.sub(r"\d+$", "", node["address"]) for node in status_of(local)["nodes"]] == ["[::1]:", "localhost:"]
    with Swarm(tiny, local.addresses[1], audit=0) as client:
        assert len(client.score([5, 6])) == 1


async def test_a_node_behind_a_reverse_proxy(local, tiny, tmp_path):
    context, inside = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), free_port()
    context.load_cert_chain(client_identity(tmp_path).path)
    names = []
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    async with await forward(("127.0.0.1", 0), ("127.0.0.1", inside), ssl=context) as proxy:
        url = f"wss://localhost:{proxy.sockets[0].getsockname()[1]}/My/node"
        await asyncio.to_thread(local.start, (0, 3))
        node = await asyncio.to_thread(local.start, (3, 6), listen=f"127.0.0.1:{inside}", announce=url)
        assert (node.address, "Peers can dial" in node.log) == (f"{node.peer_id}@{url}", True)
        async with AsyncSwarm(tiny, node.address) as client:
            assert len(await client.score([5, 6])) == 1
        with pytest.raises(JoinError, match="certificate that is not trusted"):
            await AsyncSwarm(tiny, url, home=tmp_path / "newcomer").start()  # it knows no peers to fall back on
        assert set(names) == {"localhost"}
        local.close()
