"""`layerswarm plan`."""

import asyncio
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layerswarm.cli import options
from layerswarm.cli.console import track
from layerswarm.cli.options import expand_home, option
from layerswarm.common.errors import LocalError, printable
from layerswarm.common.system.loop import run_loop
from layerswarm.common.units import format_ranges, format_size, parse_duration, parse_rate
from layerswarm.model.cache import resolve_cache
from layerswarm.protocol.identity.saved_swarm import saved_unless_told

if TYPE_CHECKING:
    from layerswarm.protocol.messages import Precision
    from layerswarm.routing.estimate import Links, Machine
    from layerswarm.sim_net.plan.choices import Choice
    from layerswarm.sim_net.plan.planning import Plan

log = logging.getLogger(__name__)

_MODEL = "A hub name, a folder, a GGUF, or a known model such as qwen3.5-27b (default: all known ones)."
_MACHINE = (
    'A preset such as rtx3090x2 or m4-pro-48gb, "this", or "memory=64GB,bandwidth=50GB/s". May be repeated '
    "(default: the swarm's nodes, or else this machine)."
)


def plan(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=_MODEL)] = None,
    machine: Annotated[list[str] | None, option("--machine", _MACHINE, "SPEC")] = None,
    rtt: Annotated[str, option("--rtt", "The round trip between two machines.", "TIME")] = "1ms",
    bandwidth: Annotated[str, option("--bandwidth", "Of the links between machines.", "RATE")] = "1Gbit",
    precision: Annotated[
        options.PrecisionName | None, option("--precision", "Default: a GGUF's own values, or the best that fits.")
    ] = None,
    context: Annotated[int | None, option("--context", "The longest stream to have room for.", "N", min=1)] = None,
    plot: Annotated[
        Path | None, option("--plot", "Draw speed against round-trip time.", "FILE", callback=expand_home)
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
    verbose: options.Verbose = False,
    join: options.Join = None,
    secret_file: options.SecretFile = None,
) -> None:
    """Estimate which models fit some machines, or whether one does, and how fast they will be."""
    from layerswarm.model.checkpoint import open_layout
    from layerswarm.model.known_specs import built_in
    from layerswarm.routing.estimate import Links
    from layerswarm.sim_net.plan.choices import find_choices, suggest_choice
    from layerswarm.sim_net.plan.machines import read_machines
    from layerswarm.sim_net.plan.planning import describe_machine, make_plan

    links = Links(parse_duration(rtt), parse_rate(bandwidth))
    if links.bytes_per_s < 1:
        raise LocalError("--bandwidth must be above 0, such as 100Mbit.")
    if machine:
        machines = read_machines(machine)
    elif join or secret_file or saved_unless_told(join, secret_file, home):
        machines = run_loop(_read_members(join, home, secret_file))
    else:
        log.info("This plan is for this machine alone. Describe yours and your friends' with --machine.")
        machines = read_machines(["this"])
    chosen: Precision | None = precision.value if precision else None
    made: Plan | None
    if model is not None:
        known = None if os.path.exists(model) else built_in(model)
        if known is not None:
            made = make_plan(*known, machines, chosen, context)
        else:
            layout = open_layout(model, resolve_cache(None, home))
            made = make_plan(model, layout.spec, machines, chosen, context, is_fp8=layout.is_fp8)
        facts = made.as_json(links)
        parts = [_format(facts, _terms(made))]
    else:
        choices = find_choices(machines, links, chosen, context)
        made = suggest_choice(choices).plan if choices else None
        facts = {
            "machines": list(map(describe_machine, machines)),
            "models": [each.plan.as_json(links) for each in choices],
            "suggested": made.model if made else None,
        }
        parts = [_format_choices(choices, machines)]
        if made is not None:
            parts.append(f"A good start: {_format(made.as_json(links), _terms(made))}")
    if plot is not None:
        _draw(made, links, plot)
    print(json.dumps(facts, indent=2) if as_json else "\n\n".join([*parts, *_caveats(machines)]))


async def _read_members(join: list[str] | None, home: Path | None, secret_file: Path | None) -> "list[Machine]":
    from layerswarm.client.discovery.connection import joined
    from layerswarm.client.discovery.saved_model import locate_model
    from layerswarm.client.discovery.survey import survey
    from layerswarm.model.checkpoint import open_spec
    from layerswarm.sim_net.plan.machines import MAX_MACHINES
    from layerswarm.sim_net.plan.members import machines_of

    specs = {}
    async with joined(join, home, secret_file) as connection:
        models = await survey(connection)
        if not models:
            raise LocalError("No node of the swarm serves a model now. Describe the machines with --machine.")
        saved = connection.saved
        if saved is not None:
            cache = resolve_cache(None, home)
            model = await locate_model(saved, cache, connection.ensure_joined, track)
            specs[saved.invite.fingerprint] = await asyncio.to_thread(open_spec, model, cache)
    log.info("This plan is for the nodes that run now, with the memory that each has been given.")
    return machines_of(models, specs)[:MAX_MACHINES]


def _terms(made: "Plan") -> str:
    from layerswarm.model.gguf.own_values import format_terms

    return format_terms(made.spec, made.precision)


def _draw(made: "Plan | None", links: "Links", path: Path) -> None:
    if made is None or made.missing:
        log.warning("There is no plot, since the model does not fit.")
        return
    from layerswarm.sim_net.plan.plots import plot_speed

    plot_speed({f"{printable(made.model, 60)} {_terms(made)}": made}, links, path)


def _caveats(machines: "Sequence[Machine]") -> list[str]:
    numbers: dict[str, list[str]] = {}  # of the machines, by what was guessed
    for number, each in enumerate(machines, 1):
        if each.guess:
            numbers.setdefault(each.guess, []).append(str(number))
    lines = [f"Machine {', '.join(which)}: {guess}." for guess, which in numbers.items()]
    if any(each.is_gpu for each in machines):
        lines.append("The GPU path has not been measured: the figures for GPUs are what their hardware would allow.")
    return ["\n".join(lines)] if lines else []


def _format_choices(choices: "Sequence[Choice]", machines: "Sequence[Machine]") -> str:
    memory = format_size(sum(each.total_bytes for each in machines))
    if not choices:
        return (
            f"None of the well-known models fits in {memory}. A shorter --context needs less, and so does a small "
            "model: layerswarm plan HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    rows = [["model", "precision", "weights", "context", "hops", "tokens/s", "at int4"]]
    for each in choices:
        figures = [format_size(each.size_bytes), str(each.plan.context), str(each.hops), f"{each.tokens_per_s:.1f}"]
        at_int4 = "" if each.int4_tokens_per_s is None else f"{each.int4_tokens_per_s:.1f}"
        rows.append([each.name, each.plan.precision, *figures, at_int4])
    heading = f"These fit in {memory}, the largest first. `layerswarm plan MODEL` has the details of each.\n"
    return "\n".join([heading, *_table(rows)])


def _format(facts: dict[str, Any], held: str) -> str:
    model = f"{printable(facts['model'])} ({facts['layers']} layers)"
    terms = f"{held}, with a context of {facts['context']} tokens"
    if not facts["fits"]:
        verdict = f"{model} does not fit {terms}: layers {format_ranges(*facts['missing'])} are left over."
        return "\n".join([verdict, *_remedies(facts)])
    hops = [f"{hop['machine'] + 1} ({format_ranges(hop['layers'])})" for hop in facts["route"]]
    lines = [
        f"{model} fits {terms}.\n",
        *_machine_table(facts["machines"]),
        f"\nRoute: machine {' -> '.join(hops)}. Each cut carries {facts['bytes_per_cut']:,} bytes a token.",
        "\nEstimates, without draft tokens:",
        *_estimates(facts["estimates"]),
        "\nCommands. The first prints the INVITE. Without --layers, nodes choose theirs and close gaps.",
    ]
    for number, machine in enumerate(facts["machines"], 1):
        if machine["layers"]:
            lines.append(f"  {number}: {machine['private_command']}")
    return "\n".join(lines)


def _remedies(facts: dict[str, Any]) -> list[str]:
    """Return a line for each way to make a model fit."""
    lines = []
    if facts["fits_at"]:
        lines.append(f"It fits at {', '.join(facts['fits_at'])}.")
    if len(facts["missing"]) > 1:
        each_gap = ", ".join(map(format_size, facts["gap_memory_bytes"]))
        lines.append(f"A further machine for each of those ranges would need {each_gap}.")
    missing = {name: format_size(size) for name, size in facts["missing_memory_bytes"].items() if size}
    sizes = [size if facts["own_values"] else f"{size} at {name}" for name, size in missing.items()]
    if sizes:
        lines.append(f"One more machine would need {', '.join(sizes)}. A shorter --context needs less.")
    return lines


def _machine_table(machines: list[dict[str, Any]]) -> list[str]:
    rows = [["machine", "memory", "layers", "download", "disk", "KV cache"]]
    for number, each in enumerate(machines, 1):
        sizes = [format_size(each[key]) if key in each else "" for key in ("download_bytes", "disk_bytes", "kv_bytes")]
        layers = format_ranges(each["layers"]) if each["layers"] else "none"
        rows.append([f"{number} {each['name']}", format_size(each["memory_bytes"]), layers, *sizes])
    notes = [
        f"Machine {number} keeps the experts of {len(each['cpu_experts'])} layers in "
        f"{format_size(each['host_memory_bytes'])} of main memory."
        for number, each in enumerate(machines, 1)
        if each.get("cpu_experts")
    ]
    return [*_table(rows), *notes]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _estimates(speed: dict[str, Any]) -> list[str]:
    return [
        f"  first token: {speed['first_token_s']:.2f} s after {speed['prompt_tokens']} tokens of prompt, "
        f"limited by {speed['first_token_limited_by']}",
        f"  one stream: {speed['tokens_per_second']:.1f} tokens/s, "
        f"limited by {speed['tokens_per_second_limited_by']}; "
        f"{speed['tokens_per_second_at_context']:.1f} at the full context",
        f"  this route's full pipeline: {speed['pipeline_tokens_per_second']:.0f} tokens/s with enough streams, "
        f"limited by {speed['pipeline_limited_by']}",
    ]
