"""Times a layer on each GPU. `engine/devices/probe.py` runs this module as a process of its own."""

import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from layerswarm.common.errors import explain_missing_extra, printable
from layerswarm.common.extras import has_extra
from layerswarm.engine.cuda.coverage import lacking_blocks
from layerswarm.engine.devices import child
from layerswarm.engine.devices.sample_specs import SPECS
from layerswarm.engine.devices.selection import INSTALL_TRITON_ON_WINDOWS, NO_CUDA_TORCH, BackendKind, Device, Findings
from layerswarm.model.formats import largest_batch
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import Precision

if TYPE_CHECKING:
    from layerswarm.engine.weights.units import Weights

LEAST_TRITON = (3, 4)

_PLAIN_WAYS: tuple[tuple[BackendKind, bool | None], ...] = (("torch", True), ("torch", False))
_WAYS = {"torch": _PLAIN_WAYS, "triton": (("triton", None), *_PLAIN_WAYS), "wgpu": (("wgpu", None),)}
_TIMED_RUNS = 6


class Trial(msgspec.Struct):
    """What the child process is to time: a layer of this model, on the devices that `--device` allows."""

    spec: ModelSpec
    precision: Precision
    threads: int
    asked: str = "auto"
    backend: BackendKind | None = None


SAMPLE_TRIAL = Trial(SPECS["dense"], "int4", 1)


def has_nvidia_card() -> bool:
    program = shutil.which("nvidia-smi")
    if program is None:
        return False
    try:
        listed = subprocess.run([program, "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"GPU " in listed.stdout


def may_have_torch_gpu() -> bool:
    return has_nvidia_card() or Path("/dev/kfd").exists() or (sys.platform, platform.machine()) == ("darwin", "arm64")


def may_have_wgpu_card() -> bool:
    if not has_extra("wgpu"):
        return False
    return sys.platform != "linux" or any(Path("/dev").glob("dri/renderD*")) or has_nvidia_card()


def time_batches(
    weights: "Weights", trial: Trial, device: Device, sizes: Sequence[int], low_bits: bool | None = None
) -> list[float]:
    """Return the best time of a batch of each size."""
    import numpy as np

    from layerswarm.engine.runner import Engine, Job

    engine = Engine(weights, trial.threads, device.backend, device.name, low_bits)

    def time_once(tokens: int) -> float:
        job = Job(cache, 0, [0] * tokens, np.ones((tokens, trial.spec.residual_size), np.float32))
        began = time.perf_counter()
        engine.run([job])
        return time.perf_counter() - began

    try:
        cache = engine.new_cache(weights.layers)
        return [min(time_once(tokens) for _ in range(_TIMED_RUNS)) for tokens in sizes]
    finally:
        engine.close()


def time_layer(trial: Trial, device: Device, low_bits: bool | None = None) -> float:
    """Return one token's time in a made-up layer of the model's shape."""
    from layerswarm.engine.weights.units import made_up_layer

    return time_batches(made_up_layer(trial.spec, trial.precision), trial, device, [1], low_bits)[0]


def _run_every_kernel(trial: Trial, device: Device) -> None:
    """A CUDA fault lasts and a shader compiler can crash, so either had better strike this process than the node's."""
    from layerswarm.engine.weights.units import made_up_layer

    spec = trial.spec
    for index in {(layer.state_kind, layer.experts): index for index, layer in enumerate(spec.layers)}.values():
        time_batches(made_up_layer(spec, trial.precision, index), trial, device, [1, 3, 20, largest_batch(spec)])


def triton_objection() -> str:
    """Say why Triton cannot be used as it is installed, if so."""
    remedy = INSTALL_TRITON_ON_WINDOWS if sys.platform == "win32" else "torch 2.8 and later bring a fitting one"
    try:
        import triton
    except ImportError:
        return f"lacks Triton ({remedy})"
    if tuple(map(int, triton.__version__.split(".")[:2])) < LEAST_TRITON:
        return f"has Triton {triton.__version__}, which is too old ({remedy})"
    return ""


def _list_gpus(trial: Trial) -> Iterator[Device]:
    import torch

    if torch.backends.mps.is_available():
        yield Device("mps", "torch", "Apple GPU")
    lacking = lacking_blocks(trial.spec)
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        device = Device(f"cuda:{index}", "torch", card.name, uuid=str(getattr(card, "uuid", index)))
        objections = {
            "was given --backend torch": trial.backend == "torch",
            "runs float32 only on plain torch": trial.precision == "float32",
            "is not an NVIDIA card": torch.version.hip,
            f"has compute capability {card.major}.{card.minor}, below 8.0": card.major < 8,
            f"has no Triton kernels for {', '.join(lacking)}": lacking,
        }
        remark = next((text for text, applies in objections.items() if applies), "") or triton_objection()
        yield replace(device, backend="torch" if remark else "triton", remark=remark)


def _free_bytes(device: Device) -> int | None:
    if device.free_bytes or device.backend == "wgpu":
        return device.free_bytes
    from layerswarm.engine.pytorch.device import free_bytes

    return free_bytes(device.name)


def try_gpu(trial: Trial, device: Device) -> Device:
    remark = device.remark
    for backend, low_bits in _WAYS[device.backend or "torch"]:
        device = replace(device, backend=backend, remark=remark)
        try:
            device = replace(device, free_bytes=_free_bytes(device))
            if backend != "torch" and not device.is_software:
                _run_every_kernel(trial, device)
            return replace(device, layer_s=time_layer(trial, device, low_bits))
        except Exception as error:
            if not low_bits:  # many cards lack those products
                remark = f"failed with {'Triton' if backend == 'triton' else backend} ({printable(repr(error), 200)})"
    return replace(device, remark=remark)


def _look_with_torch(trial: Trial) -> Findings:
    if trial.asked == "auto" and not may_have_torch_gpu():
        return Findings()
    if not has_extra("node"):
        return Findings(problem=explain_missing_extra("Computing with CUDA or MPS"))
    from layerswarm.engine.pytorch.device import has_cuda

    listed = list(_list_gpus(trial))
    if not listed and has_nvidia_card():
        unusable = (
            "This machine has an NVIDIA card that torch cannot use. Update its driver, or check CUDA_VISIBLE_DEVICES."
        )
        return Findings(problem=unusable if has_cuda() else NO_CUDA_TORCH)
    return Findings(tuple(try_gpu(trial, gpu) if gpu.is_meant_by(trial.asked) else gpu for gpu in listed))


def _look_with_wgpu(trial: Trial) -> Findings:
    if not has_extra("wgpu"):
        return Findings(problem=explain_missing_extra("--device wgpu", "wgpu"))
    from layerswarm.engine.webgpu import adapters, coverage

    listed = adapters.list_gpus()
    lacking = coverage.lacking_blocks(trial.spec)
    if lacking:
        return Findings(tuple(replace(gpu, remark=f"has no wgpu kernels for {', '.join(lacking)}") for gpu in listed))
    meant = [gpu for gpu in listed if gpu.is_meant_by(trial.asked)]
    wanted = [gpu for gpu in meant if not gpu.is_software] or meant
    return Findings(tuple(try_gpu(trial, gpu) if gpu in wanted else gpu for gpu in listed))


def look(trial: Trial) -> Findings:
    """Try wgpu's devices if the trial has that backend, and else torch's."""
    if not has_extra("cpu"):
        return Findings(problem=explain_missing_extra("Serving layers", "cpu"))
    findings = _look_with_wgpu(trial) if trial.backend == "wgpu" else _look_with_torch(trial)
    has_rival = any(gpu.backend != "triton" and gpu.layer_s for gpu in findings.gpus)
    if trial.asked != "auto" or trial.backend == "triton" or not has_rival:
        return findings
    on_cpu = Device(backend="torch" if trial.backend == "torch" else None)
    return replace(findings, cpu_layer_s=time_layer(trial, on_cpu))


if __name__ == "__main__":
    child.answer(look, Trial)
