"""One node, through the real client, beside llama.cpp."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks import machine
from benchmarks.baseline import FORMATS, Baseline
from benchmarks.measure import CACHE, arrival_times, decode_rate, fresh_ids, prefill_rate, running, side_by_side, smol
from benchmarks.report import Row
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.formats import kv_token_bytes, weight_bytes
from layerswarm.model.layout import layer_unit, parts_of

THREADS = (1, 2)
DECODE_TARGETS = {"bf16": 1.4, "int8": 1.25, "int4": 1.1}
LONG = 4096


def run(size: str) -> Iterator[Row]:
    model = smol(size)
    spec = open_checkpoint(model, CACHE).spec
    layers = (0, spec.layer_count)
    products = spec.layer_count * sum(part.rows * part.columns for part in parts_of(spec, layer_unit(0)))
    limits = {threads: (machine.memory_bandwidth(threads), machine.multiply_add_peak(threads)) for threads in THREADS}
    for threads, (bandwidth, peak) in limits.items():
        yield Row(f"memory bandwidth, {threads} thread(s)", bandwidth / 1e9, "GB/s")
        yield Row(f"float32 multiply-add peak, {threads} thread(s)", peak / 1e9, "G/s")

    long_state = None  # llama.cpp's cache has one layout at every precision, so it reads the long prompt once
    for precision in reversed(FORMATS):
        with ExitStack() as stack:
            # llama.cpp is faster with flash attention on short contexts, and without it on long ones.
            baseline, long_prompt = Baseline(model, precision, flash_attn=True), fresh_ids(LONG)
            start = partial(running, model, [layers], precision=precision)
            clients = {threads: stack.enter_context(start(threads=threads))[1] for threads in THREADS}
            weights = weight_bytes(spec, layers, precision)

            def compare(what, ours, theirs, target, share_per_token, limit, precision=precision):
                ratio, our_rate, their_rate = side_by_side(ours, theirs)
                share = our_rate * share_per_token
                detail = f"{our_rate:.1f} and {their_rate:.1f} tokens/s; {share:.0%} of the machine's limit"
                return Row(f"{size} {precision}, {what}", ratio, "x", target, None, detail, share >= limit)

            for threads, client in clients.items():
                baseline.use_threads(threads)
                (bandwidth, peak), on = limits[threads], f"{threads} thread(s)"
                decoding = partial(decode_rate, client), baseline.decode_rate
                yield compare(f"decoding, {on}", *decoding, DECODE_TARGETS[precision], weights / bandwidth, 0.85)
                reading = partial(prefill_rate, client), baseline.prefill_rate
                yield compare(f"prefill, {on}", *reading, 1.3, products / peak, 0.8)

            baseline.llama.close()
            baseline = Baseline(model, precision, LONG + 128, flash_attn=False)
            if long_state is None:
                baseline.llama.reset()
                baseline.llama.eval(long_prompt)
                long_state = baseline.llama.save_state()
            baseline.llama.load_state(long_state)
            with ThreadPoolExecutor() as pool:  # untimed: it fills the nodes' prefix caches
                list(pool.map(partial(arrival_times, ids=long_prompt, tokens=1), clients.values()))
            read = weights + LONG * spec.layer_count * kv_token_bytes(spec, precision)
            for threads, client in clients.items():
                baseline.use_threads(threads)
                decoding = partial(decode_rate, client, long_prompt, 16), partial(baseline.decode_rate, LONG, 16)
                yield compare(
                    f"decoding at {LONG}, {threads} thread(s)", *decoding, 1.0, read / limits[threads][0], 0.85
                )
            baseline.llama.close()
