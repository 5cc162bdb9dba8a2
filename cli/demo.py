"""`layerswarm sim` without a scenario: a swarm answers, loses a node halfway, and finishes all the same."""

import itertools
import json
import logging
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from layerswarm.cli.commands.status import format_model, read_status
from layerswarm.cli.console import track
from layerswarm.cli.scenario import keep_up
from layerswarm.cli.text import format_route, print_answer
from layerswarm.client import Hop, Stream, Swarm, Token
from layerswarm.client.options import Options, read_options
from layerswarm.common.errors import LocalError, SwarmError
from layerswarm.common.system.loop import run_loop
from layerswarm.common.system.processes import HAS_SIGNALS
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.protocol.messages import Precision
from layerswarm.sim_net.processes import LocalSwarm, even_ranges

_HOW = " with SIGKILL" if HAS_SIGNALS else ""


@dataclass(frozen=True)
class Demo:
    """The swarm that the demonstration starts, and what it is asked."""

    model: str
    nodes: int
    precision: Precision | None
    threads: int
    prompt: str
    options: Options


def run_demo(demo: Demo, cache: Path, as_json: bool, keep: bool) -> None:
    read_options(demo.options, random.Random())  # refuse them before any process starts
    model = demo.model
    nodes = demo.nodes
    show = _Narrator(quiet=as_json)
    checkpoint = open_checkpoint(model, cache)
    count = checkpoint.spec.layer_count
    if nodes > 2 * count:
        raise LocalError(f"This model has {count} layers, so it can keep at most {2 * count} nodes busy, not {nodes}.")
    Loader(checkpoint, demo.precision, cache, track).prepare((0, count))

    with LocalSwarm(model, cache) as local:
        show.line(f"Starting {nodes} node processes on loopback...")
        even = even_ranges(count, nodes - nodes // 2) + even_ranges(count, nodes // 2)
        ranges = list(map(checkpoint.spec.widened, even))
        local.start_all(ranges, precision=demo.precision, threads=demo.threads)
        for served in run_loop(read_status(local.addresses[:1], local.folder / "observer")):
            show.line(f"\n{format_model(served)}\n")
        show.line("First an undisturbed run, to compare with...")
        # Two identities, so that the second run gets nothing from the first one's prefix cache.
        with Swarm(model, local.addresses[:1], home=local.folder / "reference", cache=cache, audit=0) as swarm:
            reference = list(_ask(swarm, demo))
        with Swarm(model, local.addresses[:1], home=local.folder / "client", cache=cache, audit=0) as swarm:
            show.line(f"\n> {demo.prompt}\n")
            run = _run_disturbed(_ask(swarm, demo), local, len(reference) // 2, show)
        _report(run, reference, show, as_json)
        if keep:
            keep_up(model, local.addresses[0])


def _report(run: "_Run", reference: list[Token], show: "_Narrator", as_json: bool) -> None:
    matches = [token.id for token in run.tokens] == [token.id for token in reference]
    if as_json:
        print(json.dumps(run.as_json() | {"matches_reference": matches}, indent=2), flush=True)
    pause = f", including a pause of {run.longest_pause_s:.2f} s for the failover" if run.stream.failovers else ""
    show.line(f"\n\n{len(run.tokens)} tokens at {run.tokens_per_second:.1f} tokens per second{pause}.")
    if not matches:
        raise SwarmError("The tokens differ from those of the undisturbed run.")
    same_bits = ", and so do their log-probabilities, bit for bit" if run.tokens == reference else ""
    show.line(f"The tokens equal those of the undisturbed run{same_bits}.")


@dataclass(frozen=True)
class _Narrator:
    quiet: bool

    def line(self, text: str) -> None:
        if self.quiet:
            print(text, file=sys.stderr, flush=True)
        else:
            print_answer(f"{text}\n")

    def answer(self, text: str) -> None:
        if not self.quiet:
            print_answer(text)


@dataclass(frozen=True)
class _Run:
    stream: Stream
    tokens: list[Token]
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


def _ask(swarm: Swarm, demo: Demo) -> Stream:
    if swarm.tokenizer.template.exists:
        return swarm.chat([{"role": "user", "content": demo.prompt}], **demo.options)
    return swarm.generate(demo.prompt, **demo.options)


def _run_disturbed(stream: Stream, local: LocalSwarm, kill_after: int, show: _Narrator) -> _Run:
    logging.getLogger("layerswarm.client").setLevel(logging.ERROR)  # the narrator tells of the failover
    run = _Run(stream, [], [])
    route: list[Hop] = []
    victim = None
    for token in stream:
        run.tokens.append(token)
        run.times.append(time.perf_counter())
        if route != stream.route:
            news = f"\n\n*** Killed node {victim}{_HOW} ***\nNew route" if victim else "Route"
            route = stream.route
            show.line(f"{news}: {format_route(route)}\n")
        show.answer(token.text)
        if len(run.tokens) == kill_after:
            victim = route[len(route) // 2]
            local.by_id(victim.peer_id).process.kill()
    return run
