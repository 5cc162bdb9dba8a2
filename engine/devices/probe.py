"""Finds the GPUs and takes one. They are tried in another process.

So a node that stays on the CPU keeps none of torch's memory, and a driver that crashes takes only that process.
"""

import logging
import threading
from pathlib import Path

import platformdirs
from filelock import FileLock
from msgspec.structs import replace

from layerswarm.common.errors import LocalError, explain_missing_extra
from layerswarm.common.extras import has_extra
from layerswarm.engine.devices import child
from layerswarm.engine.devices.child import TIMEOUT_S
from layerswarm.engine.devices.selection import Device, Findings, choose_device
from layerswarm.engine.devices.trial import (
    SAMPLE_TRIAL,
    Trial,
    has_nvidia_card,
    look,
    may_have_torch_gpu,
    may_have_wgpu_card,
    time_layer,
    try_gpu,
)

__all__ = [
    "SAMPLE_TRIAL",
    "TIMEOUT_S",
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

_CRASHED = Findings(problem="Trying the GPU crashed or hung. `--verbose` shows its last words.")
_held: list[FileLock] = []  # a card's lock, for as long as the process lives


def may_have_gpu() -> bool:
    return may_have_torch_gpu() or may_have_wgpu_card()


def find_gpus(trial: Trial, stop: threading.Event) -> Findings:
    """Try torch's devices and wgpu's, each in a process of their own."""
    if trial.backend == "wgpu" or trial.asked.startswith("wgpu"):
        return _ask_child(replace(trial, backend="wgpu"), stop) or _CRASHED
    found = _find_with_torch(trial, stop)
    if trial.asked != "auto" or trial.backend is not None or not may_have_wgpu_card():
        return found
    portable = _ask_child(replace(trial, backend="wgpu"), stop) or _CRASHED
    cpu_layer_s = found.cpu_layer_s or portable.cpu_layer_s
    return Findings(found.gpus + portable.gpus, cpu_layer_s, found.problem or portable.problem)


def _find_with_torch(trial: Trial, stop: threading.Event) -> Findings:
    """A fault in a kernel can spoil or end the process, so after one plain torch gets a process of its own."""
    findings = _ask_child(trial, stop)
    is_spoilt = findings is None or any(gpu.remark and gpu.layer_s is None for gpu in findings.gpus)
    if is_spoilt and trial.backend is None:
        plain = _ask_child(replace(trial, backend="torch"), stop)
        if plain:
            return _merge_trials(findings.gpus if findings else (), plain)
    return findings or _CRASHED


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
    try:
        return child.ask(look.__module__, trial, Findings, stop)
    except child.CrashError as error:
        log.debug("Trying the GPU failed: %s", error)
        return None


def _check_flags(trial: Trial) -> None:
    is_wgpu = trial.asked.startswith("wgpu")
    if trial.backend == "kernels" and trial.asked not in ("auto", "cpu"):
        raise LocalError(f"--backend kernels runs on the CPU, not on {trial.asked}. Leave one of the two out.")
    if trial.backend == "triton" and (trial.asked == "cpu" or trial.precision == "float32"):
        raise LocalError("--backend triton needs a CUDA device, and bf16, int8 or int4.")
    if trial.backend is not None and trial.asked != "auto" and is_wgpu != (trial.backend == "wgpu"):
        raise LocalError(f"--backend {trial.backend} does not run on {trial.asked}. Leave one of the two out.")
    if (is_wgpu or trial.backend == "wgpu") and trial.precision == "float32" and not has_extra("node"):
        raise LocalError(explain_missing_extra("The self-check at float32"))


def take_device(trial: Trial, stop: threading.Event) -> Device:
    """Choose where to compute, and say why. Nodes that start together on one machine each take another card."""
    _check_flags(trial)
    if trial.asked == "cpu" or trial.backend == "kernels":
        return Device(backend=trial.backend)
    if (trial.asked, trial.backend) == ("auto", "wgpu"):
        trial = replace(trial, asked="wgpu")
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
