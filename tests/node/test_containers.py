"""Nodes, commands and the draft model keep within the limits of their container."""

import sys
import threading
from itertools import islice

import pytest

from layerswarm.cli.commands.doctor import _check_machine
from layerswarm.cli.console import track
from layerswarm.cli.options import default_threads
from layerswarm.client import LocalError
from layerswarm.client.decoding import draft_model
from layerswarm.engine.devices.selection import Device
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.node.placement.sizing import Sizing
from layerswarm.node.settings import Serving
from layerswarm.sim_net.plan.machines import read_machines
from layerswarm.sim_net.virtual import VirtualSwarm
from support.cgroups import GB, fake_cgroups
from support.swarms import virtual

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    with fake_cgroups(tmp_path, monkeypatch) as fake:
        yield fake


@virtual
async def test_a_volunteer_takes_its_share_of_what_the_container_has_free(tiny, home, cgroups):
    cgroups.container({"memory.max": 3 * GB, "memory.current": GB})
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node(volunteer=True)
        assert node.node.describe().offer.placing.memory_bytes == pytest.approx(0.7 * 2 * GB)


@pytest.mark.parametrize("layers", [None, (0, 6)], ids=["volunteer", "given layers"])
@virtual
async def test_a_memory_option_above_the_limit_is_lowered_and_the_node_says_so(tiny, home, cgroups, caplog, layers):
    cgroups.container({"memory.max": GB})
    async with VirtualSwarm(tiny, home) as swarm:
        within = await swarm.add_node(layers, volunteer=True, memory_bytes=GB)
        assert "limited" not in caplog.text
        above = await swarm.add_node(layers, volunteer=True, memory_bytes=8 * GB)
        within_bytes, above_bytes = (each.node.describe().offer.free_cache_bytes for each in (within, above))
    assert within_bytes - above_bytes == 0.1 * GB
    assert "limited to 1.00 GB of memory, which is less than --memory 8.00 GB. This node keeps to 900 MB" in caplog.text


@pytest.mark.parametrize("layers", [None, (0, 6)], ids=["volunteer", "given layers"])
@pytest.mark.parametrize("memory_bytes", [None, 8 * GB], ids=["default", "too high"])
@virtual
async def test_a_node_that_does_not_fit_its_container_names_the_limit(tiny, home, cgroups, layers, memory_bytes):
    cgroups.container({"memory.max": GB // 5})
    async with VirtualSwarm(tiny, home) as swarm:
        with pytest.raises(LocalError, match=r"need at least \d+MB.* container or service is limited to 200 MB"):
            await swarm.add_node(layers, volunteer=True, memory_bytes=memory_bytes)


def test_a_cards_memory_is_not_the_containers(tiny, home):
    card = Device("cuda:0", "triton", free_bytes=24 * GB)
    serving = Serving("", home, memory_bytes=20 * GB)
    sizing = Sizing(open_checkpoint(tiny, home).spec, serving, GB, device=card, container_bytes=2 * GB)
    assert (sizing.memory_bytes, sizing.warning) == (20 * GB, "")


def test_a_node_and_a_draft_model_take_their_threads_from_the_quota(tiny, home, cgroups, monkeypatch):
    cgroups.container({"cpu.max": "450000 100000"})
    monkeypatch.setattr(draft_model, "Engine", lambda _weights, threads: threads)
    tokenizer = Tokenizer(open_checkpoint(tiny, home))
    draft = draft_model.DraftModel(tiny, tokenizer, home / "cache", track, threading.Event())
    assert (default_threads(), draft.engine) == (4, 2)


def test_the_doctor_reports_the_containers_cores_and_memory(home, cgroups):
    cgroups.container({"memory.max": GB, "memory.current": GB // 2, "cpu.max": "200000 100000"})
    device = next(finding for finding in _check_machine(home) if finding.check == "device")
    assert "with 2 cores" in device.text
    assert "500 MB of memory" in device.text
    assert "limited to 1.00 GB" in device.text
    assert (device.verdict, "raise that limit" in device.advice) == ("warn", True)


def test_the_doctor_goes_on_if_the_remembered_cache_cannot_be_used(home, tmp_path, monkeypatch):
    (tmp_path / "disk").touch()
    monkeypatch.setattr("layerswarm.cli.commands.doctor.remembered_cache", lambda _: tmp_path / "disk" / "layers")
    _, cache, device = islice(_check_machine(home), 3)
    assert (cache.check, cache.verdict, device.check) == ("cache", "warn", "device")
    assert "Cannot use" in cache.advice

    monkeypatch.setenv("LAYERSWARM_CACHE", str(tmp_path))  # which comes first, as it does for a node
    assert [finding.check for finding in islice(_check_machine(home), 2)] == ["install", "device"]


@pytest.mark.parametrize("free_bytes", [0, GB // 10])
def test_a_plan_for_this_machine_is_one_for_the_container(cgroups, free_bytes):
    cgroups.container({"memory.max": GB, "memory.current": GB - free_bytes, "cpu.max": "100000 100000"})
    (machine,) = read_machines(["this"])
    assert machine.memory_bytes == pytest.approx(0.7 * free_bytes)
