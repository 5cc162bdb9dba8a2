"""What `layerswarm doctor` says of the GPUs: a line for each, or with `--gpu` a whole report."""

import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

import pynvml
from msgspec.structs import replace

from layerswarm.cli.doctor_checks import Finding
from layerswarm.cli.options import default_threads
from layerswarm.common.resources import usable_memory
from layerswarm.common.units import format_size
from layerswarm.engine.devices import checkup
from layerswarm.engine.devices.probe import SAMPLE_TRIAL, find_gpus, may_have_gpu
from layerswarm.engine.devices.selection import Device, Findings

_LIBRARIES = ("layerswarm", "torch", "triton", "triton-windows", "wgpu", "numba")


def check_gpus() -> Iterator[Finding]:
    if may_have_gpu():
        findings = find_gpus(SAMPLE_TRIAL, threading.Event())
        yield from _describe(replace(findings, gpus=tuple(gpu for gpu in findings.gpus if not gpu.is_software)))


def _describe(findings: Findings) -> Iterator[Finding]:
    if findings.problem:
        has_gpu = any(gpu.layer_s for gpu in findings.gpus)
        text = "one way to use it is closed" if has_gpu else "a node here would compute on the CPU"
        yield Finding("GPU", "warn", text, findings.problem)
    for gpu in findings.gpus:
        memory = "shared memory" if gpu.free_bytes is None else f"{format_size(gpu.free_bytes)} free"
        if gpu.remark:
            yield Finding("GPU", "warn", f"{gpu}, {memory}", f"It {gpu.remark}.")
        else:
            yield Finding("GPU", "ok", f"{gpu}, {memory}")


def report_on_gpus() -> Iterator[Finding]:
    """The report names no user, folder or address. A software device is checked only if there is no other."""
    threads = default_threads()
    memory = f"{format_size(usable_memory().free_bytes)} of memory free"
    yield Finding("system", "ok", f"{platform.platform()}, {threads} cores, {memory}")
    yield Finding("versions", "ok", ", ".join(_versions()))
    findings = find_gpus(SAMPLE_TRIAL, threading.Event())
    if not any(gpu.layer_s or not gpu.is_software for gpu in findings.gpus):
        software = find_gpus(replace(SAMPLE_TRIAL, asked="wgpu"), threading.Event())
        findings = Findings(software.gpus, problem=findings.problem or software.problem)
    yield from _describe(findings)
    working = [gpu for gpu in findings.gpus if gpu.layer_s]
    if not working:
        yield Finding("GPU", "FAIL", "none was found that works", "Install the card's driver, and try again.")
    for gpu in working:
        yield from _check_one(gpu, threads)


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        yield f"NVIDIA driver {pynvml.nvmlSystemGetDriverVersion()}"


def _check_one(gpu: Device, threads: int) -> Iterator[Finding]:
    steps = checkup.CHECKS | checkup.TIMINGS
    print(f"Checking {gpu.name} in {len(steps)} steps. Compiling its kernels can take minutes.", file=sys.stderr)
    outcomes = checkup.run_all(list(steps.values()), gpu, threads)
    for number, (name, outcome) in enumerate(zip(steps, outcomes, strict=True), 1):
        text = f"{outcome.text} [{number}/{len(steps)}]"
        yield Finding(f"{gpu.name} {name}", "ok" if outcome.has_passed else "FAIL", text)
