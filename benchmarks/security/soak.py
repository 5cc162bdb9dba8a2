"""An hour of real processes with churn and 16 clients, on a tiny recurrent model so that there are many streams.

`soak-MINUTES` runs for another time.
"""

import asyncio
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.generated import TINY_RECURRENT, generate
from benchmarks.report import Row
from layerswarm.client import AsyncSwarm, SwarmError, Timing, Token
from layerswarm.common.units import Range
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.sim_net.processes import LocalSwarm, NodeProcess
from layerswarm.sim_net.shaping import Shape, ShapedSwarm
from layerswarm.sim_net.testing.questions import GRAMMAR, Question, random_prompt, write_random_adapter

MINUTES = 60
KILL_EVERY_S = 15
THINK_S = 2.0
PROMPTS = 48  # each is asked with two adapters and with none
LINK = Shape(delay_s=0.015)  # far enough for draft tokens to pay
MEMORY = "280MB"
_WORKER = "layerswarm.grammar.worker"
# Only the middle layers' nodes are killed, so the two that are watched carry streams all along.
LASTING = [(0, 2), (4, 6)]
PASSING = [(2, 4), (2, 4), (0, 4), (2, 6)]
CLIENTS = [
    *[{}] * 7,
    *[{"audit": 0.5}] * 2,
    *[{"audit": 1}] * 2,
    *[{"draft": None}] * 2,
    *[{"wire": "int8"}] * 2,
    {"wire": "int8", "audit": 1},
]
GRAMMAR_CLIENTS = (0, 1, 9, 13)  # each has worker processes of its own
FEATURES = ("with an adapter", "with a grammar", "with accepted draft tokens", "audited exactly", "on the int8 wire")


def _questions(model: Path) -> list[Question]:
    rng = random.Random(0)
    checkpoint = open_checkpoint(model, model.parent)
    adapters = [write_random_adapter(checkpoint, model.parent / f"adapter-{seed}", seed) for seed in range(2)]
    questions = []
    for number in range(PROMPTS):
        ids = random_prompt(rng, checkpoint.spec.vocab_size, range(1, 201))
        grammar = GRAMMAR if number % 3 == 0 else None
        question = Question(ids, rng.choice([0.0, 0.8]), number, rng.randint(1, 40), grammar)
        questions += [question._replace(adapter=adapter) for adapter in (None, *adapters)]
    return questions


async def _references(model: Path, questions: list[Question]) -> list[list[Token]]:
    """Return the answers of one undisturbed node, without the ring or draft tokens."""
    with LocalSwarm(model) as local:
        local.start((0, 6))
        options = {"home": local.folder / "client", "audit": 0, "draft": None, "timing": Timing(ring=False)}
        async with AsyncSwarm(model, local.addresses, **options) as client:
            return [await question.answer(client) for question in questions]


class Soak:
    """`samples` holds the memory and the open files of each watched process, over time."""

    def __init__(self, local: LocalSwarm, model: Path, seconds: float) -> None:
        self.counts = Counter[str]()
        self.samples = defaultdict[str, list[tuple[int, int]]](list)
        self._local = local
        self._model = model
        self._rng = random.Random(0)
        questions = _questions(model)
        self._cases = list(zip(questions, asyncio.run(_references(model, questions)), strict=True))
        self._lasting = [self._start(layers, draft=model if layers[1] == 6 else "ngram") for layers in LASTING]
        self._passing = [self._start(layers) for layers in PASSING]
        self._until = time.monotonic() + seconds

    def _start(self, layers: Range, draft: str | Path = "ngram") -> NodeProcess:
        return self._local.start(layers, memory=MEMORY, draft=draft)

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(self._new_client(number)) for number in range(len(CLIENTS))]
            await asyncio.gather(self._churn(), self._sample(), *map(self._keep_asking, range(len(clients)), clients))
            for node in self._local.nodes:
                self.counts["blamed"] += any(client.is_barred(node.peer_id) for client in clients)
                if "Traceback" in node.log:
                    print(node.log, flush=True)
                    self.counts["crashed"] += 1

    def _new_client(self, number: int) -> AsyncSwarm:
        home = self._local.folder / f"client-{number}"
        return AsyncSwarm(self._model, self._local.addresses[:2], home=home, wait=60, **CLIENTS[number])

    async def _keep_asking(self, number: int, client: AsyncSwarm) -> None:
        cases = [case for case in self._cases if case[0].grammar is None or number in GRAMMAR_CLIENTS]
        if number in GRAMMAR_CLIENTS:
            await client.compile(grammar=GRAMMAR)
        while True:
            await asyncio.sleep(min(self._rng.expovariate(1 / THINK_S), self._until - time.monotonic()))
            if time.monotonic() >= self._until:
                return
            await self._ask(client, *self._rng.choice(cases), is_narrow=CLIENTS[number].get("wire") == "int8")

    async def _ask(self, client: AsyncSwarm, question: Question, reference: list[Token], *, is_narrow: bool) -> None:
        """On the int8 wire the answer depends on the cuts, so only audits compare it."""
        stream = question.ask(await client.with_adapter(question.adapter))
        tokens = []
        has_failed = False
        try:
            async for token in stream:
                tokens.append(token)
                await asyncio.sleep(0.02)
        except SwarmError as error:
            print(error, flush=True)
            has_failed = True
        has_failed |= len(tokens) != question.tokens
        differs = not is_narrow and tokens != reference[: len(tokens)]
        self.counts.update(streams=1, failed=has_failed, differing=differs, failovers=stream.failovers)
        used = (question.adapter, question.grammar, stream.guesses_accepted, stream.audited == "exact", is_narrow)
        self.counts.update(feature for feature, is_used in zip(FEATURES, used, strict=True) if is_used)

    async def _churn(self) -> None:
        while time.monotonic() + KILL_EVERY_S < self._until:
            await asyncio.sleep(KILL_EVERY_S)
            victim = self._passing.pop(self._rng.randrange(len(self._passing)))
            await asyncio.to_thread(victim.kill)
            self._passing.append(await asyncio.to_thread(self._start, victim.layers))
            self.counts["kills"] += 1

    async def _sample(self) -> None:
        watched = {f"node {number}": psutil.Process(node.process.pid) for number, node in enumerate(self._lasting, 1)}
        watched["clients"] = psutil.Process()
        while time.monotonic() < self._until:
            for name, process in watched.items():
                self.samples[name].append((process.memory_info().rss, process.num_fds()))
            with suppress(psutil.Error, ValueError):  # a child has just ended, or no worker has started yet
                workers = [each for each in psutil.Process().children() if _WORKER in each.cmdline()]
                largest = max((each.memory_info().rss, each.num_fds()) for each in workers)
                self.samples["largest grammar worker"].append(largest)
            await asyncio.sleep(5)


def _growth(name: str, samples: list[tuple[int, int]]) -> Iterator[Row]:
    third = len(samples) // 3
    for measure, column, scale in (("memory in MB", 0, 1e6), ("open files", 1, 1)):
        warm = statistics.median(each[column] for each in samples[third:-third]) / scale
        last = statistics.median(each[column] for each in samples[-third // 2 :]) / scale
        detail = f"{last:.0f} and {warm:.0f}"
        yield Row(f"{name}: {measure}, last sixth to middle third", last / warm, at_most=1.1, detail=detail)


def run(minutes: str = str(MINUTES)) -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        model = generate(Path(folder) / "recurrent", TINY_RECURRENT, 0.1)
        with ShapedSwarm(model, usual=LINK, tells_callers_apart=False) as local:
            soak = Soak(local, model, 60 * float(minutes))
            asyncio.run(soak.run())
    counts = soak.counts
    detail = f"{counts['streams']} streams, {counts['kills']} kills, {counts['failovers']} failovers"
    yield Row(f"failed streams in {minutes} minutes", counts["failed"], "", at_most=0, detail=detail)
    compared = f"{counts['streams'] - counts['on the int8 wire']} compared"
    yield Row("answers that differ from an undisturbed node's", counts["differing"], "", at_most=0, detail=compared)
    yield Row("nodes that a client blames", counts["blamed"], "", at_most=0)
    yield Row("nodes that logged a traceback", counts["crashed"], "", at_most=0)
    for feature in FEATURES:
        yield Row(f"streams {feature}", counts[feature], "", at_least=1)
    for name, samples in soak.samples.items():
        yield from _growth(name, samples)
