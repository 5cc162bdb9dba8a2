"""`layerswarm sim`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerswarm.cli import options
from layerswarm.cli.options import expand_home, option
from layerswarm.common.errors import LocalError
from layerswarm.model.cache import resolve_cache

if TYPE_CHECKING:
    from layerswarm.client.options import Options
    from layerswarm.protocol.messages import Precision

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Explain in one paragraph why bees live in swarms."
_SCENARIO = "A TOML file, or one of: lan, internet, churn, mixed-hardware."


def sim(
    model: Annotated[str | None, option("--model", "As for node (default: SmolLM2-135M).", "MODEL")] = None,
    nodes: Annotated[int, option("--nodes", "Processes to start; two hold each layer.", "N", min=2, max=64)] = 5,
    prompt: Annotated[str, option("--prompt", "What to ask.", "TEXT")] = DEFAULT_PROMPT,
    max_tokens: Annotated[int, option("--max-tokens", "The longest answer.", "N", min=1)] = 100,
    temperature: options.Temperature = 0.0,
    seed: options.Seed = None,
    precision: Annotated[
        options.PrecisionName | None, option("--precision", "Default: a GGUF's own values, or else bf16.")
    ] = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    home: options.Home = None,
    cache: options.Cache = None,
    scenario: Annotated[str | None, typer.Argument(metavar="SCENARIO", help=_SCENARIO)] = None,
    report: Annotated[
        Path | None, option("--report", "Write a scenario's report as an HTML page.", "FILE", callback=expand_home)
    ] = None,
    keep: Annotated[bool, option("--keep", "Leave the swarm up afterwards, for chat or gateway.")] = False,
    context: typer.Context = None,  # type: ignore[assignment]
    verbose: options.Verbose = False,
) -> None:
    """Run a swarm on this machine. Without a scenario, ask it something and kill a node in mid-answer."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    if scenario is not None:
        from layerswarm.sim_net.scenarios.scenario import read_scenario

        names = ("nodes", "prompt", "max_tokens", "temperature", "precision", "threads")
        if context and any(getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE" for name in names):
            raise LocalError("A scenario sets its own nodes and load. Beside it, give only --model and --seed.")
        script = read_scenario(scenario)
        if seed is not None:
            script.seed = seed
        from layerswarm.cli.scenario import run_scenario

        chosen_model = model or _beside(scenario, script.model) or DEFAULT_MODEL
        run_scenario(scenario, script, chosen_model, resolve_cache(cache, home), report, as_json, keep)
        return
    if report is not None:
        raise LocalError("--report needs a scenario, such as: layerswarm sim lan --report lan.html")
    if not prompt.strip():
        raise LocalError("The prompt is empty.")
    from layerswarm.cli.demo import Demo, run_demo

    chosen: Options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed or 0}
    held_at: Precision | None = precision.value if precision else None
    demo = Demo(model or DEFAULT_MODEL, nodes, held_at, threads or options.default_threads(), prompt, chosen)
    run_demo(demo, resolve_cache(cache, home), as_json, keep)


def _beside(scenario: str, model: str | None) -> str | None:
    """A folder or file that a scenario names is looked for beside its file."""
    if not model:
        return model
    path = Path(scenario).parent / model
    return str(path) if path.exists() else model
