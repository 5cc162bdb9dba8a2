"""Every check and timing of the GPU paths, on generated weights, with no network. The timings need a CUDA card.

Each part runs by itself: `gpu-check` or one such as `gpu-check-latent`, `gpu-llama`, `gpu-qwen3` or one such as
`gpu-qwen3-int4`, `gpu-offload` and `gpu-swarm`. With `-rehearsal` last, it takes the same steps small, on the CPU.
"""

import dataclasses
import statistics
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from benchmarks.engine.gpu_swarm import SHARES, TOKENS, apart, measure_bandwidth, measure_swarm
from benchmarks.measure import PAIRS
from benchmarks.report import Row
from layerswarm.cli.options import default_threads
from layerswarm.engine.devices import checkup, sample_specs, samples
from layerswarm.engine.devices.probe import SAMPLE_TRIAL, find_gpus
from layerswarm.engine.devices.selection import Device
from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.weights.block_formats import BLOCK_FORMATS
from layerswarm.engine.weights.packing import Matrix
from layerswarm.engine.weights.units import Unit, Weights
from layerswarm.model.formats import format_for, part_bytes, unit_bytes
from layerswarm.model.known_specs import built_in
from layerswarm.model.layout import layer_unit, outline_of
from layerswarm.model.spec import ModelSpec
from layerswarm.node.placement.budget import plan_memory
from layerswarm.routing.work import head_work, layers_work

MODELS = {"llama": ("llama-3.1-8b", "dense"), "qwen3": ("qwen3-30b-a3b", "experts")}  # with what a rehearsal takes
CHECKS = checkup.CHECKS | {format: checkup.Check("dense", "int4", (format,)) for format in BLOCK_FORMATS}
STAND_IN = Device("cpu:0", "torch", "a stand-in", 10**10)
PROMPT_TOKENS = 2048
_DISTINCT_ROWS = 256
_WEIGHTS_SHARE = 0.8  # of the card; a larger model is timed with as many layers as fit
_OFFLOADED_LAYERS = 12


class Speed(NamedTuple):
    decoding: float  # tokens a second
    prefill: float
    card_bytes: int  # what CUDA then held


def _unit(spec: ModelSpec, name: str, precision: str) -> Unit:
    """A matrix repeats its first rows, which takes far less time to make and as long to read."""
    rng = np.random.default_rng(0)
    unit = Unit({}, {})
    for part in outline_of(spec, name):
        if part.kind == "vector":
            unit.vectors[part.role] = samples.generate_vector(rng, part)
            continue
        format = format_for(part, precision)
        rows = samples.generate_matrix(rng, min(part.rows, _DISTINCT_ROWS), part.columns, format)
        packed = np.resize(rows, part_bytes(part, precision)).reshape(len(part.copies), -1)
        unit.matrices[part.role] = Matrix(format, part.rows, part.columns, packed)
    return unit


def _weights(spec: ModelSpec, precision: str, is_read_in_place: bool) -> Weights:
    """The layers share their bytes in main memory, unless they are read there. A card gets a copy of each."""
    layer = _unit(spec, layer_unit(0), precision)
    units = {name: _unit(spec, name, precision) for name in ("embedding", "head")}
    for index in range(spec.layer_count):
        matrices = {
            role: dataclasses.replace(matrix, packed=matrix.packed.copy() if is_read_in_place else matrix.packed)
            for role, matrix in layer.matrices.items()
        }
        units[layer_unit(index)] = Unit(matrices, layer.vectors)
    return Weights(spec, (0, spec.layer_count), precision, units)


def _time_engine(spec: ModelSpec, precision: str, device: Device, has_cpu_experts: bool) -> Speed:
    weights = _weights(spec, precision, has_cpu_experts or device.is_cpu)
    cpu_experts = range(spec.layer_count) if has_cpu_experts else ()
    engine = Engine(weights, default_threads(), device.backend, device.name, cpu_experts=cpu_experts)
    is_small = spec.hidden_size < 1024

    def rate(tokens: int, step: int) -> float:
        cache = engine.new_cache(engine.layers)
        ids = np.random.default_rng(0).integers(0, _DISTINCT_ROWS, tokens).tolist()
        began = time.perf_counter()
        for position in range(0, tokens, step):
            engine.run([Job(cache, position, ids[position : position + step], predict=1)])
        return tokens / (time.perf_counter() - began)

    rate(2, 1)
    decoding = statistics.median(rate(4 if is_small else TOKENS, 1) for _ in range(PAIRS))
    prefill = statistics.median(rate(8 if is_small else PROMPT_TOKENS, engine.backend.batch_tokens) for _ in range(3))
    card_bytes = device.free_bytes - torch.cuda.mem_get_info(device.name)[0] if device.api == "cuda" else 0
    engine.close()
    return Speed(decoding, prefill, card_bytes)


def _speed(spec: ModelSpec, precision: str, device: Device, has_cpu_experts: bool = False) -> Speed:
    return apart(_time_engine, [(spec, precision, device, has_cpu_experts)])[0]


def _spec(model: str, precision: str, card: Device, most_layers: int = 999) -> ModelSpec:
    name, sample = MODELS[model]
    spec = sample_specs.SPECS[sample] if card == STAND_IN else built_in(name)[1]
    room_bytes = _WEIGHTS_SHARE * card.free_bytes - unit_bytes(spec, "head", precision)
    fitting = int(room_bytes // unit_bytes(spec, layer_unit(0), precision))
    return replace(spec, layers=spec.layers[: min(fitting, most_layers)])


def _checks(names: list[str], devices: list[Device]) -> Iterator[Row]:
    for name in names:
        if name not in CHECKS:
            raise SystemExit(f"There is no check {name}. There are: {', '.join(CHECKS)}.")
    for device in devices:
        outcomes = checkup.run_all([CHECKS[name] for name in names], device, default_threads())
        for name, outcome in zip(names, outcomes, strict=True):
            yield Row(f"{device.name}: check {name}", outcome.has_passed, "", at_least=1, detail=outcome.text)


def _shape(model: str, precisions: list[str], card: Device, portable: Device | None) -> Iterator[Row]:
    (bandwidth,) = apart(measure_bandwidth, [(card.name,)])
    yield Row("memory bandwidth", bandwidth / 1e9, "GB/s", detail=card.label)
    for precision in precisions:
        spec = _spec(model, precision, card)
        layers = (0, spec.layer_count)
        title = f"{MODELS[model][0]} at {precision}"
        read_bytes = layers_work(spec, layers, precision).moved_bytes + head_work(spec, precision).moved_bytes
        speed = _speed(spec, precision, card)
        share = 100 * speed.decoding * read_bytes / bandwidth
        detail = f"{speed.decoding:.1f} tokens/s through {spec.layer_count} layers and the head"
        yield Row(f"{title}: decoding, of the bandwidth", share, "%", SHARES[precision], detail=detail)
        yield Row(f"{title}: prefill", speed.prefill, "tokens/s")
        terms = {"uses_torch": True, "limit_bytes": None, "free_bytes": 2**50, "context": PROMPT_TOKENS}
        budget = plan_memory(spec, layers, precision, device=card, **terms)
        planned_bytes = budget.weight_bytes + budget.working_bytes + budget.cache_bytes // 16
        yield Row(f"{title}: the card's memory, of one stream's budget", speed.card_bytes / planned_bytes, at_most=1)
        if portable is None:
            yield Row(f"{title}: wgpu's decoding to CUDA's", 0, at_least=0.5, detail="wgpu does not find this card")
            continue
        other = _speed(spec, precision, portable)
        detail = f"{other.decoding:.1f} tokens/s, and {other.prefill:.0f} in prefill"
        yield Row(f"{title}: wgpu's decoding to CUDA's", other.decoding / speed.decoding, at_least=0.5, detail=detail)


def _offload(card: Device) -> Iterator[Row]:
    spec = _spec("qwen3", "int4", card, _OFFLOADED_LAYERS)
    split = _speed(spec, "int4", card, has_cpu_experts=True)
    for name, device in (("the CPU", Device()), ("the card", card)):
        other = _speed(spec, "int4", device)
        detail = f"{split.decoding:.1f} tokens/s through {spec.layer_count} layers and the head"
        yield Row(f"experts on the CPU: decoding, to {name} alone", split.decoding / other.decoding, detail=detail)
        yield Row(f"experts on the CPU: prefill, to {name} alone", split.prefill / other.prefill)


def _working(asked: str) -> list[Device]:
    return [gpu for gpu in find_gpus(replace(SAMPLE_TRIAL, asked=asked), threading.Event()).gpus if gpu.layer_s]


def _parts(part: str, chosen: list[str], is_rehearsal: bool) -> Iterator[Row]:
    cards = [STAND_IN] if is_rehearsal else [gpu for gpu in _working("cuda") if gpu.backend == "triton"]
    portables = _working("wgpu")
    if part in ("", "check") and cards + portables:
        yield from _checks(chosen or list(CHECKS), cards[:1] + portables)
        if part:
            return
    if not cards:
        raise SystemExit("Triton runs on no card here. `layerswarm doctor` says why; `gpu-rehearsal` needs none.")
    card = cards[0]
    portable = next((gpu for gpu in portables if is_rehearsal or gpu.model == card.model), None)
    for model in MODELS:
        if part in ("", model):
            yield from _shape(model, chosen or list(SHARES), card, portable)
    if part in ("", "offload"):
        yield from _offload(card)
    if part in ("", "swarm"):
        yield from measure_swarm(Device(card.name, card.backend))


def run(*arguments: str) -> Iterator[Row]:
    is_rehearsal = "rehearsal" in arguments
    part, *chosen = [each for each in arguments if each != "rehearsal"] or [""]
    for row in _parts(part, chosen, is_rehearsal):
        is_speed = row.unit in ("%", "x")  # in a rehearsal it means nothing, and so has no target
        yield dataclasses.replace(row, at_least=None) if is_rehearsal and is_speed else row
