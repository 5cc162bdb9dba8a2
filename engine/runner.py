"""One pass over the weights, for any mix of streams, positions and sub-ranges."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from layerswarm.common.units import Range
from layerswarm.engine import transformer
from layerswarm.engine.cpu.backend import CpuBackend
from layerswarm.engine.cpu.kernels.sampling import Draw, Sampler
from layerswarm.engine.cpu.program import MAX_ROWS
from layerswarm.engine.devices.selection import BackendKind
from layerswarm.engine.kv_cache import Extension, KvCache
from layerswarm.engine.logits_processors import likeliest, steer
from layerswarm.engine.weights.units import Weights
from layerswarm.protocol.messages import Sampling, Top
from layerswarm.protocol.tensors import Floats

MAX_BATCH_TOKENS = MAX_ROWS
HEAD_TOKENS = 24  # logits are large, so the head takes only so many tokens at a time

__all__ = ["HEAD_TOKENS", "MAX_BATCH_TOKENS", "Backend", "BackendKind", "Engine", "Job", "Outcome"]


class Backend(Protocol):
    name: str

    def new_cache(self, layers: Range) -> KvCache: ...

    def run_layers(self, layers: Range, extensions: Sequence[Extension], hidden: Floats) -> Floats: ...

    def run_head(self, hidden: Floats) -> Floats:
        """Return logits, which are valid until the next call."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Job:
    """Consecutive tokens of one stream, to go through the layers of its cache."""

    cache: KvCache
    position: int
    ids: Sequence[int]
    hidden: Floats | None = None  # None on the way into layer 0
    predict: int = 0  # for this many final tokens, give the token that follows and its log-probability
    sampling: Sampling = Sampling()
    targets: Sequence[int] | None = None  # those following tokens, if they are given and not sampled
    earlier: Sequence[int] = ()  # for penalties: the answer's ids before `position`
    mask: bytes | None = None  # the tokens that may be sampled, a bit for each

    @property
    def is_plain(self) -> bool:
        """A backend with a `draw` method samples for such a job itself."""
        sampling = self.sampling
        is_cut = sampling.temperature and (sampling.top_k or sampling.top_p < 1)
        return not (is_cut or sampling.revision or self.mask or self.targets is not None)


@dataclass(frozen=True)
class Outcome:
    hidden: Floats
    ids: list[int]
    logprobs: list[float]
    tops: list[Top] = field(default_factory=list)


class Engine:
    """Not thread-safe, but for `new_cache`."""

    def __init__(
        self,
        weights: Weights,
        threads: int,
        backend: BackendKind | None = None,
        device: str = "cpu",
        low_bits: bool | None = None,
    ) -> None:
        """`low_bits` says whether the torch backend uses torch's own narrow products, as on a GPU by default."""
        self.spec, self.layers, self.precision = weights.spec, weights.layers, weights.precision
        self._weights = weights
        self.backend = _make_backend(weights, threads, backend, device, low_bits)
        self._sampler = Sampler(self.spec.vocab_size)
        self.backend_name = self.backend.name

    def new_cache(self, layers: Range) -> KvCache:
        return self.backend.new_cache(layers)

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Run up to `MAX_BATCH_TOKENS` tokens of different streams."""
        hidden = self._inputs(jobs)
        for job in jobs:
            job.cache.open_for_writing(job.position, len(job.ids))
        for start, stop in itertools.pairwise(sorted({cut for job in jobs for cut in job.cache.layers})):
            active = [n for n, job in enumerate(jobs) if job.cache.layers[0] <= start < job.cache.layers[1]]
            if active:
                extensions = [Extension(jobs[n].cache, jobs[n].position, len(jobs[n].ids)) for n in active]
                rows = self.backend.run_layers((start, stop), extensions, np.concatenate([hidden[n] for n in active]))
                for n, extension in zip(active, extensions, strict=True):
                    hidden[n], rows = rows[: extension.tokens], rows[extension.tokens :]
        outcomes = [Outcome(rows, [], []) for rows in hidden]
        self._predict(jobs, outcomes)
        return outcomes

    def logits(self, hidden: Floats) -> Floats:
        starts = range(0, len(hidden), HEAD_TOKENS)
        return np.concatenate([self.backend.run_head(hidden[at : at + HEAD_TOKENS]).copy() for at in starts])

    def _inputs(self, jobs: Sequence[Job]) -> list[Floats]:
        """Embed all streams' tokens in one call, which takes little longer than for one."""
        firsts = [job for job in jobs if job.hidden is None]
        places = [(token, job.position + offset) for job in firsts for offset, token in enumerate(job.ids)]
        rows = transformer.embed(self._weights, *np.array(places, np.intp).T) if places else np.zeros(0, np.float32)
        ends = itertools.accumulate(len(job.ids) for job in firsts)
        embedded = (rows[end - len(job.ids) : end] for job, end in zip(firsts, ends, strict=True))
        return [next(embedded) if job.hidden is None else job.hidden for job in jobs]

    def _predict(self, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> None:
        wanted = [
            (job, outcome, row)
            for job, outcome in zip(jobs, outcomes, strict=True)
            for row in range(len(job.ids) - job.predict, len(job.ids))
        ]
        if (draw := getattr(self.backend, "draw", None)) and (plain := [each for each in wanted if each[0].is_plain]):
            hidden = np.stack([outcome.hidden[row] for _, outcome, row in plain])
            draws = [Draw.of(job.sampling, job.position + row + 1) for job, _, row in plain]
            for (_, outcome, _), (token, logprob) in zip(plain, draw(hidden, draws), strict=True):
                outcome.ids.append(token)
                outcome.logprobs.append(logprob)
            wanted = [each for each in wanted if not each[0].is_plain]
        for first in range(0, len(wanted), HEAD_TOKENS):
            some = wanted[first : first + HEAD_TOKENS]
            all_logits = self.backend.run_head(np.stack([outcome.hidden[row] for _, outcome, row in some]))
            for (job, outcome, row), logits in zip(some, all_logits, strict=True):
                if job.targets is None:
                    answer = [*job.earlier, *job.ids[max(0, job.sampling.prompt_tokens - job.position) : row + 1]]
                    steered = steer(logits, job.sampling, answer, job.mask)
                    token = self._sampler.sample(steered, job.sampling, job.position + row + 1)
                else:
                    token = job.targets[len(outcome.ids)]
                outcome.ids.append(token)
                outcome.logprobs.append(self._sampler.logprob(logits, token))
                if count := job.sampling.top_logprobs:
                    outcome.tops.append(tuple((t, self._sampler.logprob(logits, t)) for t in likeliest(logits, count)))

    def close(self) -> None:
        self.backend.close()


def _make_backend(
    weights: Weights, threads: int, kind: BackendKind | None, device: str, low_bits: bool | None
) -> Backend:
    if kind == "triton":
        import torch

        from layerswarm.engine.cuda.backend import CudaBackend

        torch.set_num_threads(threads)  # for its work on the CPU; its own default ignores a container's quota
        return CudaBackend(weights, device)
    if kind != "torch" and weights.precision != "float32" and device == "cpu":
        return CpuBackend(weights, threads)
    from layerswarm.engine.pytorch.backend import TorchBackend  # torch takes seconds and 200 MB to import

    return TorchBackend(weights, threads, device, low_bits)
