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


def _compare(name: str, ours: Rate, theirs: Rate, target: float, limit: tuple[float, float, str] | None) -> Row:
    """`limit` holds the tokens per second that the machine allows, the share of that which counts, and its name."""
    ratio, our_rate, their_rate = side_by_side(ours, theirs)
    detail = f"{our_rate:.1f} and {their_rate:.1f} tokens/s"
    if limit is None:
        return Row(name, ratio, at_least=target, detail=detail)
    share = our_rate / limit[0]
    return Row(name, ratio, "x", target, None, f"{detail}; {share:.0%} of {limit[2]}", share >= limit[1])


def run(size: str) -> Iterator[Row]:
    model = smol(size)
    spec = open_checkpoint(model, CACHE).spec
    layers = (0, spec.layer_count)
    products = spec.layer_count * sum(part.rows * part.columns for part in parts_of(spec, layer_unit(0)))
    bandwidth = {threads: machine.memory_bandwidth(threads) for threads in THREADS}
    peak = {threads: machine.multiply_add_peak(threads) for threads in THREADS}
    for threads, label in THREADS.items():
        yield Row(f"memory bandwidth, {label}", bandwidth[threads] / 1e9, "GB/s")
        yield Row(f"float32 multiply-add peak, {label}", peak[threads] / 1e9, "G/s")

    long_state = None  # llama.cpp's cache has one layout at every precision, so it reads the long prompt once
    for precision in reversed(FORMATS):
        with ExitStack() as stack:
            start = partial(running, model, [layers], precision=precision)
            swarms = {threads: stack.enter_context(start(threads=threads)) for threads in THREADS}
            clients = {threads: client for threads, (_, client) in swarms.items()}
            name, weights = f"{size} {precision}", weight_bytes(spec, layers, precision)

            # llama.cpp is faster with flash attention on short contexts, and without it on long ones.
            baseline = Baseline(model, precision, flash_attn=True)
            for threads, label in THREADS.items():
                baseline.use_threads(threads)
                ours, limit = partial(decode_rate, clients[threads]), (bandwidth[threads] / weights, 0.85, "bandwidth")
                yield _compare(
                    f"{name}, decoding, {label}", ours, baseline.decode_rate, DECODE_TARGETS[precision], limit
                )
                # The float32 peak is no limit for integer products.
                limit = (peak[threads] / products, 0.8, "the peak") if precision == "bf16" else None
                ours = partial(prefill_rate, clients[threads])
                yield _compare(f"{name}, prefill, {label}", ours, baseline.prefill_rate, 1.3, limit)
            baseline.llama.close()

            baseline, prompt = Baseline(model, precision, LONG + 128, flash_attn=False), fresh_ids(LONG)
            if long_state is None:
                baseline.llama.reset()
                baseline.llama.eval(prompt)
                long_state = baseline.llama.save_state()
            baseline.llama.load_state(long_state)
            # Reading the long prompt takes minutes, so the two-thread node reads it once, into its prefix cache. For
            # the one-thread figure, both of its threads are held to one core, which can only slow it.
            arrival_times(clients[2], prompt, 1)
            read = weights + LONG * spec.layer_count * kv_token_bytes(spec, precision)
            for threads, label in reversed(THREADS.items()):
                baseline.use_threads(threads)
                for thread in psutil.Process(swarms[2][0].nodes[0].process.pid).threads():
                    os.sched_setaffinity(thread.id, sorted(os.sched_getaffinity(0))[:threads])
                ours, theirs = partial(decode_rate, clients[2], prompt, 12), partial(baseline.decode_rate, LONG, 12)
                limit = bandwidth[threads] / read, 0.85, "bandwidth"
                yield _compare(f"{name}, decoding at {LONG}, {label}", ours, theirs, 1.0, limit)
            baseline.llama.close()
