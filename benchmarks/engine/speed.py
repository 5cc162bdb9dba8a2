"""One node, through the real client, beside llama.cpp."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import psutil

from benchmarks import machine
from benchmarks.baseline import FORMATS, Baseline
from benchmarks.measure import (
    CACHE,
    THREADS,
    arrival_times,
    decode_rate,
    fresh_ids,
    prefill_rate,
    running,
    side_by_side,
    smol,
)
from benchmarks.report import Row
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.formats import kv_token_bytes, weight_bytes
from layerswarm.model.layout import layer_unit, parts_of

Rate = Callable[[], float]

DECODE_TARGETS = {"bf16": 1.4, "int8": 1.25, "int4": 1.1}
LONG = 4096


class _Limit:
    """The best that a probe has reached so far. It probes beside every comparison, since a machine's speed drifts."""

    def __init__(self, name: str, probe: Callable[[int], float], enough: float) -> None:
        self.name, self.enough, self._probe = name, enough, probe
        self.best = {threads: probe(threads) for threads in THREADS}

    def share(self, threads: int, reached: float) -> float:
        self.best[threads] = max(self.best[threads], self._probe(threads))
        return reached / self.best[threads]


def _compare(
    name: str, threads: int, rates: tuple[Rate, Rate], target: float, limit: _Limit | None, per_token: float
) -> Row:
    """`per_token` is how much of what `limit` measures one token needs."""
    ratio, ours, theirs = side_by_side(*rates)
    name, detail = f"{name}, {THREADS[threads]}", f"{ours:.1f} and {theirs:.1f} tokens/s"
    if limit is None:
        return Row(name, ratio, at_least=target, detail=detail)
    share = limit.share(threads, ours * per_token)
    # Above 100 % the probe has missed the limit, and proves nothing.
    return Row(name, ratio, "x", target, None, f"{detail}; {share:.0%} of {limit.name}", limit.enough <= share <= 1)


def run(size: str, *precisions: str) -> Iterator[Row]:
    model = smol(size)
    spec = open_checkpoint(model, CACHE).spec
    layers = (0, spec.layer_count)
    products = spec.layer_count * sum(part.rows * part.columns for part in parts_of(spec, layer_unit(0)))
    bandwidth = _Limit("bandwidth", machine.memory_bandwidth, 0.85)
    peak = _Limit("the peak", machine.multiply_add_peak, 0.8)

    long_state = None  # llama.cpp's cache has one layout at every precision, so it reads the long prompt once
    for precision in precisions or reversed(FORMATS):
        with ExitStack() as stack:
            start = partial(running, model, [layers], precision=precision)
            swarms = {threads: stack.enter_context(start(threads=threads)) for threads in THREADS}
            name, weights = f"{size} {precision}", weight_bytes(spec, layers, precision)

            # llama.cpp is faster with flash attention on short contexts, and without it on long ones.
            baseline = Baseline(model, precision, flash_attn=True)
            for threads, (_, client) in swarms.items():
                baseline.use_threads(threads)
                rates = partial(decode_rate, client), baseline.decode_rate
                yield _compare(f"{name}, decoding", threads, rates, DECODE_TARGETS[precision], bandwidth, weights)
                rates = partial(prefill_rate, client), baseline.prefill_rate
                limit = peak if precision == "bf16" else None  # the float32 peak is no limit for integer products
                yield _compare(f"{name}, prefill", threads, rates, 1.3, limit, products)
            baseline.llama.close()

            baseline, prompt = Baseline(model, precision, LONG + 128, flash_attn=False), fresh_ids(LONG)
            if long_state is None:
                baseline.llama.reset()
                baseline.llama.eval(prompt)
                long_state = baseline.llama.save_state()
            baseline.llama.load_state(long_state)
            # Reading the long prompt takes minutes, so the two-thread node reads it once, into its prefix cache. For
            # the one-thread figure, both of its threads are held to one core, which can only slow it.
            local, client = swarms[2]
            arrival_times(client, prompt, 1)
            read = weights + LONG * spec.layer_count * kv_token_bytes(spec, precision)
            for threads in reversed(THREADS):
                baseline.use_threads(threads)
                for thread in psutil.Process(local.nodes[0].process.pid).threads():
                    os.sched_setaffinity(thread.id, sorted(os.sched_getaffinity(0))[:threads])
                rates = partial(decode_rate, client, prompt, 12), partial(baseline.decode_rate, LONG, 12)
                yield _compare(f"{name}, decoding at {LONG}", threads, rates, 1.0, bandwidth, read)
            baseline.llama.close()

    for threads, label in THREADS.items():
        yield Row(f"memory bandwidth, {label}", bandwidth.best[threads] / 1e9, "GB/s")
        yield Row(f"float32 multiply-add peak, {label}", peak.best[threads] / 1e9, "G/s")
