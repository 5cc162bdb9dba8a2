"""Finds the GPUs and takes one. They are tried in another process.

So a node that stays on the CPU keeps none of torch's memory, and a driver that crashes takes only that process.
"""

import logging
import platform
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs
from filelock import FileLock
from msgspec.structs import replace

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.stopping import check_stop
from layerswarm.engine.devices.selection import Device, Findings, choose_device
from layerswarm.engine.devices.trial import Trial, has_nvidia_card, look, time_layer, try_gpu
from layerswarm.model.spec import LayerSpec, ModelSpec, Rope

__all__ = [
    "SAMPLE_TRIAL",
    "Trial",
    "find_gpus",
    "has_nvidia_card",
    "look",
    "may_have_gpu",
    "take_device",
    "time_layer",
    "try_gpu",
]

log = logging.getLogger(__name__)

TIMEOUT_S = 300.0
_held: list[FileLock] = []  # a card's lock, for as long as the process lives


_SAMPLE = ModelSpec("llama", (LayerSpec(Rope(1e4, 64)),), 256, 64, 512, 8, 8, 64, 1024, 1e-5, tied_head=True)
SAMPLE_TRIAL = Trial(_SAMPLE, "int4", 1)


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
    return findings or Findings(problem="Trying the GPU crashed or hung. `--verbose` shows its last words.")


def _ask_child(trial: Trial, stop: threading.Event) -> Findings | None:
    command, pipe = [sys.executable, "-P", "-m", "layerswarm.engine.devices.trial"], subprocess.PIPE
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
