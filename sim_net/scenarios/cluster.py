"""A scenario's nodes as real processes, and what its events do to them."""

import asyncio
import random
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from layerswarm.common.errors import SwarmError, printable
from layerswarm.common.units import Range
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.identity.keystore import node_identity
from layerswarm.protocol.messages import Offer
from layerswarm.routing.coverage import missing_ranges
from layerswarm.sim_net.processes import NodeProcess
from layerswarm.sim_net.scenarios.scenario import CLIENTS, Event, NodeSpec, Scenario
from layerswarm.sim_net.scenarios.timeline import NodeState, State
from layerswarm.sim_net.shaping import End, Shape, ShapedSwarm

_LOOK_S = 0.2
_RELAY = "(relay)"  # no node of a scenario can have this name


class _Network(ShapedSwarm):
    """Shapes links by the names of their ends, which outlive the processes."""

    def __init__(self, scenario: Scenario, model: str, cache: Path) -> None:
        super().__init__(model, cache, seed=scenario.seed)
        self.names: dict[End, str] = {None: CLIENTS}
        self.islands: list[set[str]] = []
        self._scenario = scenario

    def shape_of(self, sender: End, receiver: End) -> Shape:
        return self.shape_between({self.names.get(sender, _RELAY), self.names.get(receiver, _RELAY)})

    def shape_between(self, ends: set[str]) -> Shape:
        fitting = [link for link in self._scenario.links if set(link.between) <= ends]
        link = max(reversed(fitting), key=lambda each: len(each.between), default=None)
        is_cut = any(ends & island and ends - island for island in self.islands)
        return Shape(link.delay, link.jitter, link.bandwidth, is_cut=is_cut) if link else Shape(is_cut=is_cut)

    def accepts_calls(self, node: NodeProcess) -> bool:
        return not any(spec.nat for spec in self._scenario.nodes if spec.name == self.names.get(node))


class Cluster:
    """Starts a scenario's nodes, and applies its events to them.

    A node without a model is always there as well, as bootstrap peer and relay.
    """

    def __init__(
        self,
        scenario: Scenario,
        model: str,
        cache: Path,
        note: Callable[[str], None],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`note` gets each event as text, and `on_change` is called once the event has changed `states`."""
        self.local = _Network(scenario, model, cache)
        self.running: dict[str, NodeProcess] = {}
        self.serving: dict[str, Range] = {}  # by peer id, as the last survey found them
        self._scenario = scenario
        self._note = note
        self._specs = {spec.name: spec for spec in scenario.nodes}
        self._undoings: list[tuple[str, list[str]]] = []
        self._rng = random.Random(f"events {scenario.seed}")
        self._on_change = on_change
        self._names: dict[str, str] = {}  # by peer id, of every process there has been
        self._peer_ids: dict[str, str] = {}  # by name, of its latest process
        self._seen: dict[str, NodeState] = {}  # by name, as the surveys found its latest process
        self._halted: dict[str, State] = {}  # by name, why it does not run

    @property
    def address(self) -> str:
        return self.local.nodes[0].address

    def name_of(self, peer_id: str) -> str:
        return self._names.get(peer_id, "")

    def with_names(self, text: str, width: int = 0) -> str:
        """Replace the ids of nodes in a text by their names, padded to `width`."""
        names = {short(peer_id): name.ljust(width) for peer_id, name in self._names.items()}
        return re.sub(r"\b([0-9a-f]{8})(?:[0-9a-f]{56})?\b", lambda match: names.get(match[1], match[0]), text)

    def start(self) -> None:
        relay = self.local.start(None, relay_limit="1Gbit")
        self._names[relay.peer_id] = _RELAY
        for spec in self._specs.values():
            if not self._scenario.is_late(spec.name):
                self._launch(spec)
        for name, node in self.running.items():
            try:
                node.wait_until_ready()
            except SwarmError as error:
                raise SwarmError(self.with_names(str(error)).replace("A node", f"Node {name}", 1)) from None

    def note_survey(self, offers: Mapping[str, Offer]) -> None:
        """Take the offers of the nodes that answered, by peer id."""
        self.serving = {peer: (offer.start, offer.stop) for peer, offer in offers.items() if offer.state == "serving"}
        for name in self.running:
            offer = offers.get(self._peer_ids[name])
            if offer is not None:
                self._seen[name] = NodeState(offer.state, (offer.start, offer.stop))
            elif self._seen[name].state != "starting":
                self._seen[name] = self._seen[name]._replace(state="unreachable")

    def states(self) -> dict[str, NodeState]:
        """What an event did to a node counts at once. A survey needs seconds to tell a silent node from a slow one."""
        states = {}
        for name in self._specs:
            seen = self._seen.get(name, NodeState("away"))
            if name in self._halted:
                seen = seen._replace(state=self._halted[name])
            elif name in self.running and any(name in island for island in self.local.islands):
                seen = seen._replace(state="cut off")
            states[name] = seen
        return states

    def link_time_s(self, sender: str, receiver: str, size_bytes: int) -> float:
        """Return the mean time that the scenario's links add to a message between two of its nodes."""
        if sender == receiver:
            return 0.0
        is_relayed = self._specs[sender].nat and self._specs[receiver].nat
        legs = [{sender, _RELAY}, {_RELAY, receiver}] if is_relayed else [{sender, receiver}]
        shapes = map(self.local.shape_between, legs)
        return sum(shape.delay_s + shape.jitter_s / 2 + size_bytes / shape.bytes_per_s for shape in shapes)

    def _launch(self, spec: NodeSpec) -> NodeProcess:
        memory = None if spec.memory is None else f"{spec.memory / 1000:.3f}kB"
        given = {"precision": spec.precision or self._scenario.precision, "memory": memory, "context": spec.context}
        options: dict[str, object] = {flag: value for flag, value in given.items() if value is not None}
        if spec.slowdown > 1:
            options["module"] = ["layerswarm.sim_net.slow_node", str(spec.slowdown)]
        layers = (spec.layers[0], spec.layers[1]) if spec.layers else None
        options["home"] = self._make_home(spec.name)
        self._seen[spec.name] = NodeState("starting", layers)
        self._halted.pop(spec.name, None)
        node = self.local.launch(layers, None, volunteer=True, join=[self.address], **options)
        self.running[spec.name] = node
        self.local.names[node] = spec.name
        return node

    def _make_home(self, name: str) -> Path:
        """Give a node its identity beforehand, so that it has its name while it is still loading."""
        home = self.local.folder / f"node-{len(self.local.nodes)}"
        with node_identity(home) as identity:
            self._names[identity.peer_id] = name
            self._peer_ids[name] = identity.peer_id
        return home

    async def play(self, event: Event, layer_count: int) -> None:
        if event.action == "churn":
            await self._churn(event, layer_count)
            return
        self._apply(event.action, event.names)
        if event.lasting is not None:
            opposite = "join" if event.action in ("kill", "leave") else "heal"
            undoing = (opposite, event.names)
            self._undoings.append(undoing)
            await asyncio.sleep(event.lasting)
            self._undoings.remove(undoing)
            self._apply(*undoing)

    def end_lasting_events(self) -> None:
        while self._undoings:
            self._apply(*self._undoings.pop())

    def notice_exits(self) -> None:
        for name in [name for name, node in self.running.items() if not node.is_alive]:
            lines = self.running.pop(name).log.strip().splitlines()
            last_words = lines[-1] if lines else "it said nothing"
            self._halted[name] = "crashed"
            self._note(f"{name} ended by itself: {printable(self.with_names(last_words))}")

    def _apply(self, action: str, names: Sequence[str]) -> None:
        idle = [name for name in names if (name in self.running) == (action == "join") and action != "heal"]
        text = f"{action} {', '.join(names)}".strip()
        if idle:
            text += f" (no effect on {', '.join(idle)})"
        self._note(text)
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
                        self._halted[name] = "killed"
                    case "leave", NodeProcess():
                        self.running.pop(name).ask_to_leave()
                        self._halted[name] = "left"
                    case "freeze", NodeProcess() as process:
                        process.freeze()
                        self._halted[name] = "frozen"
                    case "heal", NodeProcess() as process:
                        process.thaw()
                        self._halted.pop(name, None)
        self._on_change()

    async def _churn(self, event: Event, layer_count: int) -> None:
        """Kill a random node whose layers others serve too, and start it afresh."""
        now = asyncio.get_running_loop().time
        due = now()
        with suppress(TimeoutError):
            async with asyncio.timeout(event.lasting):
                while True:
                    due += (event.every or 0) * self._rng.uniform(0.5, 1.5)
                    await asyncio.sleep(due - now())
                    spares = self._spares(event.names, layer_count)
                    if not spares:
                        self._note("churn waits for a node with a spare")
                    while not spares:
                        await asyncio.sleep(_LOOK_S)
                        spares = self._spares(event.names, layer_count)
                    victim = self._rng.choice(spares)
                    self._apply("kill", [victim])
                    self._launch(self._specs[victim])
                    self._on_change()

    def _spares(self, names: Sequence[str], layer_count: int) -> list[str]:
        held = {name: self.serving[node.peer_id] for name, node in self.running.items() if node.peer_id in self.serving}
        return [
            name
            for name in sorted(set(names or held) & set(held))
            if not missing_ranges((layers for other, layers in held.items() if other != name), (0, layer_count))
        ]
