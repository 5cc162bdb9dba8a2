"""One route through a Windows, an Arm and an x86 Linux node. `.ci/systems` makes their Pythons, and runs this."""

import json
import os
import sys
from unittest import mock

import pytest

from layerswarm.client import Swarm, Timing
from layerswarm.sim_net.processes import LocalSwarm
from support.network.threaded import ThreadedSwarm
from support.swarms import SAMPLED, THIRDS, call_command, some_ids

PYTHONS = [os.environ.get("WINDOWS_PYTHON"), os.environ.get("ARM_PYTHON"), sys.executable]
PATIENT = {"wait": 60, "timing": Timing(step_timeout_s=60)}  # QEMU is slow

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not all(PYTHONS), reason="needs the Pythons that .ci/systems makes"),
]


def ask(client):
    return client.generate(some_ids(40), max_tokens=60, **SAMPLED)


def peers_of(stream):
    return [hop.peer_id for hop in stream.route]


@pytest.mark.parametrize("precision", ["bf16", "int4"])
def test_three_systems_give_one_nodes_bits_pass_an_audit_and_may_each_die(tiny, home, precision):
    with ThreadedSwarm(tiny, home / "cache") as alone, Swarm(tiny, alone.start((0, 6), precision=precision)) as client:
        expected = list(ask(client))

    with LocalSwarm(tiny) as local:
        local.start(None)
        for number, (python, layers) in enumerate(zip(PYTHONS, THIRDS, strict=True)):
            with mock.patch.object(sys, "executable", python):  # each system packs its own weights
                local.launch(layers, precision=precision, cache=local.folder / f"cache-{number}")
        mixed = [node.wait_until_ready(1500).peer_id for node in local.nodes[1:]]
        with Swarm(tiny, local.addresses[:1], audit=0, **PATIENT) as client:
            stream = ask(client)
            assert (list(stream), peers_of(stream)) == (expected, mixed)

        verifiers = local.start_all(THIRDS, precision=precision)
        check_audit(tiny, local, mixed, expected)
        for node in verifiers:
            node.stop()
        check_deaths(tiny, local, mixed, expected, precision)


def check_deaths(tiny, local, mixed, expected, precision):
    """A replacement starts only after the death. A stream would otherwise leave a slow node for it by itself."""
    with Swarm(tiny, local.addresses[:1], audit=0, **PATIENT) as client:
        stream = ask(client)
        tokens = []
        replacements = []
        for count, victim, layers in zip((10, 25, 40), mixed, THIRDS, strict=True):
            tokens += [next(stream) for _ in range(count - len(tokens))]
            assert victim in peers_of(stream)
            local.by_id(victim).kill()
            replacements.append(local.start(layers, precision=precision).peer_id)
        assert ([*tokens, *stream], peers_of(stream)) == (expected, replacements)


def check_audit(tiny, local, mixed, expected):
    """Both the route and its verifier need a node for each third, so each of the three is in one of them."""
    with Swarm(tiny, local.addresses[:1], audit=1, home=local.folder / "auditor", **PATIENT) as client:
        before = computed(local, mixed)
        stream = ask(client)
        assert (list(stream), stream.audited) == (expected, "exact")
        assert all(later >= earlier + 99 for earlier, later in zip(before, computed(local, mixed), strict=True))


def computed(local, peers):
    (model,) = json.loads(call_command("status", "--json", "--join", local.addresses[0]).stdout)["models"]
    by_id = {node["peer_id"]: node["tokens_served"] for node in model["nodes"]}
    return [by_id[peer] for peer in peers]
