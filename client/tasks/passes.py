"""Takes sequences through a route, task by task. The client keeps the activations at each cut, and nodes nothing."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace as replace_field
from functools import partial

from msgspec.structs import replace

from layerswarm.client.attachments.context import AdapterParts
from layerswarm.client.attachments.upload import failure_of
from layerswarm.client.discovery.candidates import RouteRequirements
from layerswarm.client.discovery.directory import Directory
from layerswarm.client.discovery.selection import RouteSelector
from layerswarm.client.inputs import needs_ids
from layerswarm.client.session.failure_detector import Failure
from layerswarm.client.session.router import Router
from layerswarm.client.settings import Settings
from layerswarm.client.tasks.exchange import TaskExchange, check_output
from layerswarm.common.errors import PeerError
from layerswarm.common.units import Range
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.attachments import LayerAdapter, TaskInput, TaskOutput
from layerswarm.protocol.features import Feature, feature_for
from layerswarm.protocol.host import Compute
from layerswarm.protocol.messages import TaskGoal
from layerswarm.protocol.tensors import Floats
from layerswarm.routing.route import Hop, Route

log = logging.getLogger(__name__)

_SAY_FULL_EVERY_S = 60.0


class _Job:
    """The route of some tasks that belong together, which changes when one of them fails."""

    def __init__(self, router: Router, tokens: int, adapter: AdapterParts | None) -> None:
        self.router = router
        self.tokens = tokens
        self.adapter = adapter
        self.route: Route = ()
        self._has_lost_upload = False  # since the last task that worked

    def note_progress(self) -> None:
        self._has_lost_upload = False
        self.router.note_progress()

    def diagnose(self, failure: Failure) -> Failure:
        """A node that keeps dropping a task's attachments before the task comes is short of room."""
        if failure.kind != "gone":
            return failure
        if self._has_lost_upload:
            return Failure("full", failure.hop, "has no room for the attachments of a task")
        self._has_lost_upload = True
        return failure

    async def find_route(self, before: Route) -> None:
        self.route = await self.router.find(before, self.tokens, lambda: None)

    def index_of(self, layer: int) -> int:
        return next(index for index, hop in enumerate(self.route) if hop.layers[0] <= layer < hop.layers[1])


class Passes:
    """Runs all of a client's tasks. A task that fails is run again, on another node if need be, and no other is.

    Work that `is_running` waits for room on the nodes for as long as that takes, as a stream does that has begun.
    """

    def __init__(
        self, exchange: TaskExchange, directory: Directory, spec: ModelSpec, settings: Settings, background: Compute
    ) -> None:
        self.retries = 0
        self._exchange = exchange
        self._directory = directory
        self._spec = spec
        self._settings = settings
        self._background = background
        self._routes: dict[tuple[Feature, Range], Route] = {}  # the last ones, which later jobs keep if they can
        self._said_full_at = -math.inf

    async def route(self, tokens: int) -> Route:
        """Return the nodes that would now take a backward pass through the whole model."""
        async with self._job(Feature.GRADIENTS, (0, self._spec.layer_count), tokens, None) as job:
            return job.route

    def detach(self, adapter: AdapterParts) -> None:
        """Let the nodes drop an adapter that will not be used again."""
        for peer_id in {hop.peer_id for route in self._routes.values() for hop in route}:
            self._exchange.detach(peer_id, adapter.keys())

    async def edge(self, goal: TaskGoal, inputs: TaskInput) -> Floats:
        """Return the rows of a task for the node with the embedding, or for that with the head."""
        layer = self._spec.layer_count - 1 if goal in ("norm", "logits") else 0
        async with self._job(feature_for(goal), (layer, layer + 1), 1, None) as job:
            while True:
                output = await self._attempt(job, goal, (layer, layer + 1), inputs)
                if output is not None and output.rows is not None:
                    return output.rows.floats()

    async def loss(self, inputs: TaskInput, adapter: AdapterParts | None, *, is_running: bool = False) -> float:
        """Return the cross-entropy of the whole model, summed over the targets."""
        count = self._spec.layer_count
        at_cuts = {0: replace(inputs, targets=())}
        async with self._job(Feature.GRADIENTS, (0, count), max(inputs.lengths), adapter, is_running) as job:
            while True:
                start = await self._reach_hop_before(job, at_cuts, count)
                output = await self._attempt(job, "forward", (start, count), _ending_as(at_cuts[start], inputs))
                if output is not None:
                    return output.loss

    async def backward(
        self,
        inputs: TaskInput,
        layers: Range,
        adapter: AdapterParts | None,
        on_gradients: Callable[[LayerAdapter], None] = lambda _part: None,
        *,
        is_running: bool = False,
    ) -> tuple[float, Floats]:
        """Return the summed loss and the gradient at the input, given targets or the gradient at the output.

        `on_gradients` gets those of each of the adapter's layers, once.
        """
        if not inputs.ids and self._looks_up_ids(layers):
            raise needs_ids()
        first, stop = layers
        at_cuts = {first: replace(inputs, gradient=None, targets=())}
        ending = inputs
        loss = 0.0
        async with self._job(Feature.GRADIENTS, layers, max(inputs.lengths), adapter, is_running) as job:
            while stop > first:
                start = await self._reach_hop_before(job, at_cuts, stop)
                output = await self._attempt(job, "backward", (start, stop), _ending_as(at_cuts[start], ending))
                if output is None:
                    continue
                for part in output.adapter:
                    on_gradients(part)
                loss += output.loss if ending.targets else 0.0
                ending = TaskInput(inputs.lengths, gradient=output.rows)
                stop = start
        assert ending.gradient is not None
        return loss, ending.gradient.floats()

    async def _reach_hop_before(self, job: _Job, at_cuts: dict[int, TaskInput], stop: int) -> int:
        """Run forward until `at_cuts` has the input of the hop that holds layer `stop - 1`, and return its start."""
        while True:
            start = job.route[job.index_of(stop - 1)].layers[0]
            known = max(layer for layer in at_cuts if layer <= start)
            if known == start:
                return start
            end = job.route[job.index_of(known)].layers[1]
            output = await self._attempt(job, "forward", (known, end), at_cuts[known])
            if output is not None:
                at_cuts[end] = replace(at_cuts[known], rows=output.rows)

    @asynccontextmanager
    async def _job(
        self, feature: Feature, layers: Range, tokens: int, adapter: AdapterParts | None, is_running: bool = False
    ) -> AsyncIterator[_Job]:
        requirements = RouteRequirements(
            layers,
            tokens,
            self._settings.wait_s,
            self._settings.min_precision,
            features=frozenset({feature}),
            forbidden_cuts=frozenset(self._spec.forbidden_cuts if feature == Feature.GRADIENTS else ()),
        )
        job = _Job(Router(RouteSelector(self._directory, requirements), is_running=is_running), tokens, adapter)
        with job.router.budget.stopwatch:
            await self._directory.ensure_recent()
            await job.find_route(self._routes.get((feature, layers), ()))
            self._routes[feature, layers] = job.route
            yield job

    async def _attempt(self, job: _Job, goal: TaskGoal, layers: Range, inputs: TaskInput) -> TaskOutput | None:
        """Run a task on the hop that holds these layers. If it fails, mend the route and return None."""
        route = job.route
        index = job.index_of(layers[0])
        try:
            output = await self._run(replace_field(route[index], layers=layers), goal, inputs, job.adapter)
        except PeerError as error:
            failure = job.diagnose(failure_of(error, index))
        else:
            job.note_progress()
            return output
        self.retries += 1
        if failure.kind == "full" and job.router.is_running:
            self._say_full(route[index], failure.reason)
        if job.router.note_failure(route, failure):
            await job.router.pause_before_retry()
            return None
        await job.find_route(route)
        requirements = job.router.selector.requirements
        name = feature_for(goal), requirements.layers
        if job.route != route and self._routes[name] == route:
            added = " and ".join(str(hop) for hop in job.route if hop not in route)
            log.warning("Node %s %s. Going on with %s.", route[index], failure.reason, added)
        self._routes[name] = job.route
        return None

    def _say_full(self, hop: Hop, reason: str) -> None:
        now = asyncio.get_running_loop().time()
        if now > self._said_full_at + _SAY_FULL_EVERY_S:
            self._said_full_at = now
            log.warning("Node %s %s. Waiting for room, there or on another.", hop, reason)

    def _looks_up_ids(self, layers: Range) -> bool:
        return any(self._spec.layers[index].ngrams for index in range(*layers))

    async def _run(self, hop: Hop, goal: TaskGoal, inputs: TaskInput, adapter: AdapterParts | None) -> TaskOutput:
        blobs = await self._background(partial(adapter.blobs, hop.layers, hop.precision)) if adapter else []
        tokens = sum(inputs.lengths)
        if inputs.rows is not None and not self._looks_up_ids(hop.layers):
            inputs = replace(inputs, ids=())
        width = _output_width(self._spec, goal, hop.layers)
        output = await self._exchange.run(hop, goal, inputs, blobs, tokens * width)
        shape = None if goal == "forward" and inputs.targets else (tokens, width)
        lora = adapter.lora if adapter and goal == "backward" else None
        await self._background(partial(check_output, output, shape, lora, hop.layers))
        return output


def _output_width(spec: ModelSpec, goal: TaskGoal, layers: Range) -> int:
    if goal == "logits":
        return spec.vocab_size
    is_at_embeddings = goal == "embed" or (goal == "backward" and layers[0] == 0)
    return spec.hidden_size if is_at_embeddings else spec.residual_size


def _ending_as(inputs: TaskInput, other: TaskInput) -> TaskInput:
    return replace(inputs, gradient=other.gradient, targets=other.targets)
