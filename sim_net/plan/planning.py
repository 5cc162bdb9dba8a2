"""A plan for some machines: the precision, each one's layers and needs, and the speed."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from layerswarm.common.units import Range, format_ranges
from layerswarm.engine.cuda.coverage import lacking_blocks
from layerswarm.engine.devices.selection import Device
from layerswarm.model.formats import state_bytes, table_bytes, unit_bytes, weight_bytes
from layerswarm.model.gguf.own_values import as_served, has_own_values, stored_bytes
from layerswarm.model.known_specs import is_published_as_fp8
from layerswarm.model.layout import layer_unit
from layerswarm.model.spec import ModelSpec
from layerswarm.node.placement.budget import check_context, footprint
from layerswarm.node.placement.offload import Offload, can_offload
from layerswarm.node.placement.sizing import DEFAULT_CONTEXT
from layerswarm.protocol.messages import Footprint, Memories, Precision
from layerswarm.protocol.transport.address import DEFAULT_PORT
from layerswarm.routing.covering import missing_memory
from layerswarm.routing.estimate import Estimate, Links, Machine, cut_bytes, estimate, place
from layerswarm.routing.holding import LADDER, Holder, memory_needed

PROMPT_TOKENS = 512


def _footprint(spec: ModelSpec, precision: Precision, context: int, device: Device = Device()) -> Footprint:
    return footprint(spec, precision, precision == "float32" or not device.is_cpu, context, True, device)


def _device(spec: ModelSpec, precision: Precision, machine: Machine) -> Device:
    """Where Triton does not run, count plain torch, which needs more than wgpu."""
    if not machine.is_gpu:
        return Device()
    if machine.api == "mps":
        return Device("mps", "torch")
    has_triton = machine.api == "cuda" and precision != "float32" and not lacking_blocks(spec)
    return Device("cuda:0", "triton" if has_triton else "torch", free_bytes=machine.memory_bytes)


def _offload(spec: ModelSpec, precision: Precision, context: int, machine: Machine) -> Offload | None:
    card = _device(spec, precision, machine)
    if machine.host is None or not card.is_card or not can_offload(spec, precision):
        return None
    return Offload(spec, precision, context, card, Memories(machine.memory_bytes, machine.host.memory_bytes))


def _as_cpus(
    spec: ModelSpec, precision: Precision, context: int, machines: Sequence[Machine], *, with_hosts: bool
) -> list[Machine]:
    """A plan places with a CPU's footprint, so a GPU loses what it needs beyond that. It may gain its host's memory."""
    base_bytes = _footprint(spec, precision, context).base_bytes
    placed = {}
    for machine in set(machines):
        memory_bytes = machine.memory_bytes
        if machine.is_gpu:
            own = _footprint(spec, precision, context, _device(spec, precision, machine))
            memory_bytes -= max(0, own.base_bytes - base_bytes)
        offload = _offload(spec, precision, context, machine) if with_hosts else None
        if offload is not None:
            memory_bytes += offload.gain_bytes
        placed[machine] = replace(machine, memory_bytes=max(0, memory_bytes))
    return [placed[machine] for machine in machines]


def _with_cpu_experts(
    spec: ModelSpec, precision: Precision, context: int, machine: Machine, layers: Range | None
) -> Machine:
    offload = _offload(spec, precision, context, machine)
    if offload is None or layers is None:
        return machine
    return replace(machine, cpu_experts=offload.cpu_experts(layers, only_if_needed=True))


def _ladder(spec: ModelSpec, precision: Precision | None) -> tuple[Precision, ...]:
    """Return the precisions to try. A file's own values are never given up to make it fit."""
    return (precision,) if precision and has_own_values(spec) else LADDER


def _download_bytes(spec: ModelSpec, layers: Range, is_fp8: bool) -> int:
    if spec.gguf is not None:
        return stored_bytes(spec, layers)
    size_bytes = weight_bytes(spec, layers, "bf16")  # as most checkpoints are stored
    if is_fp8:  # the embedding and the head are not converted
        size_bytes -= sum(unit_bytes(spec, layer_unit(index), "bf16") for index in range(*layers)) // 2
    return size_bytes + table_bytes(spec, layers, "bf16") // (2 if is_fp8 else 1)


def describe_machine(machine: Machine) -> dict[str, Any]:
    host = {}
    if machine.host is not None:
        host = {"host_memory_bytes": machine.host.memory_bytes, "cpu_experts": sorted(machine.cpu_experts)}
    return {
        "name": machine.name,
        "memory_bytes": machine.memory_bytes,
        "bandwidth_bytes_per_s": machine.bandwidth_bytes_per_s,
        "guess": machine.guess,
        **host,
    }


@dataclass(frozen=True)
class Plan:
    """A model laid out over some machines at one precision, with the layers for which they have no memory."""

    model: str
    spec: ModelSpec
    precision: Precision
    context: int
    held: list[tuple[Machine, Range | None]]
    missing: list[Range]
    fits_at: list[Precision]
    is_fp8: bool = False  # as the checkpoint is stored

    def speed(self, links: Links) -> Estimate | None:
        return estimate(self.spec, self.precision, self.held, links, self.context, min(PROMPT_TOKENS, self.context))

    def as_json(self, links: Links) -> dict[str, Any]:
        speed = self.speed(links)
        route = [{"machine": int(hop.peer_id), "layers": hop.layers} for hop in speed.route] if speed else []
        return {
            "model": self.model,
            "layers": self.spec.layer_count,
            "fits": not self.missing,
            "fits_at": self.fits_at,
            "precision": self.precision,
            "own_values": has_own_values(self.spec),
            "context": self.context,
            "missing": self.missing,
            "missing_memory_bytes": self._missing_memory() if self.missing else {},
            "gap_memory_bytes": list(map(self._memory_needed, self.missing)),
            "bytes_per_cut": cut_bytes(self.spec, self.precision),
            "machines": [self._describe(index) for index in range(len(self.held))],
            "route": route,
            "estimates": self._describe_speed(speed) if speed else None,
        }

    def _describe_speed(self, speed: Estimate) -> dict[str, Any]:
        return {
            "prompt_tokens": min(PROMPT_TOKENS, self.context),
            "first_token_s": speed.first_token_s.value,
            "first_token_limited_by": speed.first_token_s.limited_by,
            "tokens_per_second": speed.tokens_per_s.value,
            "tokens_per_second_limited_by": speed.tokens_per_s.limited_by,
            "tokens_per_second_at_context": speed.tokens_per_s_at_context,
            "pipeline_tokens_per_second": speed.pipeline_tokens_per_s.value,
            "pipeline_limited_by": speed.pipeline_tokens_per_s.limited_by,
        }

    def _memory_needed(self, layers: Range, device: Device = Device()) -> int:
        sizes = _footprint(self.spec, self.precision, self.context, device)
        return memory_needed(sizes, layers, self.spec.layer_count)

    def _missing_memory(self) -> dict[Precision, int]:
        sizes = {each: _footprint(self.spec, each, self.context) for each in _ladder(self.spec, self.precision)}
        count = self.spec.layer_count
        missing: dict[Precision, int] = {}
        for precision in sizes:
            given = [machine for machine, _ in self.held]
            machines = _as_cpus(self.spec, precision, self.context, given, with_hosts=True)
            holders = [
                Holder(f"{index:06}", count, None, memory_bytes=machine.memory_bytes, footprints=sizes, is_new=True)
                for index, machine in enumerate(machines)
            ]
            missing |= missing_memory(holders, {precision: sizes[precision]})
        return missing

    def _describe(self, index: int) -> dict[str, Any]:
        machine, layers = self.held[index]
        spec = self.spec
        described = describe_machine(machine) | {"layers": layers}
        if layers is None:
            return described
        is_first = not any(earlier for _, earlier in self.held[:index])
        opening = ["create", self.model] if is_first else ["join", "INVITE"]
        joining = [] if is_first else ["--join", f"FIRST_MACHINE:{DEFAULT_PORT}"]
        flags = ["--layers", format_ranges(layers)]
        if not has_own_values(spec):
            flags += ["--precision", self.precision]
        flags += ["--context", str(self.context), "--memory", f"{-(-machine.memory_bytes // 10**6)}MB"]
        if machine.host is not None and machine.cpu_experts:
            flags += ["--host-memory", f"{-(-machine.host.memory_bytes // 10**6)}MB"]
        return described | {
            "download_bytes": _download_bytes(spec, layers, self.is_fp8),
            "disk_bytes": weight_bytes(spec, layers, self.precision) + table_bytes(spec, layers, self.precision),
            "kv_bytes": state_bytes(spec, layers, self.precision, self.context),
            "least_memory_bytes": self._memory_needed(layers, _device(spec, self.precision, machine)),
            "command": shlex.join(["layerswarm", "node", self.model, *flags, *joining]),
            "private_command": shlex.join(["layerswarm", *opening, *flags]),
        }


def make_plan(
    model: str,
    spec: ModelSpec,
    machines: Sequence[Machine],
    precision: Precision | None = None,
    context: int | None = None,
    *,
    is_fp8: bool | None = None,  # by default, as the well-known model of this name
) -> Plan:
    """Without a precision, take a GGUF's own values, or the highest that covers the model, or else `int4`."""
    check_context(spec, context)
    if is_fp8 is None:
        is_fp8 = is_published_as_fp8(model)
    spec, precision = as_served(spec, precision)
    tokens = context or min(DEFAULT_CONTEXT, spec.context)
    ladder = dict.fromkeys((*_ladder(spec, precision), precision or LADDER[0]))
    sizes = {each: _footprint(spec, each, tokens) for each in ladder}

    def place_all(*, with_hosts: bool) -> dict[Precision, tuple[list[Range | None], list[Range]]]:
        as_cpus = {each: _as_cpus(spec, each, tokens, machines, with_hosts=with_hosts) for each in ladder}
        return {each: place(as_cpus[each], spec.layer_count, each, sizes[each]) for each in ladder}

    placements = place_all(with_hosts=False)
    _, missing = placements[precision or LADDER[-1]]
    if missing and any(machine.host for machine in machines):  # as with `--experts-on auto`
        placements = place_all(with_hosts=True)
    fits_at = [each for each, (_, missing) in placements.items() if not missing]
    chosen = precision or next(iter(fits_at), LADDER[-1])
    ranges, missing = placements[chosen]
    held = [
        (_with_cpu_experts(spec, chosen, tokens, machine, layers), layers)
        for machine, layers in zip(machines, ranges, strict=True)
    ]
    return Plan(model, spec, chosen, tokens, held, missing, fits_at, is_fp8)
