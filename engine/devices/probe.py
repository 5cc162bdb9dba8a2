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


_SAMPLE = ModelSpec(
    family="llama",
    layers=(LayerSpec(Rope(theta=1e4, dims=64)),),
    vocab_size=256,
    context=64,
    hidden_size=512,
    heads=8,
    kv_heads=8,
    head_dim=64,
    mlp_width=1024,
    norm_eps=1e-5,
    tied_head=True,
)
SAMPLE_TRIAL = Trial(_SAMPLE, "int4", 1)


def may_have_gpu() -> bool:
    return has_nvidia_card() or Path("/dev/kfd").exists() or (sys.platform, platform.machine()) == ("darwin", "arm64")


def find_gpus(trial: Trial, stop: threading.Event) -> Findings:
    """A fault in a kernel can spoil or end the process, so after one plain torch gets a process of its own."""
    findings = _ask_child(trial, stop)
    is_spoilt = findings is None or any(gpu.remark and gpu.layer_s is None for gpu in findings.gpus)
    if is_spoilt and trial.backend is None:
        plain = _ask_child(replace(trial, backend="torch"), stop)
        if plain:
            return _merge_trials(findings.gpus if findings else (), plain)
    return findings or Findings(problem="Trying the GPU crashed or hung. `--verbose` shows its last words.")


def _merge_trials(first_gpus: tuple[Device, ...], plain: Findings) -> Findings:
    """Keep the GPUs that worked in the first trial. Take the others from that with plain torch, and say why."""
    remarks = {gpu.name: gpu.remark for gpu in first_gpus}
    working = {gpu.name: gpu for gpu in first_gpus if gpu.layer_s is not None}
    gpus = []
    for gpu in plain.gpus:
        if gpu.name in working:
            gpus.append(working[gpu.name])
        else:
            gpus.append(replace(gpu, remark=remarks.get(gpu.name, "crashed with Triton")))
    return replace(plain, gpus=tuple(gpus))


def _ask_child(trial: Trial, stop: threading.Event) -> Findings | None:
    command = [sys.executable, "-P", "-m", "layerswarm.engine.devices.trial"]
    pipe = subprocess.PIPE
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
    findings = find_gpus(trial, stop) if trial.asked != "auto" or may_have_gpu() else Findings()
    taken = set[str]()
    while True:
        device, why = choose_device(trial.asked, trial.backend, findings, taken)
        if not device.uuid or device.name in taken or _claim(device):
            level = logging.WARNING if device.is_cpu and findings.problem else logging.INFO
            if why[1].islower():  # its first word is no abbreviation
                why = why[0].lower() + why[1:]
            log.log(level, "Computing on %s: %s", device, why)
            return device
        taken.add(device.name)


def _claim(device: Device) -> bool:
    folder = Path(platformdirs.user_cache_dir("layerswarm", appauthor=False))
    try:
        lock = FileLock(folder / f"card-{device.uuid}.lock", timeout=0, thread_local=False)
        lock.acquire()
    except TimeoutError:
        return False
    except OSError:
        return True
    _held.append(lock)
    return True
