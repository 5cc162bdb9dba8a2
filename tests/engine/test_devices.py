"""Choosing a device, and surviving its faults. The device "cpu:0" takes a GPU's way through the code, on the CPU."""

import logging
import os
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace

from layerswarm.cli import gpu_report
from layerswarm.client import LocalError
from layerswarm.engine import runner
from layerswarm.engine.cuda.graphs import Capturer
from layerswarm.engine.devices import checkup, probe, selfcheck, trial
from layerswarm.engine.devices.selection import INSTALL_CUDA_TORCH, Device, Findings, choose_device, read_device
from layerswarm.engine.pytorch import attention, matrices
from layerswarm.engine.pytorch import device as torch_device
from layerswarm.engine.pytorch.backend import TorchBackend, TorchOperations
from layerswarm.engine.runner import Engine
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.formats import LOGIT_ROWS
from layerswarm.model.known_specs import built_in
from layerswarm.node import service
from layerswarm.node.placement.sizing import Sizing
from layerswarm.node.settings import Serving
from layerswarm.sim_net.testing.audits import ALMOST_ALL
from layerswarm.sim_net.virtual import VirtualSwarm
from support import engines, families
from support.swarms import SAMPLED, alone, call_command, collect, error_of, run_command, some_ids, take, virtual

FAST = Device("cuda:0", "triton", "RTX 4090", 24 * 10**9, 0.001)
OLD = Device("cuda:1", "torch", "GTX 1080", 8 * 10**9, 0.004, "has compute capability 6.1, below 8.0")
PORTABLE = Device("wgpu:0", "wgpu", "GTX 1080, Vulkan", 8 * 10**9, 0.002)
SOFTWARE = Device("wgpu:1", "wgpu", "llvmpipe, Vulkan", None, 0.00001, is_software=True)
STAND_IN = Device("cpu:0", "triton", "a stand-in", 2 * 10**9)


def weights_of(model, home, precision, **options):
    return Loader(open_checkpoint(model, home / "cache"), precision, home / "cache").load((0, 6), **options)


@pytest.mark.parametrize(
    ("asked", "findings", "taken", "chosen", "reason"),
    [
        ("auto", Findings((OLD, FAST), 0.0001), (), "cuda:0", "the fast path"),
        ("auto", Findings((OLD,), 0.01), (), "cuda:1", "4.00 ms on cuda:1 and 10.00 ms on the CPU; it has compute"),
        ("auto", Findings((OLD,), 0.002), (), "cpu", "2.00 ms on the CPU"),
        ("auto", Findings(), (), "cpu", "No GPU"),
        ("cuda", Findings((FAST, replace(FAST, name="cuda:1"))), ("cuda:0",), "cuda:1", "the fast path"),
        ("cuda", Findings((FAST,)), ("cuda:0",), "cuda:0", "another node uses it"),
        ("cuda:1", Findings((FAST, OLD)), (), "cuda:1", "--device says so"),
        ("auto", Findings((OLD, PORTABLE), 0.01), (), "wgpu:0", "on the CPU; cuda:1 has compute capability"),
        ("auto", Findings((OLD, PORTABLE), 0.01), ("wgpu:0",), "wgpu:0", "another node uses it"),
        ("auto", Findings((FAST, PORTABLE), 0.01), ("cuda:0",), "wgpu:0", "2.00 ms on wgpu:0"),
        ("auto", Findings((SOFTWARE,), 0.01, "torch lacks CUDA"), (), "cpu", "torch lacks CUDA"),
        ("wgpu", Findings((SOFTWARE, PORTABLE)), ("wgpu:0",), "wgpu:0", "--device says so"),
        ("wgpu", Findings((SOFTWARE,)), (), "wgpu:1", "--device says so"),
    ],
)
def test_the_choice_of_a_device_comes_with_its_reason(asked, findings, taken, chosen, reason):
    device, why = choose_device(asked, None, findings, taken)
    assert (device.name, reason in why) == (chosen, True)


def test_a_device_that_is_mistyped_or_absent_is_refused():
    assert (read_device(" CUDA:1 "), read_device("wgpu")) == ("cuda:1", "wgpu")
    with pytest.raises(LocalError, match="--backend torch does not run on wgpu"):
        probe.take_device(replace(probe.SAMPLE_TRIAL, asked="wgpu", backend="torch"), threading.Event())
    with pytest.raises(LocalError, match="not a device"):
        read_device("gpu")
    with pytest.raises(LocalError, match=r"There is only cuda:0 \(RTX 4090\)"):
        choose_device("cuda:3", None, Findings((FAST,)))


def test_nodes_on_one_machine_each_take_their_own_card(monkeypatch, tmp_path):
    cards = replace(FAST, uuid="a"), replace(FAST, name="cuda:1", uuid="b")
    monkeypatch.setattr(probe, "find_gpus", lambda *_: Findings(cards))
    monkeypatch.setattr(probe.platformdirs, "user_cache_dir", lambda *_, **__: tmp_path)
    asking = replace(probe.SAMPLE_TRIAL, asked="cuda")
    assert [probe.take_device(asking, threading.Event()).name for _ in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]


def test_a_card_without_low_bit_products_is_timed_without_them(monkeypatch):
    monkeypatch.delattr(torch, "_convert_weight_to_int4pack_for_cpu")
    tried = probe.try_gpu(probe.SAMPLE_TRIAL, replace(STAND_IN, backend="torch", remark="is old"))
    assert (tried.layer_s > 0, tried.remark) == (True, "is old")


@pytest.mark.parametrize(
    ("system", "version", "objection"),
    [("linux", "3.4.0", "^$"), ("linux", "3.2.0", "3.2.0, which is too old"), ("win32", None, "triton-windows")],
)
def test_a_triton_that_is_missing_or_too_old_comes_with_its_remedy(monkeypatch, system, version, objection):
    monkeypatch.setattr(trial, "sys", SimpleNamespace(platform=system))
    monkeypatch.setitem(sys.modules, "triton", version and SimpleNamespace(__version__=version))
    assert re.search(objection, trial.triton_objection())


def test_segments_expand_on_linux_but_not_under_wsl():
    releases = ["6.8.0-45-generic", "5.15.167.4-microsoft-standard-WSL2"]
    assert [torch_device.can_expand_segments("linux", each) for each in releases] == [True, False]


def test_a_spec_that_is_too_long_for_an_argument_reaches_the_trials_process(monkeypatch):
    monkeypatch.setenv("PATH", "")
    long = replace(probe.SAMPLE_TRIAL.spec, layers=probe.SAMPLE_TRIAL.spec.layers * 5000)
    assert isinstance(probe._ask_child(replace(probe.SAMPLE_TRIAL, spec=long), threading.Event()), Findings)


def test_after_a_crash_with_triton_plain_torch_gets_a_fresh_process(monkeypatch):
    monkeypatch.setattr(probe, "_ask_child", lambda trial, _: Findings((OLD,)) if trial.backend == "torch" else None)
    assert probe.find_gpus(probe.SAMPLE_TRIAL, threading.Event()).gpus == (replace(OLD, remark="crashed with Triton"),)


@pytest.mark.parametrize(("free_gb", "precision"), [(23.5, "bf16"), (11.3, "int4")])
def test_common_cards_hold_all_of_an_8b_model(tmp_path, free_gb, precision):
    card = replace(FAST, free_bytes=int(free_gb * 1e9))
    share, _ = Sizing(
        built_in("llama-3.1-8b")[1], Serving("", tmp_path, precision=None), 10**9, device=card
    ).first_share()
    assert (share.start, share.stop, share.precision) == (0, 32, precision)


def test_a_device_on_which_triton_fails_is_timed_with_plain_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "layerswarm.engine.cuda.backend", None)
    tried = probe.try_gpu(probe.SAMPLE_TRIAL, STAND_IN)
    assert (tried.backend, tried.layer_s > 0, "failed with Triton" in tried.remark) == ("torch", True, True)


@pytest.mark.skipif(sys.platform == "win32" or bool(torch.version.cuda), reason="it needs sh, and torch without CUDA")
@pytest.mark.slow
def test_beside_an_nvidia_card_a_torch_without_cuda_gets_the_install_command(tiny, local, tmp_path):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 3090'\n")
    program.chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    node = local.start((0, 6), path, device="auto")
    assert ("Computing on the CPU" in node.log, INSTALL_CUDA_TORCH in node.log) == (True, True)
    assert INSTALL_CUDA_TORCH in run_command("doctor", "--join", node.address, env=path).stdout
    assert INSTALL_CUDA_TORCH in error_of(run_command("node", tiny, "--device=cuda", "--listen=127.0.0.1:0", env=path))


def test_placement_counts_a_cards_memory_and_shared_memory_once(tmp_path):
    spec, serving = built_in("llama-3.1-70b")[1], Serving("", tmp_path, precision="int4", context=8192)

    def layers(device, host_gb, **changes):
        share, _ = Sizing(spec, Serving(**vars(serving) | changes), host_gb * 10**9, device=device).first_share()
        return share.stop - share.start

    assert 35 < layers(FAST, 4) == layers(FAST, 999) < layers(FAST, 4, memory_bytes=10**12) < 48
    assert layers(Device(), 64) - 4 <= layers(Device("mps", "torch"), 64) < layers(Device(), 64)


@pytest.mark.parametrize(
    ("family", "precision", "low_bits"),
    [
        ("llama", "float32", True),
        ("llama", "bf16", False),
        ("llama", "bf16", True),
        ("llama", "int8", False),
        ("llama", "int4", False),
        ("llama", "int4", True),
        ("gpt-oss-mxfp4", "float32", False),
        ("gpt-oss-mxfp4", "int8", True),
    ],
)
def test_weights_that_were_brought_to_a_device_give_what_the_reference_does(
    family, precision, low_bits, home, tmp_path
):
    weights = weights_of(families.save(family, tmp_path)[0], home, precision, for_gpu=True)
    plain, brought = (
        engines.scores(Engine(weights, 1, "torch", *where), some_ids(70)) for where in ((), ("cpu:0", low_bits))
    )
    assert np.median(np.abs(plain - brought)) < (0.05 if low_bits and precision != "float32" else 0.005)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's maps")
def test_weights_on_a_device_are_not_held_by_the_host_too(tiny, tmp_path):
    def resident_bytes():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path)))

    engine, _ = selfcheck.start_checked(
        weights_of(tiny, tmp_path, "bf16", for_gpu=True), 1, replace(STAND_IN, backend="torch")
    )
    with_device, held = resident_bytes(), weights_of(tiny, tmp_path, "bf16")
    assert (engine.layers, with_device < resident_bytes() / 4) == (held.layers, True)


class Faulty(TorchBackend):
    fault = None

    def run_layers(self, layers, extensions, hidden):
        rows = super().run_layers(layers, extensions, hidden)
        if self.fault == "raises":
            raise RuntimeError("CUDA error: an illegal memory access")
        if self.fault == "NaN" or (self.fault == "wrong when decoding" and len(hidden) == 1):
            rows[:, ::2] = np.nan if self.fault == "NaN" else 0
        far = np.concatenate([np.arange(each.tokens) + each.position > 512 for each in extensions])
        wrong = {"last row": [-1], "late rows": slice(90, None), "far rows": far}
        wrong |= {
            "second stream": slice(extensions[0].tokens, None),
            "second layer": slice(99 * (layers[1] - layers[0] > 1)),
        }
        rows[wrong.get(self.fault, [])] = 0
        return rows

    def run_head(self, hidden):
        return np.roll(super().run_head(hidden), int(self.fault == "wrong head"), 1)

    def draw(self, hidden, draws):
        sampler, logits = runner.Sampler(260), self.run_head(hidden)
        seeds = range(len(draws)) if self.fault != "wrong noise" else range(99, 99 + len(draws))
        asks = [runner.Sampling(draw.temperature, seed=seed) for draw, seed in zip(draws, seeds, strict=True)]
        return [
            (token := sampler.sample(row, ask, 1), sampler.logprob(row, token))
            for row, ask in zip(logits, asks, strict=True)
        ]


@pytest.mark.parametrize(
    "fault",
    [
        None,
        "raises",
        "NaN",
        "wrong when decoding",
        "wrong head",
        "wrong noise",
        "last row",
        "late rows",
        "far rows",
        "second stream",
        "second layer",
    ],
)
def test_a_fault_in_the_fast_path_is_told_and_the_plain_one_serves(tiny, home, monkeypatch, caplog, fault):
    make = runner._make_backend
    monkeypatch.setattr(Faulty, "fault", fault)
    monkeypatch.setattr(
        runner, "_make_backend", lambda w, n, kind, *rest: Faulty(w, n) if kind == "triton" else make(w, n, kind, *rest)
    )
    engine, device = selfcheck.start_checked(weights_of(tiny, home, "int4"), 1, STAND_IN)
    assert (device.backend, isinstance(engine.backend, Faulty)) == (("torch", False) if fault else ("triton", True))
    assert ("self-check of Triton on cpu:0 failed" in caplog.text) == bool(fault)


def test_near_ties_among_many_experts_pass_the_self_check_and_a_fault_in_one_size_of_batch_does_not():
    """In two layers that choose 8 of 128 experts, rounding puts a fifth of the rows off by up to five tolerances."""
    rng = np.random.default_rng(0)
    for _ in range(20):
        batches = [rng.choice([0.3, 1.5, 2.5, 5], sum(each), p=[0.79, 0.14, 0.05, 0.02]) for each in selfcheck.BATCHES]
        assert selfcheck.is_close(batches, has_experts=True)
        assert not selfcheck.is_close([each + 5 * (len(each) == 1) for each in batches], has_experts=True)
        assert not selfcheck.is_close([each + 1 for each in batches], has_experts=True)


def test_after_a_lasting_fault_nothing_more_is_tried_on_the_card(tiny, home, monkeypatch, caplog):
    make, made = runner._make_backend, []

    def note(weights, threads, kind, device, low_bits):
        if device == "cpu":
            return make(weights, threads, kind, device, low_bits)
        made.append(kind)
        return Faulty(weights, threads)

    monkeypatch.setattr(Faulty, "fault", "raises")
    monkeypatch.setattr(runner, "_make_backend", note)
    monkeypatch.setattr(torch_device, "is_spoilt", lambda _: bool(made))
    _, device = selfcheck.start_checked(weights_of(tiny, home, "int4"), 1, STAND_IN)
    assert (made, device, "start again with --backend torch" in caplog.text) == (["triton"], Device(), True)


@pytest.mark.parametrize(
    ("error", "blamed"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "cpu:0 ran out of memory"),
        (MemoryError(), "Main memory ran out"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Main memory ran out"),
    ],
)
def test_the_memory_that_ran_out_is_named(tiny, home, monkeypatch, error, blamed):
    def run_out(*_):
        raise error

    monkeypatch.setattr(selfcheck, "expect", lambda *_: None)
    monkeypatch.setattr(torch_device, "panel_slabs", run_out)
    with pytest.raises(LocalError, match=blamed):
        selfcheck.start_checked(weights_of(tiny, home, "bf16"), 1, replace(STAND_IN, backend="torch"))


def test_a_device_samples_no_more_rows_at_once_than_the_budget_has_logits_for(tiny, home):
    engine, counts = Engine(weights_of(tiny, home, "bf16"), 1), []
    engine.backend.draw = lambda hidden, _: counts.append(len(hidden)) or [(1, 0.0)] * len(hidden)
    (outcome,) = engine.run([runner.Job(engine.new_cache((0, 6)), 0, [1] * 70, predict=70)])
    assert (counts, len(outcome.ids)) == ([LOGIT_ROWS, LOGIT_ROWS, 6], 70)


def test_an_error_during_a_capture_is_not_hidden_by_that_of_its_end(monkeypatch):
    def fail(text):
        raise RuntimeError(text)

    graph = SimpleNamespace(capture_begin=lambda *_, **__: None, capture_end=lambda: fail("capture invalidated"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    with pytest.raises(RuntimeError, match="the cause"):
        Capturer().capture(lambda: fail("the cause"))


@pytest.mark.parametrize("attend", [attention.attend_by_blocks, attention.attend_narrow])
def test_plain_attention_never_holds_a_long_cache_as_float32(attend):
    torch.manual_seed(0)
    cached, queries, sinks = torch.randn(2, 4160, 2, 32).bfloat16(), torch.randn(2, 2, 3, 32) / 3, torch.randn(2, 3) + 9
    is_hidden = torch.arange(4090) > torch.tensor([[4088], [4089]])
    widened = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            widened.append(result.numel() if getattr(result, "dtype", None) == torch.float32 else 0)
            return result

    with Watching():
        attended = attend(queries, cached.split(64, 1), is_hidden, sinks)
    keys, values = cached[:, :4090].float()
    odds = torch.einsum("tkgd,skd->tkgs", queries, keys).exp() * ~is_hidden[:, None, None]
    wanted = torch.einsum("tkgs,skd->tkgd", odds, values) / (odds.sum(-1) + sinks.exp())[..., None]
    assert ((attended - wanted).norm() / wanted.norm() < 0.03, max(widened) <= keys.numel() / 3) == (True, True)


@pytest.mark.slow
def test_the_doctor_checks_and_times_a_gpu_and_names_the_check_that_fails(monkeypatch, home):
    card = replace(STAND_IN, backend="torch", layer_s=0.001, is_software=True)
    monkeypatch.setattr(gpu_report, "find_gpus", lambda *_: Findings((card,)))
    monkeypatch.setattr(checkup, "CHECKS", {name: checkup.CHECKS[name] for name in ("int8", "gguf")})
    monkeypatch.setattr(checkup, "_until_failure", lambda tasks: map(checkup._do, tasks))
    monkeypatch.setattr(trial, "_TIMED_RUNS", 1)
    monkeypatch.setattr(matrices, "_block_product", lambda _, panels, x: x.new_zeros(len(x), 16 * len(panels)))
    done = call_command("doctor", "--gpu")
    assert (done.returncode, "Failed: cpu:0 gguf." in done.stderr, str(home) in done.stdout) == (1, True, False)
    lines = [
        r"ok +versions: .*torch",
        r"ok +cpu:0 int8: .* passed",
        r"FAIL +cpu:0 gguf: .* differ",
        r"int4: .* ms for 96 \[4/4\]",
    ]
    assert all(re.search(line, done.stdout) for line in lines), done.stdout


STAND_IN_CHECKUP = """
import os, sys
from layerswarm.engine.devices import checkup, child

def do(task):
    print("a driver's chatter", end="")
    if task.check.sample == "crash":
        print("its last words", file=sys.stderr, flush=True)
        os._exit(7)
    return checkup.Outcome(task.check.sample == "pass", str(os.getpid()))

child.answer(do, checkup._Task)
"""


@pytest.mark.slow
def test_checks_share_a_process_until_one_fails_or_crashes(monkeypatch, tmp_path):
    (tmp_path / "stand_in_checkup.py").write_text(STAND_IN_CHECKUP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(checkup, "__name__", "stand_in_checkup")
    checks = [checkup.Check(sample, "bf16") for sample in ("pass", "fail", "pass", "crash", "pass")]
    outcomes = list(checkup.run_all(checks, STAND_IN, 1))
    assert [each.has_passed for each in outcomes] == [True, False, True, False, True]
    first, same, second, crash, third = (each.text for each in outcomes)
    assert (first, len({first, second, third}), crash) == (same, 3, "its process ended with status 7: its last words")


@pytest.mark.parametrize("flags", [{"asked": "wgpu:0"}, {"backend": "wgpu"}])
def test_wgpu_at_float32_names_the_torch_that_its_self_check_needs(monkeypatch, flags):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LocalError, match="The self-check at float32"):
        probe.take_device(replace(probe.SAMPLE_TRIAL, precision="float32", **flags), threading.Event())


@pytest.mark.parametrize(("device", "sizes"), [(PORTABLE, {1, 3, 20, 96}), (SOFTWARE, {1})])
def test_a_cards_wgpu_kernels_all_run_first_in_the_trials_process(monkeypatch, device, sizes):
    timed = set()
    monkeypatch.setattr(trial, "time_batches", lambda _w, _t, _d, sizes, *_: timed.update(sizes) or [0.1])
    assert (probe.try_gpu(probe.SAMPLE_TRIAL, device).layer_s, timed) == (0.1, sizes)


@virtual
async def test_a_node_whose_device_is_wrong_in_every_way_serves_from_the_cpu(tiny, home, monkeypatch, caplog):
    def ask(client):
        return collect(client.generate([5], max_tokens=9, **SAMPLED))

    expected, activate = await alone(tiny, home, ask), TorchOperations.activate
    monkeypatch.setattr(service, "take_device", lambda *_: replace(STAND_IN, backend="torch"))
    monkeypatch.setattr(
        TorchOperations, "activate", lambda ops, *a: activate(ops, *a) * (ops._resident.device.index != 0)
    )
    assert await alone(tiny, home, ask) == expected
    assert [each.levelno for each in caplog.records] == [logging.WARNING] * 3


@pytest.mark.parametrize("has_spare", [True, False])
@virtual
async def test_out_of_memory_moves_the_sessions_of_that_step_and_the_node_goes_on(tiny, home, monkeypatch, has_spare):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 3))
        for _ in range(2 * has_spare):
            await swarm.add_node((0, 6), compute_s=0.2)
        monkeypatch.setattr(service, "take_device", lambda *_: replace(STAND_IN, backend="torch"))
        gpu, client = await swarm.add_node((3, 6)), await swarm.add_client(audit=ALMOST_ALL)
        struck, resting = (client.generate([token], max_tokens=20, **SAMPLED) for token in (5, 6))
        await take(resting, 1), await take(struck, 9)
        assert [hop.server.offer.backend for hop in struck.route] == ["cpu-kernels/1", "torch-cpu"]

        def run_out(*_):
            monkeypatch.undo()
            raise torch.OutOfMemoryError("CUDA out of memory")

        monkeypatch.setattr(TorchOperations, "activate", run_out)
        assert [len(await collect(stream)) for stream in (struck, resting)] == [11, 19]
        assert (struck.failovers, resting.failovers, resting.route[1].peer_id) == (1, 0, gpu.peer_id)
        assert (struck.route[-1].peer_id != gpu.peer_id, resting.audited) == (
            has_spare,
            "rough" if has_spare else "none",
        )
        assert not client.is_barred(gpu.peer_id)
