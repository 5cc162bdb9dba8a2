"""`layerswarm sim`: without a scenario, a swarm answers, loses a node halfway, and finishes all the same."""

import asyncio
import itertools
import json
import logging
import random
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerswarm.cli import options
from layerswarm.cli.console import track
from layerswarm.cli.options import option
from layerswarm.cli.status import format_model, read_status
from layerswarm.cli.text import format_route, print_answer
from layerswarm.model.cache import resolve_cache
from layerswarm.protocol.errors import LocalError, SwarmError

if TYPE_CHECKING:
    from layerswarm.client import Stream, Swarm, Token
    from layerswarm.client.options import Options
    from layerswarm.sim_net.processes import LocalSwarm

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Explain in one paragraph why bees live in swarms."
_SCENARIO = "A TOML file, or one of: lan, internet, churn, mixed-hardware."


def sim(
    model: Annotated[str | None, option("--model", "A hub name or a folder (default: SmolLM2-135M).", "MODEL")] = None,
    nodes: Annotated[int, option("--nodes", "Processes to start; two hold each layer.", "N", min=2, max=64)] = 5,
    prompt: Annotated[str, option("--prompt", "What to ask.", "TEXT")] = DEFAULT_PROMPT,
    max_tokens: Annotated[int, option("--max-tokens", "The longest answer.", "N", min=1)] = 100,
    temperature: options.Temperature = 0.0,
    seed: options.Seed = None,
    precision: options.Precision = options.PrecisionName.bf16,
    threads: options.Threads = None,
    as_json: options.Json = False,
    home: options.Home = None,
    cache: options.Cache = None,
    scenario: Annotated[str | None, typer.Argument(metavar="[SCENARIO]", help=_SCENARIO)] = None,
    report: Annotated[Path | None, option("--report", "Write a scenario's report as an HTML page.", "FILE")] = None,
    keep: Annotated[bool, option("--keep", "Leave the swarm up afterwards, for chat or gateway.")] = False,
    context: typer.Context = None,  # type: ignore[assignment]
) -> None:
    """Run a swarm on this machine. Without a scenario, ask it something and kill a node in mid-answer."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    if scenario is not None:
        from layerswarm.sim_net.scenario import read_scenario

        names = ("nodes", "prompt", "max_tokens", "temperature", "precision", "threads")
        if context and any(getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE" for name in names):
            raise LocalError("A scenario sets its own nodes and load. Beside it, give only --model and --seed.")
        script = read_scenario(scenario)
        script.seed = script.seed if seed is None else seed
        from layerswarm.cli.scenario import run_scenario

        chosen_model = model or _beside(scenario, script.model) or DEFAULT_MODEL
        run_scenario(scenario, script, chosen_model, resolve_cache(cache, home), report, as_json, keep)
        return
    if report is not None:
        raise LocalError("--report needs a scenario, such as: layerswarm sim lan --report lan.html")
    model = model or DEFAULT_MODEL
    from layerswarm.client import Swarm
    from layerswarm.client.options import read_options
    from layerswarm.engine.loading import Loader
    from layerswarm.model.checkpoint import open_checkpoint
    from layerswarm.sim_net.processes import LocalSwarm, even_ranges

    if not prompt.strip():
        raise LocalError("The prompt is empty.")
    chosen: Options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed or 0}
    read_options(chosen, random.Random())  # refuse them before any process starts
    cache = resolve_cache(cache, home)
    checkpoint = open_checkpoint(model, cache)
    count = checkpoint.spec.layer_count
    if nodes > 2 * count:
        raise LocalError(f"This model has {count} layers, so it can keep at most {2 * count} nodes busy, not {nodes}.")
    Loader(checkpoint, precision.value, cache, track).prepare((0, count))

    show = _Narrator(quiet=as_json)
    with LocalSwarm(model, cache) as local:
        show.line(f"Starting {nodes} node processes on loopback...")
        ranges = even_ranges(count, nodes - nodes // 2) + even_ranges(count, nodes // 2)
        local.start_all(ranges, precision=precision.value, threads=threads or options.default_threads())
        for served in asyncio.run(read_status(local.addresses[:1], local.folder / "observer")):
            show.line(f"\n{format_model(served)}\n")
        show.line("First an undisturbed run, to compare with...")
        # Two identities, so that the second run gets nothing from the first one's prefix cache.
        with Swarm(model, local.addresses[:1], home=local.folder / "reference", cache=cache, audit=0) as swarm:
            reference = list(_ask(swarm, prompt, chosen))
        with Swarm(model, local.addresses[:1], home=local.folder / "client", cache=cache, audit=0) as swarm:
            show.line(f"\n> {prompt}\n")
            run = _run_disturbed(_ask(swarm, prompt, chosen), local, len(reference) // 2, show)
        _report(run, reference, show, as_json)
        if keep:
            from layerswarm.cli.scenario import keep_up

            keep_up(model, local.addresses[0])


def _beside(scenario: str, model: str | None) -> str | None:
    """A folder that a scenario names is looked for beside its file."""
    return str(folder) if model and (folder := Path(scenario).parent / model).is_dir() else model


def _report(run: "_Run", reference: "list[Token]", show: "_Narrator", as_json: bool) -> None:
    matches = [token.id for token in run.tokens] == [token.id for token in reference]
    if as_json:
        print(json.dumps(run.as_json() | {"matches_reference": matches}, indent=2), flush=True)
    pause = f", including a pause of {run.longest_pause_s:.2f} s for the failover" if run.stream.failovers else ""
    show.line(f"\n\n{len(run.tokens)} tokens at {run.tokens_per_second:.1f} tokens per second{pause}.")
    if not matches:
        raise SwarmError("The tokens differ from those of the undisturbed run.")
    same_bits = ", and so do their log-probabilities, bit for bit" * (run.tokens == reference)
    show.line(f"The tokens equal those of the undisturbed run{same_bits}.")


@dataclass(frozen=True)
class _Narrator:
    quiet: bool

    def line(self, text: str) -> None:
        print(text, file=sys.stderr if self.quiet else sys.stdout, flush=True)

    def answer(self, text: str) -> None:
        if not self.quiet:
            print_answer(text)


@dataclass(frozen=True)
class _Run:
    stream: "Stream"
    tokens: "list[Token]"
    times: list[float]

    @property
    def tokens_per_second(self) -> float:
        return (len(self.times) - 1) / max(self.times[-1] - self.times[0], 1e-9)

    @property
    def longest_pause_s(self) -> float:
        return max((later - earlier for earlier, later in itertools.pairwise(self.times)), default=0.0)

    def as_json(self) -> dict[str, object]:
        return {
            "text": self.stream.text,
            "tokens": len(self.tokens),
            "tokens_per_second": self.tokens_per_second,
            "longest_pause_s": self.longest_pause_s,
            "failovers": self.stream.failovers,
        }


def _ask(swarm: "Swarm", prompt: str, chosen: "Options") -> "Stream":
    if swarm.tokenizer.template.exists:
        return swarm.chat([{"role": "user", "content": prompt}], **chosen)
    return swarm.generate(prompt, **chosen)


def _run_disturbed(stream: "Stream", local: "LocalSwarm", kill_after: int, show: _Narrator) -> _Run:
    logging.getLogger("layerswarm.client").setLevel(logging.ERROR)  # the narrator tells of the failover
    run, route, victim = _Run(stream, [], []), stream.route[:0], None
    for token in stream:
        run.tokens.append(token)
        run.times.append(time.perf_counter())
        if route != stream.route:
            news = f"\n\n*** Killed node {victim} with SIGKILL ***\nNew route" if victim else "Route"
            route = stream.route
            show.line(f"{news}: {format_route(route)}\n")
        show.answer(token.text)
        if len(run.tokens) == kill_after:
            victim = route[len(route) // 2]
            local.by_id(victim.peer_id).process.kill()
    return run
