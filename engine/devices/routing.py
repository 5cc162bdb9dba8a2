"""Which experts the CPU chooses for each row of a layer, and whether rounding could make a device choose others."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerswarm.engine.cpu.backend import CpuBackend
from layerswarm.engine.cpu.program import Op
from layerswarm.engine.cpu.recorder import Buffer
from layerswarm.engine.kv_cache import Extension
from layerswarm.engine.runner import Backend, Engine
from layerswarm.engine.weights.units import Weights
from layerswarm.model.formats import MAX_BATCH_TOKENS
from layerswarm.model.layout import layer_unit
from layerswarm.model.spec import Experts
from layerswarm.protocol.tensors import Floats

Mask = NDArray[np.bool_]

SCORE_NOISE = 0.02  # the most that rounding is taken to move a router's score, as a share of the scores' spread


class Routing(NamedTuple):
    """What one layer's router makes of some rows."""

    chosen: Mask  # [rows, experts]
    is_clear: Mask  # [rows]: its choice is no near tie


def judge_routing(scores: Floats, experts: Experts, bias: Floats | None) -> Routing:
    """A choice is clear if it stands when each score moves by `SCORE_NOISE`, in whichever direction is worst."""
    noise = SCORE_NOISE * scores.std(1, keepdims=True)
    moved = np.stack([scores - noise, scores, scores + noise]).astype(np.float64)
    logarithm_of_total = np.logaddexp(0, moved) if experts.sigmoid else np.logaddexp.reduce(moved[1], 1, keepdims=True)
    merits = np.exp(moved - logarithm_of_total) + (0 if bias is None else bias)
    is_clear = np.ones(len(scores), bool)
    if experts.groups > 1:
        groups = merits.reshape(*merits.shape[:2], experts.groups, -1)
        allowed, is_clear = _best(np.sort(groups)[..., -2:].sum(-1), experts.chosen_groups)
        merits = np.where(allowed[..., None], groups, -np.inf).reshape(merits.shape)
    chosen, is_choice_clear = _best(merits, experts.chosen)
    return Routing(chosen, is_clear & is_choice_clear)


def _best(merits: NDArray[np.float64], count: int) -> Routing:
    """`merits` is the least, the computed and the greatest one, each as [rows, candidates]."""
    least, computed, greatest = merits
    chosen = (-computed).argsort().argsort() < count
    return Routing(chosen, np.where(chosen, least, np.inf).min(1) > np.where(chosen, -np.inf, greatest).max(1))


def router_scores(reference: Engine, index: int, inputs: Floats, threads: int) -> Floats:
    """Return the scores for one stream's inputs to a layer, as that engine on the CPU computes them."""
    weights = replace(reference.weights, layers=(index, index + 1))
    kind = _KernelsUpToRouter if isinstance(reference.backend, CpuBackend) else _TorchUpToRouter
    scores = []
    with closing(kind(weights, threads)) as front:
        cache = front.new_cache(weights.layers)
        for at in range(0, len(inputs), MAX_BATCH_TOKENS):
            rows = inputs[at : at + MAX_BATCH_TOKENS]
            cache.open_for_writing(at, len(rows), [0] * len(rows))
            scores.append(front.score(Extension(cache, at, len(rows)), rows))
            cache.finish_writing()
    return np.concatenate(scores)


class _KernelsUpToRouter(CpuBackend):
    """The program of its one layer ends before the experts are chosen, which would overwrite the scores."""

    def __init__(self, weights: Weights, threads: int) -> None:
        super().__init__(weights, threads)
        program = self._plain.instructions
        (stop,) = np.flatnonzero(program["op"] == Op.CHOOSE)
        choice = program[stop]
        self._scores = self._recorder.view(Buffer(int(choice["x"]), int(choice["x_stride"]), int(choice["experts"])))
        self._plain = self._plain.of([program[:stop]])

    def score(self, extension: Extension, rows: Floats) -> Floats:
        self.run_layers(extension.cache.layers, [extension], rows)
        return self._scores[: len(rows)].copy()


class _TorchUpToRouter:
    """Its one layer hands the scores over, in place of running the experts."""

    def __init__(self, weights: Weights, threads: int) -> None:
        name = layer_unit(weights.layers[0])
        units = {name: replace(weights.units[name], host_experts=self._note)}
        self._backend: Backend = Engine(replace(weights, units=units), threads, "torch").backend
        self.new_cache = self._backend.new_cache
        self.close = self._backend.close

    def _note(self, x: Floats, scores: Floats) -> Floats:
        self._scores = scores.copy()
        return np.zeros_like(x)

    def score(self, extension: Extension, rows: Floats) -> Floats:
        self._backend.run_layers(extension.cache.layers, [extension], rows)
        return self._scores
