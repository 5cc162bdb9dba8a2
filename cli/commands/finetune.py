"""`layerswarm finetune`."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerswarm.cli import options
from layerswarm.cli.commands.chat import choose_model
from layerswarm.cli.console import PLAIN_PROGRESS_S, rich_console, track
from layerswarm.cli.options import expand_home, option
from layerswarm.common.system.loop import run_loop

if TYPE_CHECKING:
    from layerswarm.client.training.finetuning import Finetuning

log = logging.getLogger(__name__)


def finetune(
    data: Annotated[
        Path, typer.Argument(metavar="DATA.jsonl", help='A {"messages": [...]} on each line.', callback=expand_home)
    ],
    out: Annotated[Path, option("--out", "The adapter's folder. A run that is in it goes on.", "FOLDER")],
    model: options.Model = None,
    join: options.Join = None,
    steps: Annotated[int | None, option("--steps", "How many batches (default: three epochs).", "N")] = None,
    rank: Annotated[int, option("--rank", "The adapter's rank. Its alpha is twice that.", "R")] = 16,
    learning_rate: Annotated[float, option("--learning-rate", "At the start; it falls to 0.", "X")] = 2e-4,
    batch_size: Annotated[int, option("--batch-size", "Conversations in a step.", "N")] = 8,
    seed: Annotated[int, option("--seed", "For the adapter's start and the data's order.", "N")] = 0,
    modules: Annotated[
        str, option("--modules", "Which to adapt (default: those of attention and MLPs).", "q_proj,v_proj")
    ] = "",
    validation: Annotated[
        Path | None,
        option(
            "--validation", "Data for the validation loss (default: some held-out lines).", "FILE", callback=expand_home
        ),
    ] = None,
    save_every: Annotated[int, option("--save-every", "Steps between validations and checkpoints.", "N")] = 25,
    wait: options.Wait = 10,
    min_precision: options.MinPrecision = None,
    trust: options.Trust = None,
    home: options.Home = None,
    secret_file: options.SecretFile = None,
    verbose: options.Verbose = False,
) -> None:
    """Train a LoRA adapter through the swarm. Every node on the route sees the data and the adapter."""
    from layerswarm.client import AsyncSwarm
    from layerswarm.client.training.recipe import Recipe

    names = tuple(modules.replace(",", " ").split())
    recipe = Recipe(steps, rank, learning_rate, batch_size, seed, names, save_every)
    chosen = choose_model(model, join or [], home, secret_file, trust)

    async def train() -> None:
        swarm = AsyncSwarm(
            chosen,
            join or [],
            secret_file=secret_file,
            wait=wait,
            min_precision=min_precision.value if min_precision else None,
            trust=trust,
            home=home,
            track=track,
        )
        async with swarm:
            await _run(await swarm.prepare_finetuning(data, out, recipe, validation))

    run_loop(train())


async def _run(run: "Finetuning") -> None:
    weights = sum(each.size for each in run.trainer.lora.tensors.values())
    log.info(
        "Training %s weights on %d sequences, and validating on %d. Every node on the route sees them.",
        f"{weights:,}",
        len(run.examples),
        len(run.held_out),
    )
    if run.steps_done:
        log.info("Going on after step %d of %d.", run.steps_done, run.step_count)
    try:
        with (_bar if sys.stderr.isatty() else _lines)(run) as show:
            await run.run(show)
    finally:
        if 0 < run.steps_done < run.step_count:
            log.info("Stopped after step %d. The same command goes on from its last checkpoint.", run.steps_done)
    print(run.folder.path)


@contextmanager
def _bar(run: "Finetuning") -> Iterator[Callable[[], None]]:
    from rich import progress

    columns = (
        progress.TextColumn("Training"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=rich_console(), redirect_stdout=False, speed_estimate_period=3600) as bar:
        task = bar.add_task("", total=run.step_count, completed=run.steps_done)
        yield lambda: bar.update(task, completed=run.steps_done, description=f"loss {run.losses.training[-1]:.4g}")


@contextmanager
def _lines(run: "Finetuning") -> Iterator[Callable[[], None]]:
    due_at = time.monotonic()

    def show() -> None:
        nonlocal due_at
        if time.monotonic() >= due_at or run.steps_done == run.step_count:
            due_at = time.monotonic() + PLAIN_PROGRESS_S
            log.info("Step %d of %d: loss %.4g.", run.steps_done, run.step_count, run.losses.training[-1])

    yield show
