"""The checks and timings of `layerswarm doctor --gpu`. They run in this module's process, on generated weights."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from msgspec import Struct

from layerswarm.common.errors import printable
from layerswarm.engine.devices import child
from layerswarm.engine.devices.sample_specs import SPECS, narrowed
from layerswarm.engine.devices.selection import Device
from layerswarm.model.formats import MAX_BATCH_TOKENS, Format
from layerswarm.model.known_specs import built_in
from layerswarm.protocol.messages import Precision

TIMED_MODEL = "llama-3.1-8b"


class Check(NamedTuple):
    """A self-check on one of `sample_specs.SPECS`."""

    sample: str
    precision: Precision
    formats: tuple[Format, ...] = ()
    has_cpu_experts: bool = False


CHECKS = {
    "bf16": Check("dense", "bf16"),
    "int8": Check("dense", "int8"),
    "int4": Check("dense", "int4"),
    "gguf": Check("dense", "int4", ("q4_k", "q6_k", "q8_0", "q5_k", "q4_0", "iq4_xs", "q2_k", "q3_k")),
    "experts": Check("experts", "int4"),
    "offload": Check("experts", "int4", has_cpu_experts=True),
    "sinks": Check("sinks", "int8"),
    "recurrent": Check("recurrent", "bf16"),
    "latent": Check("latent", "bf16"),
    "windows": Check("windows", "bf16"),
}


class Timing(NamedTuple):
    """The time of one layer, for one token and for a full batch."""

    precision: Precision


TIMINGS = {"speed at bf16": Timing("bf16"), "speed at int4": Timing("int4")}


class Outcome(Struct):
    """What a check or a timing gave."""

    has_passed: bool
    text: str


class _Task(Struct):
    device: Device
    threads: int
    check: Check | None
    timed_precision: Precision


def run_all(steps: Sequence[Check | Timing], device: Device, threads: int) -> Iterator[Outcome]:
    """Yield each one's outcome. They share a process and its kernels until one fails, which may have spoilt it."""
    left = [_Task(device, threads, step if isinstance(step, Check) else None, step.precision) for step in steps]
    while left:
        for outcome in _until_failure(list(left)):
            del left[0]
            yield outcome


def _until_failure(tasks: Sequence[_Task]) -> Iterator[Outcome]:
    try:
        with closing(child.ask_each(__name__, tasks, Outcome, threading.Event())) as outcomes:
            for outcome in outcomes:
                yield outcome
                if not outcome.has_passed:
                    return
    except child.CrashError as error:
        yield Outcome(False, str(error))


def check_here(check: Check, device: Device, threads: int) -> Outcome:
    """Pass only if the device's first way does. Otherwise say which later one a node would take."""
    from layerswarm.engine.devices.samples import generate_weights
    from layerswarm.engine.devices.selfcheck import try_ways

    spec = SPECS[check.sample]
    if device.is_software:
        spec = narrowed(spec, 256 if check.formats else 128)  # GGUF's blocks have up to 256 values
    weights = generate_weights(spec, check.precision, check.formats)
    cpu_experts = range(*weights.layers) if check.has_cpu_experts else ()
    attempts = list(try_ways(weights, threads, device, cpu_experts))
    for attempt in attempts:
        if attempt.engine is not None:
            attempt.engine.close()
    return Outcome(attempts[0].engine is not None, "; ".join(f"{each.way}: {each.result}" for each in attempts))


def time_here(precision: Precision, device: Device, threads: int) -> Outcome:
    from layerswarm.engine.devices.trial import Trial, time_batches
    from layerswarm.engine.weights.units import made_up_layer

    known = built_in(TIMED_MODEL)
    assert known is not None
    spec = narrowed(SPECS["dense"], 256) if device.is_software else known[1]
    weights = made_up_layer(spec, precision)
    token_s, batch_s = time_batches(weights, Trial(spec, precision, threads), device, (1, MAX_BATCH_TOKENS))
    read_bytes = sum(matrix.packed.nbytes for unit in weights.units.values() for matrix in unit.matrices.values())
    shape = "a small layer" if device.is_software else f"a layer of {TIMED_MODEL}"
    return Outcome(
        True,
        f"{shape} takes {1000 * token_s:.3f} ms for one token ({read_bytes / token_s / 1e9:.1f} GB/s), "
        f"and {1000 * batch_s:.2f} ms for {MAX_BATCH_TOKENS}",
    )


def _do(task: _Task) -> Outcome:
    try:
        if task.check is None:
            return time_here(task.timed_precision, task.device, task.threads)
        return check_here(task.check, task.device, task.threads)
    except Exception as error:
        return Outcome(False, printable(repr(error)))


if __name__ == "__main__":
    child.answer(_do, _Task)
