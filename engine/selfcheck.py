"""Starting an engine on a GPU: of the ways to compute, the first that agrees with plain torch on the CPU serves."""

import gc
import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from layerswarm.engine.buffers import release
from layerswarm.engine.cpu.sampling import Sampler
from layerswarm.engine.devices import Device
from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.weights import Weights
from layerswarm.protocol.errors import LocalError, printable
from layerswarm.protocol.messages import Sampling
from layerswarm.protocol.tensors import Floats, from_bf16, to_bf16

log = logging.getLogger(__name__)

CHUNKS = (34, 17, 5, 4, 1, 1, 1, 3, 4)  # every batch size of the graphs but the largest, and the edge of a page
TOKENS = sum(CHUNKS)
TOLERANCE = 0.1  # of what a layer adds to a row; rounding to bfloat16 comes to about a tenth of that
_LEAST_GOOD = 0.8  # of the rows; a near tie between experts, or between keys, can fall either way
_HEAD_ROWS = 20


class MismatchError(Exception):
    pass


class Expected(NamedTuple):
    inputs: Floats
    outputs: dict[int, Floats]  # by layer
    logits: Floats | None


def expect(weights: Weights, threads: int) -> Expected:
    """Run one layer of each kind that the node holds, and the head."""
    spec, plain = weights.spec, Engine(weights, threads, "torch")
    inputs = from_bf16(to_bf16(np.random.default_rng(0).normal(0, 0.1, (TOKENS, spec.hidden_size)).astype(np.float32)))
    kinds = {spec.layers[index]: index for index in range(*weights.layers)}
    outputs = {index: _run_in_chunks(plain, index, inputs, (TOKENS,)) for index in kinds.values()}
    logits = plain.logits(inputs[:_HEAD_ROWS]) if "head" in weights.units else None
    for matrix in (matrix for unit in weights.units.values() for matrix in unit.matrices.values()):
        release(matrix.packed)
    return Expected(inputs, outputs, logits)


def _run_in_chunks(engine: Engine, layer: int, inputs: Floats, chunks: tuple[int, ...]) -> Floats:
    cache, outputs, at = engine.new_cache((layer, layer + 1)), [], 0
    for size in chunks:
        outputs.append(engine.run([Job(cache, at, [0] * size, inputs[at : at + size])])[0].hidden)
        at += size
    return np.concatenate(outputs)


def compare(engine: Engine, expected: Expected) -> None:
    """Raise `MismatchError` unless the engine gives what was expected, in every size of batch."""
    size = partial(np.linalg.norm, axis=1)
    for layer, outputs in expected.outputs.items():
        allowed = TOLERANCE * size(outputs - expected.inputs) + 0.01 * size(outputs)
        for chunks in (CHUNKS, (TOKENS,)):
            is_good = size(_run_in_chunks(engine, layer, expected.inputs, chunks) - outputs) <= allowed
            batch = np.repeat(chunks, chunks)
            if is_good.mean() < _LEAST_GOOD or any(is_good[batch == each].mean() < 0.5 for each in chunks):
                raise MismatchError(f"{np.sum(~is_good)} of {TOKENS} rows of layer {layer} differ from plain torch's")
    if expected.logits is not None:
        for rows in (1, _HEAD_ROWS):
            logits, wanted = engine.logits(expected.inputs[:rows]), expected.logits[:rows]
            if not (
                size(logits - wanted) <= TOLERANCE * np.sqrt(wanted.shape[1]) * wanted.std(1) + 0.01 * size(wanted)
            ).all():
                raise MismatchError("its logits differ from plain torch's")
        _compare_sampling(engine, expected.inputs[:8])


def _compare_sampling(engine: Engine, inputs: Floats) -> None:
    sampler, last, same = Sampler(engine.spec.vocab_size), engine.spec.layer_count, 0
    asks = [Sampling(temperature=number % 2, seed=number) for number in range(len(inputs))]
    jobs = [
        Job(engine.new_cache((last - 1, last)), 0, [0], row[None], 1, ask)
        for row, ask in zip(inputs, asks, strict=True)
    ]
    outcomes = engine.run(jobs)
    for ask, outcome, logits in zip(
        asks, outcomes, engine.logits(np.concatenate([o.hidden for o in outcomes])), strict=True
    ):
        same += outcome.ids[0] == sampler.sample(logits, ask, 1)
        if not abs(outcome.logprobs[0] - sampler.logprob(logits, outcome.ids[0])) < 0.01:
            raise MismatchError("its log-probabilities differ from the CPU's")
    if same < len(inputs) - 1:
        raise MismatchError("it samples other tokens than the CPU")


def _ways(weights: Weights, threads: int, device: Device) -> Iterator[tuple[str, Device, Callable[[], Engine]]]:
    start, plain = partial(Engine, weights, threads, device=device.name), replace(device, backend="torch")
    if device.backend == "triton":
        yield "Triton", device, partial(start, "triton")
    if weights.precision in ("bf16", "int4"):
        yield "torch's low-bit products", plain, partial(start, "torch", low_bits=True)
    yield "plain torch", plain, partial(start, "torch", low_bits=False)


def start_checked(weights: Weights, threads: int, device: Device) -> tuple[Engine, Device]:
    """Return an engine that has passed, and where it runs, which in the end is the CPU."""
    expected = cache(partial(expect, weights, threads))
    for name, way, start in _ways(weights, threads, device):
        try:
            compare(engine := start(), expected())
        except MemoryError:
            raise LocalError(
                f"{device.name} ran out of memory while loading. Close what else uses it, or lower --memory."
            ) from None
        except Exception as error:
            why = str(error) if isinstance(error, MismatchError) else printable(repr(error))
            log.warning("The self-check of %s on %s failed: %s. Falling back.", name, device.name, why)
        else:
            log.info("The self-check of %s on %s passed.", name, device.name)
            return engine, way
        engine = None  # type: ignore[assignment]
        gc.collect()  # the next way needs its memory
    log.warning("Computing on the CPU, since nothing on %s gives right results.", device.name)
    return Engine(weights, threads), Device()
