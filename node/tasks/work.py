"""Computes one task at a time of each kind, within the shard's headroom."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from layerswarm.common.stopping import check_stop
from layerswarm.common.units import format_size
from layerswarm.engine import edges
from layerswarm.engine.adapters import AdaptedLayer
from layerswarm.engine.runner import HEAD_TOKENS, Engine
from layerswarm.engine.training.needs import Pass
from layerswarm.node.attachments.headroom import Claim, Headroom
from layerswarm.node.attachments.store import AttachmentStore
from layerswarm.node.serving.session_table import SessionTable
from layerswarm.node.serving.worker import Worker
from layerswarm.node.tasks.host import TaskHost
from layerswarm.node.tasks.pass_runner import PassRunner
from layerswarm.protocol.attachments import Array, FaultError, TaskInput, TaskOutput
from layerswarm.protocol.messages import Task
from layerswarm.protocol.tensors import Floats

_COPIES = 4  # of an output, until it is encoded
_MOST_KEPT_BYTES = 2 * 10**9  # a pass that would need more keeps only each layer's input, and computes twice


@dataclass(frozen=True)
class Admitted:
    """A task with its attachments. Once `stop` is set, its claim has been released and must not grow again."""

    task: Task
    inputs: TaskInput
    adapter: Sequence[AdaptedLayer]
    claim: Claim
    stop: threading.Event = field(default_factory=threading.Event)


class TaskWork:
    """Passes run in torch, beside the batches. The other goals take turns with those, and need no torch."""

    def __init__(
        self,
        engine: Engine,
        table: SessionTable,
        worker: Worker,
        store: AttachmentStore,
        headroom: Headroom,
        host: TaskHost,
    ) -> None:
        self._engine = engine
        self._worker = worker
        self._store = store
        self._headroom = headroom
        self._host = host
        self._runner = PassRunner(engine, store, host, lambda: table.busy_streams() > 0)
        self.offers_gradients = host.offers_gradients(engine) and headroom.limit_bytes > self._runner.process_bytes

    @property
    def progress(self) -> int:
        return self._host.progress

    def _check_fits(self, admitted: Admitted, size_bytes: int, beside_bytes: int = 0) -> None:
        """Refuse a task that would lack room even if it were alone."""
        task = admitted.task
        size_bytes += self._store.held_bytes(admitted.claim.client, [task.input, *task.adapter])
        limit_bytes = min(self._store.share_bytes, self._headroom.limit_bytes - beside_bytes)
        if size_bytes > limit_bytes:
            needs = f"needs {format_size(size_bytes)} for {sum(admitted.inputs.lengths)} tokens at once"
            raise FaultError("refused", f"{needs}, and has {format_size(limit_bytes)} for a client's tasks")

    def reserve(self, admitted: Admitted, size_bytes: int) -> None:
        """This takes the place of what the task held before."""
        check_stop(admitted.stop)
        self._store.reserve(admitted.claim, size_bytes)

    async def run_pass(self, admitted: Admitted) -> TaskOutput:
        task = admitted.task
        spec = self._engine.spec
        work = Pass((task.start, task.stop), admitted.inputs, admitted.adapter, is_backward=task.goal == "backward")
        least_bytes = work.memory_bytes(spec, keeps_all=False)
        whole_bytes = work.memory_bytes(spec, keeps_all=True)
        self._check_fits(admitted, least_bytes, self._runner.process_bytes)
        with self._runner.reserved():
            # The other half is for the inputs and outputs of the client's other tasks.
            keeps_all = whole_bytes <= min(_MOST_KEPT_BYTES, self._store.room_for(admitted.claim.client) // 2)
            self.reserve(admitted, whole_bytes if keeps_all else least_bytes)
            return await self._runner.run(work, keeps_all, admitted.stop)

    async def run_edge(self, admitted: Admitted) -> TaskOutput:
        """Compute what comes before the first layer or after the last."""
        goal = admitted.task.goal
        inputs = admitted.inputs
        weights = self._engine.weights
        width = weights.spec.vocab_size if goal == "logits" else weights.spec.residual_size
        size_bytes = 4 * _COPIES * sum(inputs.lengths) * width
        self._check_fits(admitted, size_bytes)
        self.reserve(admitted, size_bytes)
        if goal == "logits":
            assert inputs.rows is not None
            rows = await self._logits(inputs.rows.floats(), admitted.stop)
        else:
            compute = {"embed": edges.embeddings, "layer-input": edges.first_input, "norm": edges.final_norm}[goal]
            rows = await self._host.background(partial(compute, weights, inputs))
        self._host.note_progress()
        return TaskOutput(Array.exactly(rows))

    async def _logits(self, hidden: Floats, stop: threading.Event) -> Floats:
        pieces = []
        for first in range(0, len(hidden), HEAD_TOKENS):
            check_stop(stop)
            some = hidden[first : first + HEAD_TOKENS].copy()
            pieces.append(await self._worker.between_batches(partial(self._engine.logits, some)))
        return np.concatenate(pieces)

    def close(self) -> None:
        self._runner.close()
