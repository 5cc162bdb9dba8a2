"""The transformer on the CPU kernels: recorded once, then run with one call from Python per pass."""

import itertools
from collections.abc import Sequence

import numpy as np

from layerswarm.common.units import Range
from layerswarm.engine import transformer
from layerswarm.engine.buffers import address_of, allocate
from layerswarm.engine.cpu.kernels import attention
from layerswarm.engine.cpu.program import MAX_ROWS, TOKEN
from layerswarm.engine.cpu.recorder import Buffer, Recorder, row_stride
from layerswarm.engine.cpu.thread_pool import ThreadPool
from layerswarm.engine.kv_cache import Extension, KvCache
from layerswarm.engine.weights.units import Weights
from layerswarm.model.formats import kv_token_bytes
from layerswarm.protocol.tensors import Floats

KERNELS_VERSION = 1  # raise it whenever any result changes by a bit; the golden tests will say


class CpuBackend:
    name = f"cpu-kernels/{KERNELS_VERSION}"

    def __init__(self, weights: Weights, threads: int) -> None:
        spec, self._first_layer = weights.spec, weights.layers[0]
        self._weights = weights  # programs hold only addresses
        stride = row_stride(spec.hidden_size)
        self._residual = allocate(MAX_ROWS * stride).view(np.float32).reshape(MAX_ROWS, -1)[:, : spec.hidden_size]
        residual = Buffer(address_of(self._residual), stride, spec.hidden_size)
        self._recorder = recorder = Recorder(spec, residual)
        programs = []
        for index in range(*weights.layers):
            transformer.run_layer(recorder, weights, index, residual)
            programs.append(recorder.finish())
        self._program = np.concatenate(programs).astype(programs[0].dtype)
        self._starts = [0, *itertools.accumulate(map(len, programs))]
        if "head" in weights.units:
            self._logits = recorder.view(transformer.run_head(recorder, weights, residual))
            self._head = recorder.finish()
        group = spec.heads // spec.kv_heads
        self._span_tokens = max(1, attention.QUERIES_PER_TASK // group)
        self._thread_pool = ThreadPool(threads, attention.scratch_bytes(self._span_tokens * group, spec.head_dim))

    def new_cache(self, layers: Range) -> KvCache:
        return KvCache(layers, kv_token_bytes(self._weights.spec, self._weights.precision))

    def run_layers(self, layers: Range, extensions: Sequence[Extension], hidden: Floats) -> Floats:
        tokens: list[tuple[int, int, int]] = []
        spans = []
        for cache, position, count in extensions:
            firsts = range(0, count, self._span_tokens)
            spans += [(len(tokens) + first, min(self._span_tokens, count - first)) for first in firsts]
            pages = address_of(cache.page_addresses)
            tokens += [(position + offset, pages, cache.layers[0]) for offset in range(count)]
        self._residual[: len(hidden)] = hidden
        begin, end = (self._starts[layer - self._first_layer] for layer in layers)
        self._thread_pool.run(self._program[begin:end], np.array(tokens, TOKEN), np.array(spans, np.int64))
        return self._residual[: len(hidden)].copy()

    def run_head(self, hidden: Floats) -> Floats:
        self._residual[: len(hidden)] = hidden
        self._thread_pool.run(self._head, np.zeros(len(hidden), TOKEN), np.zeros((0, 2), np.int64))
        return self._logits[: len(hidden)]

    def close(self) -> None:
        self._thread_pool.close()
