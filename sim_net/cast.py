"""A scenario's nodes as real processes, and what its events do to them."""

import asyncio
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from layerswarm.protocol.units import Range
from layerswarm.routing.coverage import missing_ranges
from layerswarm.sim_net.processes import NodeProcess
from layerswarm.sim_net.scenario import CLIENTS, Event, NodeSpec, Scenario
from layerswarm.sim_net.shaping import End, Shape, ShapedSwarm

_LOOK_S = 0.2


class _Network(ShapedSwarm):
    """Shapes links by the names of their ends, which outlive the processes."""

    def __init__(self, scenario: Scenario, model: str, cache: Path) -> None:
        super().__init__(model, cache, seed=scenario.seed)
        self.names: dict[End, str] = {None: CLIENTS}
        self.islands: list[set[str]] = []
        self._scenario = scenario

    def shape_of(self, sender: End, receiver: End) -> Shape:
        ends = {self.names.get(sender, ""), self.names.get(receiver, "")}
        fitting = [link for link in self._scenario.links if set(link.between) <= ends]
        link = max(reversed(fitting), key=lambda each: len(each.between), default=None)
        is_cut = any(ends & island and ends - island for island in self.islands)
        return Shape(link.delay, link.jitter, link.bandwidth, is_cut=is_cut) if link else Shape(is_cut=is_cut)

    def accepts_calls(self, node: NodeProcess) -> bool:
        return not any(spec.nat for spec in self._scenario.nodes if spec.name == self.names.get(node))


class Cast:
    """A node without a model is always there as well, to be joined and to relay."""

    def __init__(self, scenario: Scenario, model: str, cache: Path, note: Callable[[str], None]) -> None:
        self.local = _Network(scenario, model, cache)
        self.running: dict[str, NodeProcess] = {}
        self.serving: dict[str, Range] = {}  # by peer id, as the last survey found them
        self._scenario, self._note = scenario, note
        self._specs = {spec.name: spec for spec in scenario.nodes}
        self._undoings: list[tuple[str, list[str]]] = []
        self._rng = random.Random(f"events {scenario.seed}")

    @property
    def address(self) -> str:
        return self.local.nodes[0].address

    def name_of(self, peer_id: str) -> str:
        return next((name for node, name in list(self.local.names.items()) if node and node.peer_id == peer_id), "")

    def start(self) -> None:
        self.local.start(None, relay_limit="1Gbit")
        for node in [self._launch(spec) for spec in self._specs.values() if not self._scenario.is_late(spec.name)]:
            node.wait_until_ready()

    def _launch(self, spec: NodeSpec) -> NodeProcess:
        memory = None if spec.memory is None else f"{spec.memory / 1000:.3f}kB"
        given = {"precision": spec.precision or self._scenario.precision, "memory": memory, "context": spec.context}
        options: dict[str, object] = {flag: value for flag, value in given.items() if value is not None}
        options |= {"module": ["layerswarm.sim_net.slow_node", str(spec.slowdown)]} if spec.slowdown > 1 else {}
        layers = (spec.layers[0], spec.layers[1]) if spec.layers else None
        node = self.running[spec.name] = self.local.launch(layers, None, volunteer=True, join=[self.address], **options)
        self.local.names[node] = spec.name
        return node

    async def play(self, event: Event, layer_count: int) -> None:
        if event.action == "churn":
            await self._churn(event, layer_count)
            return
        self._apply(event.action, event.names)
        if event.lasting is not None:
            self._undoings.append(undoing := ("join" if event.action in ("kill", "leave") else "heal", event.names))
            await asyncio.sleep(event.lasting)
            self._undoings.remove(undoing)
            self._apply(*undoing)

    def end_lasting_events(self) -> None:
        while self._undoings:
            self._apply(*self._undoings.pop())

    def notice_exits(self) -> None:
        for name in [name for name, node in self.running.items() if not node.is_alive]:
            last_words = (self.running.pop(name).log.strip().splitlines() or ["it said nothing"])[-1]
            self._note(f"{name} ended by itself: {last_words}")

    def _apply(self, action: str, names: Sequence[str]) -> None:
        idle = [name for name in names if (name in self.running) == (action == "join") and action != "heal"]
        self._note(f"{action} {', '.join(names)}".strip() + f" (no effect on {', '.join(idle)})" * bool(idle))
        if action == "partition":
            self.local.islands = [*self.local.islands, set(names)]
        elif action == "heal":
            self.local.islands = [island - set(names) for island in self.local.islands] if names else []
        for name in names or list(self.running):
            node = self.running.get(name)
            with suppress(psutil.NoSuchProcess):
                match action, node:
                    case "join", None:
                        self._launch(self._specs[name])
                    case "kill", NodeProcess():
                        self.running.pop(name).kill()
                    case "leave", NodeProcess():
                        self.running.pop(name).process.terminate()
                    case "freeze", NodeProcess() as process:
                        process.freeze()
                    case "heal", NodeProcess() as process:
                        process.thaw()

    async def _churn(self, event: Event, layer_count: int) -> None:
        """Kill a random node whose layers others serve too, and start it afresh."""
        now = asyncio.get_running_loop().time
        due = now()
        with suppress(TimeoutError):
            async with asyncio.timeout(event.lasting):
                while True:
                    due += (event.every or 0) * self._rng.uniform(0.5, 1.5)
                    await asyncio.sleep(due - now())
                    if not self._spares(event.names, layer_count):
                        self._note("churn waits for a node with a spare")
                    while not (spares := self._spares(event.names, layer_count)):
                        await asyncio.sleep(_LOOK_S)
                    self._apply("kill", [victim := self._rng.choice(spares)])
                    self._launch(self._specs[victim])

    def _spares(self, names: Sequence[str], layer_count: int) -> list[str]:
        held = {name: self.serving[node.peer_id] for name, node in self.running.items() if node.peer_id in self.serving}
        return [
            name
            for name in sorted(set(names or held) & set(held))
            if not missing_ranges((layers for other, layers in held.items() if other != name), (0, layer_count))
        ]
