"""Looks for GPUs and times a layer on each, in a process of its own.

So a node that stays on the CPU keeps none of torch's memory, and a driver that crashes takes only that process.
"""

import importlib.util
import logging
import os
import platform
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs
from filelock import FileLock
from msgspec.structs import replace

from layerswarm.engine.devices import NO_CUDA_TORCH, BackendKind, Device, Findings, choose_device
from layerswarm.model.spec import LayerSpec, ModelSpec, Rope
from layerswarm.model.stopping import check_stop
from layerswarm.protocol.errors import LocalError, printable
from layerswarm.protocol.messages import Precision

log = logging.getLogger(__name__)

TIMEOUT_S = 300.0
_WAYS: tuple[tuple[BackendKind, bool | None], ...] = (("triton", None), ("torch", True), ("torch", False))
_held: list[FileLock] = []  # a card's lock, for as long as the process lives


class Trial(msgspec.Struct):
    spec: ModelSpec
    precision: Precision
    threads: int
    asked: str = "auto"
    backend: BackendKind | None = None


_SAMPLE = ModelSpec("llama", (LayerSpec(Rope(1e4, 64)),), 256, 64, 512, 8, 8, 64, 1024, 1e-5, tied_head=True)
SAMPLE_TRIAL = Trial(_SAMPLE, "int4", 1)


def has_nvidia_card() -> bool:
    if (program := shutil.which("nvidia-smi")) is None:
        return False
    try:
        return b"GPU " in subprocess.run([program, "-L"], capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False


def may_have_gpu() -> bool:
    return has_nvidia_card() or Path("/dev/kfd").exists() or (sys.platform, platform.machine()) == ("darwin", "arm64")


def find_gpus(trial: Trial, stop: threading.Event) -> Findings:
    """A fault in a kernel can spoil or end the process, so after one plain torch gets a process of its own."""
    findings = _ask_child(trial, stop)
    is_spoilt = findings is None or any(gpu.remark and gpu.layer_s is None for gpu in findings.gpus)
    if is_spoilt and trial.backend is None and (plain := _ask_child(replace(trial, backend="torch"), stop)):
        remarks = {gpu.name: gpu.remark for gpu in findings.gpus} if findings else {}
        failed = [replace(gpu, remark=remarks.get(gpu.name, "crashed with Triton")) for gpu in plain.gpus]
        good = {gpu.name: gpu for gpu in (findings.gpus if findings else ()) if gpu.layer_s is not None}
        return replace(plain, gpus=tuple(good.get(gpu.name, gpu) for gpu in failed))
    return findings or Findings(problem="Trying the GPU crashed or hung. `layerswarm --verbose` shows its last words.")


def _ask_child(trial: Trial, stop: threading.Event) -> Findings | None:
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    with subprocess.Popen([*command, msgspec.json.encode(trial).decode()], stdout=pipe, stderr=pipe) as child:
        deadline = time.monotonic() + TIMEOUT_S
        try:
            while time.monotonic() < deadline:
                check_stop(stop)
                with suppress(subprocess.TimeoutExpired):
                    output, errors = child.communicate(timeout=0.2)
                    break
            else:
                return None
        finally:
            child.kill()
    try:
        return msgspec.json.decode(output.strip().rpartition(b"\n")[2], type=Findings)
    except msgspec.DecodeError:
        last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
        log.debug("Trying the GPU ended with status %d: %s", child.returncode, printable(last_words))
        return None


def take_device(trial: Trial, stop: threading.Event) -> Device:
    """Choose where to compute, and say why. Nodes that start together on one machine each take another card."""
    if trial.backend == "kernels" and trial.asked not in ("auto", "cpu"):
        raise LocalError(f"--backend kernels runs on the CPU, not on {trial.asked}. Leave one of the two out.")
    if trial.backend == "triton" and (trial.asked == "cpu" or trial.precision == "float32"):
        raise LocalError("--backend triton needs a CUDA device, and bf16, int8 or int4.")
    if trial.asked == "cpu" or trial.backend == "kernels":
        return Device(backend=trial.backend)
    findings, taken = find_gpus(trial, stop) if trial.asked != "auto" or may_have_gpu() else Findings(), set[str]()
    while True:
        device, why = choose_device(trial.asked, trial.backend, findings, taken)
        if not device.uuid or device.name in taken or _claim(device):
            level = logging.WARNING if device.is_cpu and findings.problem else logging.INFO
            log.log(level, "Computing on %s: %s", device, why[0].lower() + why[1:] if why[1].islower() else why)
            return device
        taken.add(device.name)


def _claim(device: Device) -> bool:
    folder = Path(platformdirs.user_cache_dir("layerswarm", appauthor=False))
    try:
        (lock := FileLock(folder / f"card-{device.uuid}.lock", timeout=0, thread_local=False)).acquire()
    except TimeoutError:
        return False
    except OSError:
        return True
    _held.append(lock)
    return True


def time_layer(trial: Trial, device: Device, low_bits: bool | None = None) -> float:
    """Return one token's time in a made-up layer of the model's shape."""
    import numpy as np

    from layerswarm.engine.runner import Engine, Job
    from layerswarm.engine.weights import made_up_layer

    weights = made_up_layer(trial.spec, trial.precision)
    engine, times = Engine(weights, trial.threads, device.backend, device.name, low_bits), []
    try:
        job = Job(engine.new_cache(weights.layers), 0, [0], np.ones((1, trial.spec.hidden_size), np.float32))
        for _ in range(6):
            began = time.perf_counter()
            engine.run([job])
            times.append(time.perf_counter() - began)
    finally:
        engine.close()
    return min(times)


def _list_gpus(trial: Trial) -> Iterator[Device]:
    import torch

    if torch.backends.mps.is_available():
        yield Device("mps", "torch", "Apple GPU")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        device = Device(f"cuda:{index}", "torch", card.name, uuid=str(getattr(card, "uuid", index)))
        objections = {
            "was given --backend torch": trial.backend == "torch",
            "runs float32 only on plain torch": trial.precision == "float32",
            "is not an NVIDIA card": torch.version.hip,
            f"has compute capability {card.major}.{card.minor}, below 8.0": card.major < 8,
            "lacks Triton": importlib.util.find_spec("triton") is None,
        }
        remark = next((text for text, applies in objections.items() if applies), "")
        yield replace(device, backend="torch" if remark else "triton", remark=remark)


def try_gpu(trial: Trial, device: Device) -> Device:
    from layerswarm.engine.torch_device import free_bytes

    remark = device.remark
    for backend, low_bits in _WAYS[device.backend != "triton" :]:
        device = replace(device, backend=backend, remark=remark)
        try:
            device = replace(device, free_bytes=device.free_bytes or free_bytes(device.name))
            return replace(device, layer_s=time_layer(trial, device, low_bits))
        except Exception as error:
            if not low_bits:  # many cards lack those products
                remark = f"failed with {'Triton' if backend == 'triton' else 'torch'} ({printable(repr(error), 200)})"
    return replace(device, remark=remark)


def look(trial: Trial) -> Findings:
    if not all(map(importlib.util.find_spec, ("torch", "numba"))):
        return Findings(problem='A GPU needs the [node] extra. In layerswarm\'s folder: pip install ".[node]"')
    from layerswarm.engine.torch_device import has_cuda

    if not (listed := list(_list_gpus(trial))) and has_nvidia_card():
        unusable = (
            "This machine has an NVIDIA card that torch cannot use. Update its driver, or check CUDA_VISIBLE_DEVICES."
        )
        return Findings(problem=unusable if has_cuda() else NO_CUDA_TORCH)
    gpus = [
        try_gpu(trial, gpu) if trial.asked in ("auto", gpu.name, gpu.name.partition(":")[0]) else gpu for gpu in listed
    ]
    needs_cpu = trial.asked == "auto" and any(gpu.backend == "torch" for gpu in gpus)
    return Findings(
        tuple(gpus),
        time_layer(trial, Device(backend=trial.backend)) if needs_cpu and trial.backend != "triton" else None,
    )


if __name__ == "__main__":
    print("\n" + msgspec.json.encode(look(msgspec.json.decode(sys.argv[1], type=Trial))).decode(), flush=True)
    os._exit(0)  # tearing a GPU's context down takes seconds
