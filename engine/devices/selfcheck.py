"""Starting an engine on a GPU: of the ways to compute, the first that agrees with the CPU serves."""

import gc
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.units import Range, format_ranges
from layerswarm.engine.buffers import release
from layerswarm.engine.devices.routing import Routing, judge_routing, router_scores
from layerswarm.engine.devices.selection import BackendKind, CardMemoryError, Device
from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.sampler import Sampler
from layerswarm.engine.weights.units import Weights
from layerswarm.model.formats import EXPERT_BATCH_TOKENS, MAX_BATCH_TOKENS
from layerswarm.model.layout import layer_unit
from layerswarm.protocol.messages import Sampling
from layerswarm.protocol.tensors import Floats, from_bf16, to_bf16

log = logging.getLogger(__name__)

# Each batch, as tokens of a long stream and of a short one beside it. They use every batch size of the graphs, and
# the long one has more pages than attention has splits.
BATCHES = (*[(88, 8)] * 6, (30, 4), (17, 0), (5, 2), (3, 1), (1, 0), (1, 0), (1, 0), (1, 1))
# With experts batches may be larger, and it takes more lone tokens to meet some whose choice is no near tie.
_EXPERT_BATCHES = ((232, 8), (120, 8), *BATCHES[4:], *[(0, 1)] * 12)
TOKENS = sum(long for long, _ in BATCHES)
TOLERANCE = 0.1  # of what the layers add to a row; rounding to bfloat16 comes to about a tenth of that
_HEAD_ROWS = 20
_TELLING_ROWS = 8  # so many rows of one expert are enough to judge it, and half as many a size of batch
_SPOILT = "not tried, since a fault has spoilt this process"


class _Slack(NamedTuple):
    """How far rows may be off. A near tie between keys can fall either way, and one between experts far more often."""

    outliers: float  # the share of rows that may be off by more than the tolerance
    usual: float  # in tolerances, for at least half the rows of each size of batch
    worst: float


_SLACK = {False: _Slack(0.08, 1.0, 7.0), True: _Slack(0.4, 3.0, 20.0)}  # by whether there are experts


class MismatchError(Exception):
    """A way to compute disagrees with the CPU."""


class Expected(NamedTuple):
    """What the CPU makes of some inputs: each checked range's outputs, and the head's logits."""

    inputs: Floats
    outputs: dict[Range, Floats]
    logits: Floats | None
    routings: Mapping[Range, Routing] = MappingProxyType({})  # of the ranges that are one layer with experts


def expect(
    weights: Weights, threads: int, backend: BackendKind | None = "torch", cpu_experts: Collection[int] = ()
) -> Expected:
    """Run the last two layers that the node holds, one layer of each other kind or with experts, and the head."""
    spec = weights.spec
    reference = Engine(weights, threads, backend)
    noise = np.random.default_rng(0).normal(0, 0.1, (TOKENS, spec.residual_size))
    inputs = from_bf16(to_bf16(noise.astype(np.float32)))
    pair, singles = _checked_ranges(weights, cpu_experts)
    try:
        outputs = {layers: _outputs(reference, layers, inputs) for layers in singles}
        if pair not in outputs:
            done = next((stop for start, stop in singles if start == pair[0]), pair[0])  # a cut changes no bit
            outputs[pair] = _outputs(reference, (done, pair[1]), outputs.get((pair[0], done), inputs))
        routings = {}
        for start, stop in singles:
            experts = spec.layers[start].experts
            if experts is not None and stop == start + 1:
                bias = weights.units[layer_unit(start)].vectors.get("choice_bias")
                routings[start, stop] = judge_routing(router_scores(reference, start, inputs, threads), experts, bias)
        logits = reference.logits(inputs[:_HEAD_ROWS]) if "head" in weights.units else None
    finally:
        reference.close()
    for matrix in (matrix for unit in weights.units.values() for matrix in unit.matrices.values()):
        release(matrix.packed)
    return Expected(inputs, outputs, logits, routings)


def _checked_ranges(weights: Weights, cpu_experts: Collection[int]) -> tuple[Range, list[Range]]:
    """Experts are checked in a layer by itself too, since there a near tie moves no row but its own."""
    spec = weights.spec
    start, stop = weights.layers
    pair = spec.widened((max(start, stop - 2), stop))
    kinds = {n: (spec.layers[n], n in cpu_experts) for n in range(start, stop)}
    in_pair = {kinds[n] for n in range(*pair)}
    examples = {kinds[n]: n for n in (*kinds, pair[0]) if spec.layers[n].experts or kinds[n] not in in_pair}
    return pair, list(dict.fromkeys(spec.widened((n, n + 1)) for n in examples.values()))


def _outputs(reference: Engine, layers: Range, inputs: Floats) -> Floats:
    """Plain torch unpacks the weights for each batch, and takes one of any size."""
    cache = reference.new_cache(layers)
    step = len(inputs) if reference.backend_name == "torch-cpu" else MAX_BATCH_TOKENS
    chunks = {at: inputs[at : at + step] for at in range(0, len(inputs), step)}
    jobs = (Job(cache, at, [0] * len(rows), rows) for at, rows in chunks.items())
    return np.concatenate([reference.run([job])[0].hidden for job in jobs])


def _errors_by_batch(
    engine: Engine, layers: Range, inputs: Floats, outputs: Floats
) -> Iterator[tuple[NDArray[np.intp], Floats]]:
    """Yield each row's position, and its error in tolerances. Both streams have the same inputs."""
    allowed = TOLERANCE * size(outputs - inputs) + 0.01 * size(outputs)
    caches = [engine.new_cache(layers) for _ in range(2)]
    held = [0, 0]
    for counts in _EXPERT_BATCHES if engine.backend.batch_tokens >= EXPERT_BATCH_TOKENS else BATCHES:
        spans = {n: np.arange(held[n], held[n] + count) for n, count in enumerate(counts) if count}
        jobs = [Job(caches[n], held[n], [0] * counts[n], inputs[span]) for n, span in spans.items()]
        found = np.concatenate([outcome.hidden for outcome in engine.run(jobs)])
        positions = np.concatenate(list(spans.values()))
        yield positions, size(found - outputs[positions]) / allowed[positions]
        held = [at + count for at, count in zip(held, counts, strict=True)]


def size(rows: Floats) -> Floats:
    return np.asarray(np.linalg.norm(rows, axis=1))


def compare(engine: Engine, expected: Expected) -> float:
    """Raise `MismatchError` unless the engine gives what was expected, in every size of batch.

    Return the usual row's error, as a share of the tolerance.
    """
    errors = [_compare_layers(engine, layers, expected) for layers in expected.outputs]
    if expected.logits is not None:
        for rows in (1, _HEAD_ROWS):
            _compare_head(engine, expected.inputs[:rows], expected.logits[:rows])
        _compare_sampling(engine, expected.inputs[:8])
    return max(errors)


def is_close(batches: Sequence[Floats], *, has_experts: bool) -> bool:
    """Judge each row's error, in tolerances, batch by batch."""
    slack = _SLACK[has_experts]
    errors = np.concatenate(batches)
    batch_sizes = _batch_sizes(batches)
    batches_hold = all((errors[batch_sizes == rows] <= slack.usual).mean() >= 0.5 for rows in set(batch_sizes))
    return bool(batches_hold and (errors <= slack.worst).all() and (errors > 1).mean() <= slack.outliers)


def _batch_sizes(batches: Sequence[Floats]) -> NDArray[np.intp]:
    sizes = [len(each) for each in batches]
    return np.repeat(sizes, sizes)


def are_clear_rows_close(batches: Sequence[Floats], routing: Routing) -> bool:
    """Rows whose experts are no near tie must do as well as without experts, and so must most of each expert's."""
    is_off = ~(np.concatenate(batches) <= 1)[routing.is_clear]
    batch_sizes = _batch_sizes(batches)[routing.is_clear]
    by_size = (is_off[batch_sizes == rows] for rows in set(batch_sizes))
    by_expert = (is_off[is_chosen] for is_chosen in routing.chosen[routing.is_clear].T)
    return bool(
        is_off.sum() <= _SLACK[False].outliers * len(is_off)
        and all(each.mean() <= 0.5 for each in by_size if len(each) >= _TELLING_ROWS // 2)
        and all(each.mean() < 0.75 for each in by_expert if len(each) >= _TELLING_ROWS)
    )


def _compare_layers(engine: Engine, layers: Range, expected: Expected) -> float:
    has_experts = any(layer.experts for layer in engine.spec.layers[layers[0] : layers[1]])
    positions, batches = zip(*_errors_by_batch(engine, layers, expected.inputs, expected.outputs[layers]), strict=True)
    errors = np.concatenate(batches)
    agrees = is_close(batches, has_experts=has_experts)
    if agrees and layers in expected.routings:
        rows = np.concatenate(positions)
        chosen, is_clear = expected.routings[layers]
        agrees = are_clear_rows_close(batches, Routing(chosen[rows], is_clear[rows]))
    if not agrees:
        wrong = np.sum(~(errors <= 1))
        raise MismatchError(f"{wrong} of {len(errors)} rows of layers {format_ranges(layers)} differ from the CPU's")
    return float(np.median(errors))


def _compare_head(engine: Engine, inputs: Floats, wanted: Floats) -> None:
    allowed = TOLERANCE * np.sqrt(wanted.shape[1]) * wanted.std(1) + 0.01 * size(wanted)
    errors = size(engine.logits(inputs) - wanted)
    if not (errors <= allowed).all():
        raise MismatchError("its logits differ from the CPU's")


def _compare_sampling(engine: Engine, inputs: Floats) -> None:
    sampler = Sampler(engine.spec.vocab_size)
    last = engine.spec.layer_count
    same = 0
    asks = [Sampling(temperature=number % 2, seed=number) for number in range(len(inputs))]
    jobs = [
        Job(engine.new_cache(engine.spec.widened((last - 1, last))), 0, [0], row[None], 1, ask)
        for row, ask in zip(inputs, asks, strict=True)
    ]
    outcomes = engine.run(jobs)
    all_logits = engine.logits(np.concatenate([outcome.hidden for outcome in outcomes]))
    for ask, outcome, logits in zip(asks, outcomes, all_logits, strict=True):
        same += outcome.ids[0] == sampler.sample(logits, ask, 1)
        if not abs(outcome.logprobs[0] - sampler.logprob(logits, outcome.ids[0])) < 0.01:
            raise MismatchError("its log-probabilities differ from the CPU's")
    if same < len(inputs) - 1:
        raise MismatchError("it samples other tokens than the CPU")


class Attempt(NamedTuple):
    """A way to compute on a device, and how its self-check went."""

    way: str
    device: Device
    engine: Engine | None  # if it has passed
    result: str


def _ways(weights: Weights, device: Device) -> Iterator[tuple[str, Device, bool | None]]:
    """Yield each way's name, its backend, and whether it has torch's low-bit products."""
    if device.backend == "wgpu":
        from layerswarm.engine.webgpu.gpu import open_gpu

        yield "wgpu", device, None
        gpu = open_gpu(device.name)
        if gpu.has_subgroups:  # the kernels take a subgroup to be neighbouring threads, which no API promises
            gpu.has_subgroups = False
            yield "wgpu without subgroups", device, None
        return
    plain = replace(device, backend="torch")
    if device.backend == "triton":
        yield "Triton", device, None
    if weights.precision != "float32":
        yield "torch's low-bit products", plain, True
    yield "plain torch", plain, False


def _clear(device: Device) -> bool:
    """Free what earlier layers or the last way left on the device. Return False if a fault has spoilt it."""
    gc.collect()
    if device.backend == "wgpu":
        return True
    from layerswarm.engine.pytorch import device as torch_device  # a CPU or wgpu node never imports torch

    torch_device.give_back_memory(device.name)
    return not torch_device.is_spoilt(device.name)


def try_ways(weights: Weights, threads: int, device: Device, cpu_experts: Collection[int] = ()) -> Iterator[Attempt]:
    """Yield attempts until one passes. None is made in a process whose use of the device is spoilt."""
    expected = expect(weights, threads, None if device.backend == "wgpu" else "torch", cpu_experts)
    for name, way, low_bits in _ways(weights, device):
        if not _clear(device):
            yield Attempt(name, way, None, _SPOILT)
            return
        engine = None
        try:
            engine = Engine(weights, threads, way.backend, way.name, low_bits, cpu_experts)
            result = f"passed, with {compare(engine, expected):.0%} of the tolerance"
        except Exception as error:
            if engine is not None:
                engine.close()
            if isinstance(error, MemoryError):
                raise
            engine = None
            result = str(error) if isinstance(error, MismatchError) else printable(repr(error))
        yield Attempt(name, way, engine, result)
        if engine is not None:
            return
    _clear(device)


def start_checked(
    weights: Weights, threads: int, device: Device, cpu_experts: Collection[int] = ()
) -> tuple[Engine, Device]:
    """Return an engine that has passed, and where it runs, which in the end is the CPU."""
    why = f"nothing on {device.name} gives right results."
    try:
        for attempt in try_ways(weights, threads, device, cpu_experts):
            if attempt.engine is not None:
                log.info("The self-check of %s on %s passed.", attempt.way, device.name)
                return attempt.engine, attempt.device
            if attempt.result == _SPOILT:
                flag = "--backend torch or --device wgpu" if device.backend == "triton" else "--device wgpu"
                why = f"a fault has spoilt this process's use of {device.name}. To use it, start again with {flag}."
            else:
                log.warning(
                    "The self-check of %s on %s failed: %s. Falling back.", attempt.way, device.name, attempt.result
                )
    except CardMemoryError:
        raise LocalError(
            f"{device.name} ran out of memory while loading. Close what else uses it, or lower --memory."
        ) from None
    except MemoryError:
        raise LocalError(f"Main memory ran out while loading layers for {device.name}. Close other programs.") from None
    log.warning("Computing on the CPU, since %s", why)
    return Engine(weights, threads), Device()
