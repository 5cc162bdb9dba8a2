"""What a node on a GPU needs beside its layers, and what `plan` makes of that."""

import shlex
import shutil

import pytest

from layerswarm.common.units import parse_range, parse_size
from layerswarm.engine.devices import heap_sizes
from layerswarm.engine.devices.selection import Device
from layerswarm.model.formats import state_bytes
from layerswarm.model.known_specs import built_in
from layerswarm.node.placement.budget import session_bytes
from layerswarm.node.placement.disk import disk_room
from layerswarm.node.placement.sizing import Sizing
from layerswarm.node.settings import Serving
from layerswarm.protocol.messages import Share
from layerswarm.routing.estimate import Links
from layerswarm.routing.holding import Room
from layerswarm.sim_net.plan.machines import read_machines
from layerswarm.sim_net.plan.planning import make_plan

GB = 10**9


@pytest.mark.parametrize(("name", "card_gb"), [("llama-3.1-8b", 4), ("llama-3.1-8b", 24), ("gemma-4-26b-a4b", 8)])
def test_wgpus_heaps_stay_within_the_memory_while_they_grow(name, card_gb, tmp_path):
    spec = built_in(name)[1]
    sizing = Sizing(spec, Serving("", tmp_path, precision="int4"), 0, device=Device("wgpu:0", "wgpu", "", card_gb * GB))
    ranges = Room.of(sizing.footprints["int4"], sizing.memory_bytes, spec.layer_count).ranges()
    for layers in (ranges[0], ranges[-1], (3, 4)):
        budget = sizing.budget(Share(*layers, "int4"))
        streams = budget.cache_bytes / session_bytes(spec, layers, "int4", budget.context)
        used = [int(streams * state_bytes(spec, (n, n + 1), "int4", budget.context)) for n in range(*layers)]
        heaps_bytes = sum(map(heap_sizes.grown_bytes, used)) + heap_sizes.moving_bytes(used)
        assert budget.weight_bytes + 700_000_000 + heaps_bytes <= budget.total_bytes <= sizing.memory_bytes
        assert (streams >= 1, budget.context >= 32_768) == (True, True)


@pytest.mark.parametrize(
    ("name", "machine", "device"),
    [
        ("llama-3.1-70b", "rtx3060x6", Device("cuda:0", "triton", "", 99 * GB)),
        ("llama-3.1-70b", "rx7900xtx x3", Device("cuda:0", "torch", "", 99 * GB)),
        ("llama-3.1-70b", "m4-pro x4", Device("mps", "torch")),
        ("deepseek-v3.2", "a100x6", Device("cuda:0", "torch", "", 99 * GB)),
    ],
)
def test_a_node_on_a_gpu_accepts_the_command_that_plan_gives_it(name, machine, device, tmp_path):
    model, spec = built_in(name)
    described = make_plan(model, spec, read_machines([machine]), "int4").as_json(Links())["machines"]
    for each in described:
        words = shlex.split(each["command"])[3:]
        flags = dict(zip(words[::2], words[1::2], strict=True))
        terms = {"layers": parse_range(flags["--layers"]), "memory_bytes": parse_size(flags["--memory"])}
        serving = Serving("", tmp_path, precision="int4", context=int(flags["--context"]), experts_on="gpu", **terms)
        sizing = Sizing(spec, serving, 999 * GB, True, device)
        assert sizing.budget(sizing.first_share()[0]).context == 32_768
        assert each["least_memory_bytes"] <= each["memory_bytes"]


def test_a_node_leaves_a_table_that_its_disk_cannot_hold_to_others(tmp_path, monkeypatch):
    name, spec = built_in("qwen3.8-flash-next")

    def sizing_with(free_gb, **serving):
        usage = shutil.disk_usage(tmp_path)._replace(free=free_gb * GB)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        serving = Serving("", tmp_path / "new", memory_bytes=30 * GB, **serving)
        return Sizing(spec, serving, 64 * GB, disk_bytes=disk_room(spec, serving.cache, name))

    def precisions_with_the_table(sizing):
        rooms = {each: Room.of(sizes, 30 * GB, spec.layer_count) for each, sizes in sizing.footprints.items()}
        return [each for each, room in rooms.items() if room.fits(1, 2)]

    roomy, middling, cramped = map(sizing_with, (200, 100, 70))
    assert list(map(precisions_with_the_table, (roomy, middling, cramped))) == [
        list(roomy.footprints),
        ["int8", "int4"],
        [],
    ]
    share, _ = cramped.first_share()
    assert (1 in range(share.start, share.stop), share.stop - share.start > 4) == (False, True)
    assert (middling.warning, "Layer 1 has a table of 54" in cramped.warning) == ("", True)
    assert sizing_with(70, layers=(0, 2)).footprints == roomy.footprints
