"""Seeded troubles in virtual time, on five tiny models in turn.

`chaos-FIRST-STOP` runs the seeds from FIRST up to STOP on one core, and `chaos-SEED` replays one with its log. A
model's name after `chaos`, as in `chaos-recurrent`, takes that model for every seed.
"""

import gc
import logging
import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.report import Row
from layerswarm.sim_net.testing.chaos import Chaos, ChaosError, Outcome

SEEDS = 10_000
SEEDS_OF_ONE_MODEL = 1000
BATCH = 500
MODELS = ("dense", "recurrent", "windowed", "gguf", "sparse")


def _save_model(name: str, parent: Path) -> Path:
    """The windowed one has experts too, the sparse one latent attention, and the GGUF is of a recurrent model."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support import checkpoints, families, gguf_models  # here, so that the workers do without torch

    if name == "dense":
        return checkpoints.tiny_llama(parent)
    if name == "gguf":
        return gguf_models.recurrent_gguf(parent)
    return families.save({"recurrent": "qwen3.5", "windowed": "gpt-oss", "sparse": "deepseek-v32"}[name], parent)[0]


def _model_of(seed: int, names: list[str]) -> str:
    """Each model gets an even seed and an odd one in turn."""
    return names[seed // 2 % len(names)]


def _run_seeds(models: dict[str, Path], seeds: range) -> list[Outcome | str]:
    gc.set_threshold(50_000, 20, 20)
    logging.getLogger("layerswarm").addHandler(logging.NullHandler())
    outcomes: list[Outcome | str] = []
    with TemporaryDirectory() as home:
        chaos_on = cache(lambda name: Chaos(models[name], Path(home)))
        for seed in seeds:
            name = _model_of(seed, list(models))
            try:
                outcomes.append(chaos_on(name).run(seed))
            except ChaosError as error:
                outcomes.append(f"{name}: {error}")
                print(outcomes[-1], flush=True)
    return outcomes


def run(*arguments: str) -> Iterator[Row]:
    names = [name for name in MODELS if name in arguments] or list(MODELS)
    numbers = [int(each) for each in arguments if each.isdigit()]
    if len(numbers) == 1:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("layerswarm").setLevel(logging.INFO)
        numbers.append(numbers[0] + 1)
        names = [_model_of(numbers[0], names)]
    seeds = range(*numbers) if numbers else range(SEEDS if len(names) > 1 else SEEDS_OF_ONE_MODEL)
    with TemporaryDirectory() as folder:
        run_seeds = partial(_run_seeds, {name: _save_model(name, Path(folder)) for name in names})
        if numbers:
            outcomes = run_seeds(seeds)
        else:
            batches = [seeds[first : first + BATCH] for first in seeds[::BATCH]]
            with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
                outcomes = [each for some in pool.map(run_seeds, batches) for each in some]
    yield from _rows(outcomes, Counter(_model_of(seed, names) for seed in seeds))


def _rows(outcomes: list[Outcome | str], models: Counter[str]) -> Iterator[Row]:
    good = [each for each in outcomes if isinstance(each, Outcome)]

    def total(name: str) -> int:
        return sum(getattr(each, name) for each in good)

    detail = ", ".join(f"{count} {name}" for name, count in models.items())
    broken = len(outcomes) - len(good)
    yield Row(f"seeds that break a promise, of {len(outcomes)}", broken, "", at_most=0, detail=detail)
    detail = f"{total('failovers')} failovers; {total('errors')} ended in a typed error, with no route"
    yield Row("streams", total("streams"), "", detail=detail)
    yield Row("streams audited exactly", total("audited"), "")
    yield Row("streams with a grammar", total("with_grammar"), "")
    yield Row("accepted draft tokens", total("drafts_accepted"), "")
    for name, count in sorted(sum((each.mixed_in for each in good), Counter[str]()).items()):
        yield Row(name, count, "")
