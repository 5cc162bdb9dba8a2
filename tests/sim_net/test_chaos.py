"""Eighty seeds of the runs that `python -m benchmarks chaos` makes."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from layerswarm.engine.sampler import Sampler
from layerswarm.node.attachments.store import AttachmentStore
from layerswarm.node.drafting.drafter import Drafter
from layerswarm.node.serving.session_table import SessionTable
from layerswarm.node.serving.sessions import Sessions
from layerswarm.sim_net.testing.chaos import Chaos, ChaosError, Mix
from support import families, gguf_models

REPLAY = """
import sys
from pathlib import Path
from layerswarm.sim_net.testing.chaos import Chaos
print(Chaos(sys.argv[1], Path(sys.argv[2])).run(3).trace)
"""


@pytest.fixture(scope="module")
def chaos(tiny, home):
    return Chaos(tiny, home)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "first"), [("dense", 0), ("dense", 20), ("windowed", 40), ("recurrent", 60), ("gguf", 80)]
)
def test_every_promise_holds(chaos, recurrent, home, tmp_path, model, first):
    if model == "windowed":
        chaos = Chaos(families.save("qwen3", tmp_path)[0], home)
    elif model != "dense":
        chaos = Chaos(gguf_models.recurrent_gguf(tmp_path) if model == "gguf" else recurrent, home)
    outcomes = [chaos.run(seed) for seed in range(first, first + 16)]
    counts = ("streams", "failovers", "audited", "drafts_accepted", "with_grammar")
    assert all(sum(getattr(each, name) for each in outcomes) for name in counts)
    mixed_in = sum((each.mixed_in for each in outcomes), Counter())
    assert {"streams with an adapter", "streams on the int8 wire", "pauses of a node"} <= set(mixed_in)


@pytest.mark.parametrize("seed", [4888, 5686])
def test_a_client_that_has_lost_every_bootstrap_peer_finds_a_node_that_comes_back(chaos, seed):
    assert chaos.run(seed, Mix()).streams


@pytest.mark.slow
def test_two_streams_that_each_take_a_node_from_the_other_fall_out_of_step(chaos):
    assert chaos.run(4460, Mix()).streams


@pytest.mark.slow
def test_a_node_that_comes_back_is_no_verifier_of_its_own_tokens(chaos):
    assert chaos.run(8316, Mix()).errors


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process(chaos, tiny, home):
    command, environment = [sys.executable, "-P", "-c", REPLAY, tiny, home], os.environ | {"PYTHONHASHSEED": "77"}
    replayed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()
    assert chaos.run(3).trace == replayed != chaos.run(4).trace


def free_all_but_a_byte(seats, *arguments, free=SessionTable.free, **options):
    free(seats, *arguments, **options)
    seats.used_bytes += 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "method", "bug", "complaint"),
    [
        (Sessions, "_resume_sending", lambda *_: None, "beside a good route"),
        (SessionTable, "free", free_all_but_a_byte, "a session is left"),
        (Sampler, "sample", lambda *_: 5, "differs from its reference"),
        (Drafter, "stop", lambda *_: None, "a stream's drafter is left"),
        (AttachmentStore, "_in_use", lambda store: set(store._entries), "an attachment is left"),
    ],
)
def test_a_planted_bug_is_found(chaos, monkeypatch, part, method, bug, complaint):
    """Only the answers without an adapter are known beforehand, so the sampler's bug must not meet one."""
    monkeypatch.setattr(part, method, bug)
    with pytest.raises(ChaosError, match=complaint):
        for seed in range(20):
            chaos.run(seed, Mix(drafts=seed % 2 == 1, adapters=part is AttachmentStore))
