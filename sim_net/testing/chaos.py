"""Real clients, nodes and DHT under a seeded schedule of troubles, in virtual time. A seed replays exactly.

The seed also draws the `Mix` of features that a run has.
"""

import asyncio
import hashlib
import itertools
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from layerswarm.client import AsyncStream, AsyncSwarm, NoRouteError, Token
from layerswarm.common.units import Range
from layerswarm.drafting.relatives import whole_bytes
from layerswarm.model.formats import weight_bytes
from layerswarm.node.placement.budget import session_bytes, working_bytes
from layerswarm.node.placement.scratch import scratch_bytes
from layerswarm.node.settings import NGRAM_DRAFT
from layerswarm.protocol.transport.address import DEFAULT_PORT, Address
from layerswarm.sim_net.clock import Skew, run_in_virtual_time, true_time
from layerswarm.sim_net.memory import Machine
from layerswarm.sim_net.testing.questions import Question
from layerswarm.sim_net.testing.references import PLAIN_QUESTIONS, Cuts, References
from layerswarm.sim_net.virtual import VirtualNode, VirtualSwarm

WAIT_S = 20.0
NOTICE_S = 15.0  # an error is excused if there was no route at some moment so shortly before it
HANG_S = 600.0
_TROUBLES = ("kill", "kill", "stop", "freeze", "partition", "isolate", "cut")
_MOST_STREAMS = 3  # of a client


class ChaosError(AssertionError):
    """A promise was broken."""


class Mix(NamedTuple):
    """The features of one run, beside failovers and audits."""

    drafts: bool = False  # the network is slow enough for them to pay, nodes draft in every way, and grammars are used
    adapters: bool = False
    embeddings: bool = False  # in place of prompts
    pauses: bool = False
    int8_wire: bool = False
    thin_uplinks: bool = False

    @classmethod
    def of(cls, seed: int) -> Self:
        """Odd seeds have drafts."""
        rng = random.Random(f"mix {seed}")
        return cls(seed % 2 == 1, *(rng.random() < share for share in (0.4, 0.15, 0.35, 0.2, 0.25)))


@dataclass
class Outcome:
    """What happened in one run in which every promise held."""

    trace: str = ""  # a hash of every message, with its time
    streams: int = 0
    errors: int = 0
    failovers: int = 0
    audited: int = 0
    drafts_accepted: int = 0
    with_grammar: int = 0  # streams
    mixed_in: Counter[str] = field(default_factory=Counter)  # how often each further feature came into play


@dataclass(eq=False)
class _Place:
    """A host that keeps its address and identity when it restarts."""

    machine: Machine
    layers: Range | None
    memory_bytes: int | None
    draft: str | None = NGRAM_DRAFT
    node: VirtualNode | None = None  # while it is ready


@dataclass(eq=False)
class _Reader:
    machine: Machine
    question: Question
    stream: AsyncStream
    is_strict: bool
    unserved_at: float = float("-inf")
    cuts: list[Cuts] = field(default_factory=list)  # on the int8 wire, those of its routes so far


class _Answer(NamedTuple):
    number: int  # of the question
    adapter: Path | None
    cuts: Cuts  # those that can change it
    tokens: list[Token]


class Chaos:
    """`model` should be tiny, with a context of at least 256 tokens."""

    def __init__(self, model: str | Path, home: Path) -> None:
        self.model = model
        self.home = home
        self.known = References(model, home)
        self.spec = self.known.spec

    @property
    def questions(self) -> list[Question]:
        return self.known.questions

    @property
    def references(self) -> list[list[Token]]:
        return [self.known.answer(number) for number in range(len(self.questions))]

    def run(self, seed: int, mix: Mix | None = None) -> Outcome:
        """Raise `ChaosError` unless every promise holds. Without a `mix`, the seed draws one."""
        run = _Run(self, seed, Mix.of(seed) if mix is None else mix)
        crashes = _Crashes(logging.ERROR)
        logger = logging.getLogger("layerswarm")
        logger.addHandler(crashes)
        try:
            outcome = run_in_virtual_time(run.play())
            for answer in run.answers:
                if answer.tokens != self.known.answer(answer.number, answer.adapter, answer.cuts)[: len(answer.tokens)]:
                    raise ChaosError("a stream differs from its reference")
        except TimeoutError as error:
            raise ChaosError(f"Seed {seed}: it hangs") from error
        except Exception as error:
            raise ChaosError(f"Seed {seed}: {error!r}") from error
        finally:
            logger.removeHandler(crashes)
        if crashes.seen:
            raise ChaosError(f"Seed {seed}: {crashes.seen[0]}")
        return outcome


class _Crashes(logging.Handler):
    seen: tuple[str, ...] = ()

    def emit(self, record: logging.LogRecord) -> None:
        self.seen += (self.format(record),)


class _Run:
    def __init__(self, chaos: Chaos, seed: int, mix: Mix) -> None:
        self.answers: list[_Answer] = []
        self._chaos = chaos
        self._rng = random.Random(seed)
        self._mix = mix
        self._outcome = Outcome()
        self._trace = hashlib.sha256()
        self._places: list[_Place] = []
        self._readers: list[_Reader] = []
        self._swarm = VirtualSwarm(chaos.model, chaos.home, seed)
        self._swarm.net.tamper = self._record

    def _record(self, sender: Machine, receiver: Machine, payload: bytes) -> bytes:
        self._trace.update(f"{true_time():.6f} {sender.ip} {receiver.ip}".encode() + payload)
        if self._mix.int8_wire:
            for reader in self._readers:
                cuts = tuple(hop.layers[0] for hop in reader.stream.route[1:])
                if reader.stream.route and cuts not in reader.cuts:
                    reader.cuts.append(cuts)
        return payload

    def _new_machine(self) -> Machine:
        rng = self._rng
        machine = self._swarm.net.add_machine(rng.choice([0.001, 0.01, 0.04]), rng.uniform(0.01, 0.08))
        if self._mix.drafts:
            machine.delay_s *= 3
            machine.compute_s /= 5
        if self._mix.thin_uplinks:
            machine.bytes_per_s = rng.choice([50e3, 250e3, 2e6])
        machine.skew = Skew(rng.uniform(0.9, 1.1), rng.uniform(0, 1e5))
        return machine

    def _lay_out(self) -> None:
        rng = self._rng
        spec = self._chaos.spec
        precision = self._chaos.known.precision
        ranges: list[Range | None] = [None] * rng.randrange(2)
        for _ in range(2):
            cuts = sorted(rng.sample(range(1, spec.layer_count), rng.randrange(3)))
            ranges += itertools.pairwise([0, *cuts, spec.layer_count])
        for layers in ranges:
            memory_bytes = None
            if layers is not None:
                memory_bytes = weight_bytes(spec, layers, precision) + working_bytes(spec, uses_torch=False)
                memory_bytes += session_bytes(spec, layers, precision, rng.choice([192, 256, 4096]))
                memory_bytes += 4 * self._attachment_bytes(layers)  # a stranger may have a quarter of the cache
            self._places.append(_Place(self._new_machine(), layers, memory_bytes))
            if self._mix.drafts:
                self._choose_drafter(self._places[-1])

    def _attachment_bytes(self, layers: Range) -> int:
        """Return the most that one client's adapters and embeddings can take of a node with these layers."""
        known = self._chaos.known
        size_bytes = sum(known.adapter_bytes[layers[0] : layers[1]]) if self._mix.adapters else 0
        if self._mix.embeddings and layers[0] == 0:
            size_bytes += _MOST_STREAMS * known.embedding_bytes
        return size_bytes

    def _choose_drafter(self, place: _Place) -> None:
        """The model drafts for itself, at a precision at which it is not always right. Its memory may run short."""
        if place.layers is None or place.memory_bytes is None or place.layers[1] < self._chaos.spec.layer_count:
            return
        model = str(self._chaos.model)
        place.draft = self._rng.choice([model, model, NGRAM_DRAFT, None])
        model_bytes = whole_bytes(self._chaos.spec) + scratch_bytes(self._chaos.spec)
        place.memory_bytes += int(model_bytes * self._rng.choice([0, 1.5, 4, 4]))

    async def _start(self, place: _Place) -> None:
        join = [Address(each.machine.ip, DEFAULT_PORT) for each in self._places[:3]]
        place.node = await self._swarm.add_node(
            place.layers,
            machine=place.machine,
            settings={"join": join},
            memory_bytes=place.memory_bytes,
            draft=place.draft,
        )

    async def play(self) -> Outcome:
        self._lay_out()
        async with self._swarm, asyncio.timeout(HANG_S):
            for place in self._places:
                await self._start(place)
            clients = [self._new_machine() for _ in range(self._rng.randint(1, 2))]
            async with asyncio.TaskGroup() as tasks:
                monitor = tasks.create_task(self._monitor_routes())
                users = [machine.spawn(self._use(machine)) for machine in clients]
                await asyncio.sleep(1)
                troubles = [tasks.create_task(self._trouble(clients)) for _ in range(self._rng.randint(2, 7))]
                await asyncio.gather(*users)
                for task in (monitor, *troubles):
                    task.cancel()
            await self._wait_until_empty()
        left = asyncio.all_tasks() - {asyncio.current_task()}
        if left:
            raise ChaosError(f"tasks are left: {left}")
        return replace(self._outcome, trace=self._trace.hexdigest())

    async def _use(self, machine: Machine) -> None:
        audit = self._rng.choice([0, 0, 0.3, 0.3, 1])
        wire = "int8" if self._mix.int8_wire else "bf16"
        client = await self._swarm.add_client(machine, wait=WAIT_S, audit=audit, wire=wire)
        streams = self._rng.randint(1, _MOST_STREAMS)
        await asyncio.gather(*(self._read(machine, client, audit == 1) for _ in range(streams)))

    async def _read(self, machine: Machine, client: AsyncSwarm, is_strict: bool) -> None:
        rng = self._rng
        known = self._chaos.known
        number = rng.randrange(len(known.questions) if self._mix.drafts else PLAIN_QUESTIONS)
        stops_at = rng.randrange(200)
        pauses_at = rng.randrange(100)
        await asyncio.sleep(rng.uniform(0.5, 4))
        question = known.questions[number]
        if self._mix.adapters:
            question = question._replace(adapter=rng.choice([None, *known.adapters]))
        if self._mix.embeddings:
            question = question._replace(ids=known.embeddings[np.array(question.ids, int)])
        reader = _Reader(machine, question, question.ask(await client.with_adapter(question.adapter)), is_strict)
        self._readers.append(reader)
        length = question.tokens
        tokens = []
        comparable = 0  # on the int8 wire, what follows a change of the cuts has no reference
        try:
            async with reader.stream as stream:
                async for token in stream:
                    tokens.append(token)
                    comparable += len(reader.cuts) <= 1
                    await asyncio.sleep(6 if len(tokens) == pauses_at else 0)
                    if len(tokens) == stops_at:
                        length = stops_at
                        break
        except NoRouteError as error:
            self._outcome.errors += 1
            length = len(tokens)
            if reader.unserved_at < true_time() - NOTICE_S:
                raise ChaosError(f"a stream failed at {true_time():.1f} s beside a good route: {error}") from None
        finally:
            self._readers.remove(reader)
        if len(tokens) != length:
            raise ChaosError(f"a stream differs from its reference: it has {len(tokens)} tokens of {length}")
        if any(client.is_barred(place.machine.peer_id) for place in self._places):
            raise ChaosError("an honest node was blamed")
        if comparable:
            self.answers.append(_Answer(number, question.adapter, next(iter(reader.cuts), ()), tokens[:comparable]))
        self._count(reader)

    def _count(self, reader: _Reader) -> None:
        outcome = self._outcome
        outcome.streams += 1
        outcome.failovers += reader.stream.failovers
        outcome.drafts_accepted += reader.stream.guesses_accepted
        outcome.with_grammar += reader.question.grammar is not None
        outcome.audited += reader.stream.audited == "exact"
        features = {
            "streams with an adapter": reader.question.adapter is not None,
            "streams from embeddings": self._mix.embeddings,
            "streams on thin uplinks": self._mix.thin_uplinks,
            "streams on the int8 wire": self._mix.int8_wire,
            "streams on the int8 wire compared only until their cuts changed": len(reader.cuts) > 1,
        }
        outcome.mixed_in.update(name for name, is_used in features.items() if is_used)

    async def _trouble(self, clients: Sequence[Machine]) -> None:
        rng = self._rng
        net = self._swarm.net
        await asyncio.sleep(rng.uniform(0, 6))
        used = {hop.peer_id for reader in self._readers for hop in reader.stream.route}
        places = self._places + 2 * [each for each in self._places if each.machine.peer_id in used]
        kind = rng.choice(_TROUBLES + ("pause",) * 3 * self._mix.pauses)
        place = rng.choice(places)
        lasting_s = rng.choice([1, 5, 40]) * rng.random()
        everyone = [*(each.machine for each in self._places), *clients]
        machine = place.machine
        other = rng.choice(everyone)
        if kind in ("kill", "stop"):
            await self._restart(place, lasting_s, is_orderly=kind == "stop")
        elif kind == "pause":
            await self._pause(place, lasting_s)
        elif kind == "freeze":
            frozen = rng.choice([machine, machine, other])
            frozen.freeze()
            try:
                await asyncio.sleep(lasting_s)
            finally:
                frozen.thaw()
        else:
            targets = everyone if kind == "isolate" else [other]
            others = [each for each in targets if each is not machine]
            for each in others:
                net.cut(machine, each, silently=rng.random() < 0.5, lasting=kind != "cut")
            try:
                await asyncio.sleep(lasting_s)
            finally:
                net.partitions -= {frozenset((machine, each)) for each in others}

    async def _pause(self, place: _Place, lasting_s: float) -> None:
        duty = place.node.node.duty if place.node else None
        if duty is None:
            return
        duty.set_paused(True)
        self._outcome.mixed_in["pauses of a node"] += 1
        try:
            await asyncio.sleep(lasting_s)
        finally:
            duty.set_paused(False)

    async def _restart(self, place: _Place, after_s: float, *, is_orderly: bool) -> None:
        node = place.node
        old = place.machine
        place.node = None
        if node is None:
            return
        if is_orderly:
            await node.stop()
        node.kill()
        await asyncio.sleep(after_s)
        identity = replace(old.host.identity, starts=old.host.identity.starts + 1)
        place.machine = self._swarm.net.add_machine(old.delay_s, old.compute_s, identity, old.ip)
        place.machine.skew = old.skew._replace(offset_s=self._rng.uniform(0, 1e5))
        await self._start(place)

    async def _monitor_routes(self) -> None:
        while True:
            for reader in self._readers:
                if not self._can_be_served(reader):
                    reader.unserved_at = true_time()
            await asyncio.sleep(0.5)

    def _can_be_served(self, reader: _Reader) -> bool:
        """With audit=1, the present route needs a verifier, and so does one that left tokens unchecked."""
        if not self._has_route(reader, without=set()):
            return False
        if not reader.is_strict:
            return True
        audited = (reader.stream.route, reader.stream._generation.unchecked_route)
        return all(self._has_route(reader, without={hop.peer_id for hop in route}) for route in audited)

    def _has_route(self, reader: _Reader, without: set[str]) -> bool:
        """Say whether ready nodes with room, which reach the client and each the next, cover the model."""
        if not reader.machine.awake.is_set():
            return False
        ends = [(reader.machine, 0)]  # who can hand on the input of which layer
        for place in sorted(self._places, key=lambda each: (each.layers or (0, 0))[1]):
            machine = place.machine
            if place.node is None or place.layers is None or not machine.awake.is_set() or machine.peer_id in without:
                continue
            start, stop = place.layers
            offer = place.node.node.describe().offer
            if offer is None or offer.state != "serving":
                continue
            has_room = offer.free_cache_bytes >= self._cache_needed(reader, place.layers)
            follows = any(start <= end < stop and self._are_connected(machine, sender) for sender, end in ends)
            if has_room and follows and self._are_connected(machine, reader.machine):
                ends.append((machine, stop))
        return any(end == self._chaos.spec.layer_count for _, end in ends)

    def _are_connected(self, machine: Machine, other: Machine) -> bool:
        return frozenset((machine, other)) not in self._swarm.net.partitions

    def _cache_needed(self, reader: _Reader, layers: Range) -> int:
        """Return the bytes that the stream would take in these layers, at the cuts of its present route."""
        start, stop = layers
        tokens = len(reader.question.ids) + reader.question.tokens
        cuts = [hop.layers[0] for hop in reader.stream.route if start < hop.layers[0] < stop]
        hops = itertools.pairwise([start, *cuts, stop])
        sizes = (session_bytes(self._chaos.spec, each, self._chaos.known.precision, tokens) for each in hops)
        return sum(sizes) + self._attachment_bytes(layers)

    async def _wait_until_empty(self) -> None:
        deadline = true_time() + 45  # a node drops a client that it no longer hears after 30 s
        while any(each.node and each.node.node.describe().cache_bytes for each in self._places):
            if true_time() > deadline:
                raise ChaosError("a session is left")
            await asyncio.sleep(1)
        for place in self._places:
            if place.node is not None:
                _check_nothing_is_held(place.node)


def _check_nothing_is_held(node: VirtualNode) -> None:
    """Without sessions, no stream's drafting may hold memory, and every attachment must give way."""
    service = node.node._service
    shard = service._shard if service else None
    if shard is None:
        return
    if shard.table.loans.borrowers:
        raise ChaosError("a stream's drafter is left")
    headroom = shard.attachments._headroom
    shard.attachments.return_to_cache(headroom.limit_bytes)
    if headroom.held_bytes:
        raise ChaosError("an attachment is left in use")
