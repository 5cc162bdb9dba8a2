"""Triton chooses between compiling and interpreting when it is imported, so these run as a program.

It reads a list of calls as JSON, and prints their results.
"""

import dataclasses
import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from layerswarm.engine.cuda.backend import BATCH_SIZES
from layerswarm.engine.cuda.experts import choose
from layerswarm.engine.cuda.matmul import multiply
from layerswarm.engine.cuda.rowwise import Rows
from layerswarm.engine.cuda.tiles import Tiles
from layerswarm.engine.kv_cache import KvCache
from layerswarm.engine.layer_state import PagedState
from layerswarm.engine.pytorch.device import DeviceMemory
from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.sampler import Sampler
from layerswarm.engine.weights.loader import Loader
from layerswarm.engine.weights.packing import Matrix, pack
from layerswarm.engine.weights.units import made_up_layer
from layerswarm.model.block_types import TYPES_BY_NAME
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.formats import MAX_BATCH_TOKENS, kv_token_bytes
from layerswarm.model.known_specs import built_in
from layerswarm.model.spec import Experts
from layerswarm.protocol.messages import Sampling
from support import blocks
from support.block_specs import SPECS
from support.golden import made_up_weights

LAYERS = (4, 6)
CPU = torch.device("cpu")


def load(model, cache, precision, layers):
    return Loader(open_checkpoint(model, Path(cache)), precision, Path(cache)).load(layers)


def _cache_that_frees_nothing(weights):
    token_bytes = kv_token_bytes(weights.spec, weights.precision)
    memory = DeviceMemory(CPU)
    kinds = weights.spec.state_ranks(LAYERS)
    return KvCache(LAYERS, {kind: PagedState(ranks, token_bytes, memory) for kind, ranks in kinds.items()})


def _batch_beside_others(engine, long, filled, held, inputs):
    """Two tokens of a long stream whose pages are borrowed, between two new streams on other ranges."""
    long.borrow(filled, held)
    return [
        Job(engine.new_cache((5, 6)), 0, [0], inputs[:1], 1, Sampling()),
        Job(long, held, [0] * 2, inputs[1:3], 2, Sampling(1.0, seed=3)),
        Job(engine.new_cache(LAYERS), 0, [0], inputs[4:5], 1, Sampling(1.0, top_k=5)),
    ]


def _rows_of(outcomes):
    return np.concatenate([outcome.hidden for outcome in outcomes])


def _interpret_one(weights, held):
    plain = Engine(weights, 1, "torch")
    fast = Engine(weights, 1, "triton")
    inputs = np.random.default_rng(0).normal(0, 1, (held, weights.spec.hidden_size)).astype(np.float32)
    filled = fast.new_cache(LAYERS)  # on the CPU, plain torch can write its pages
    whole = _cache_that_frees_nothing(weights)
    for position in range(0, held, MAX_BATCH_TOKENS):
        rows = inputs[position : position + MAX_BATCH_TOKENS]
        for cache in (filled, whole):
            plain.run([Job(cache, position, [0] * len(rows), rows)])
    wanted = _rows_of(plain.run(_batch_beside_others(plain, _cache_that_frees_nothing(weights), whole, held, inputs)))
    long = fast.new_cache(LAYERS)
    jobs = _batch_beside_others(fast, long, filled, held, inputs)
    outcomes = fast.run(jobs)
    hidden = _rows_of(outcomes)

    logits = fast.logits(hidden)
    plain_logits = plain.logits(hidden)
    sampler = Sampler(weights.spec.vocab_size)
    places = [(job.sampling, job.position + len(job.ids) - n) for job in jobs for n in reversed(range(job.predict))]
    tokens = [token for outcome in outcomes for token in outcome.ids]
    logprobs = np.concatenate([outcome.logprobs for outcome in outcomes])
    cpu_tokens = [sampler.sample(row, *place) for row, place in zip(logits, places, strict=True)]
    cpu_logprobs = [sampler.logprob(row, token) for row, token in zip(logits, tokens, strict=True)]

    unfreed = _cache_that_frees_nothing(weights)
    unfreed.borrow(whole, held)
    (alone,) = fast.run([Job(unfreed, held, [0], inputs[1:2])])
    return {
        "rows": (np.linalg.norm(hidden - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).tolist(),
        "logits": float(np.abs(logits - plain_logits).max() / plain_logits.std()),
        "same_tokens": cpu_tokens == tokens,
        "logprobs": float(np.abs(logprobs - cpu_logprobs).max()),
        "same_bits_alone_with_every_page": alone.hidden.tobytes() == hidden[1].tobytes(),
        "has_freed_pages": any(page is None for state in long.states.values() for page in state.pages),
    }


def interpret(cache, *cases):
    reports = {}
    for case in cases:
        model, precision, held = case.rsplit(",", 2)
        reports[case] = _interpret_one(load(model, cache, precision, LAYERS), int(held))
    return reports


class _StandInGraph:
    """Like a CUDA graph, it runs nothing while it is captured, and later repeats the launches as they were."""

    def capture_begin(self, *_, **__):
        self._launches = []
        self._launching = InterpretedFunction.__getitem__

        def note(kernel, grid):
            return lambda *values, **options: self._launches.append(
                partial(self._launching(kernel, grid), *values, **options)
            )

        InterpretedFunction.__getitem__ = note

    def capture_end(self):
        InterpretedFunction.__getitem__ = self._launching

    def replay(self):
        for launch in self._launches:
            launch()


def _interpret_blocks(name, start, stop, precision, held, count, options=""):
    """A long stream goes back five tokens and adds `count`, beside a new stream. Then it repeats its last one."""
    layers, held, count = (int(start), int(stop)), int(held), int(count)
    if name in SPECS:
        weights = dataclasses.replace(made_up_weights(SPECS[name], precision), layers=layers)
    else:
        weights = load(name, Path(name).parent / "cache", precision or None, layers)
    plain = Engine(weights, 1, "torch")
    fast = Engine(weights, 1, "triton", "cpu:0", cpu_experts=range(*layers) if "host" in options else ())
    if "graphs" in options:
        fast.backend.capture(next(size for size in BATCH_SIZES if size > count))
    inputs = np.random.default_rng(0).normal(0, 1, (held + count, weights.spec.hidden_size)).astype(np.float32)

    def batch(engine):
        long = fast.new_cache(layers)  # on the CPU, plain torch can write its pages
        for position in range(0, held, 50):
            rows = -inputs[position : min(held, position + 50)]
            plain.run([Job(long, position, [0] * len(rows), rows)])
        jobs = [
            Job(fast.new_cache(layers), 0, [0], inputs[:1]),
            Job(long, held - 5, [0] * count, inputs[1 : 1 + count]),
        ]
        return long, _rows_of(engine.run(jobs))

    long, hidden = batch(fast)
    _, wanted = batch(plain)
    (alone,) = fast.run([Job(long, held - 5 + count - 1, [0], inputs[count : count + 1])])
    errors = np.linalg.norm(hidden - wanted, axis=1) / np.linalg.norm(wanted - inputs[: 1 + count], axis=1)
    return {"rows": errors.tolist(), "same_bits_alone": alone.hidden.tobytes() == hidden[-1].tobytes()}


def interpret_blocks(*cases):
    torch.cuda.CUDAGraph, torch.cuda.graph_pool_handle = _StandInGraph, object
    return {case: _interpret_blocks(*case.split(",")) for case in cases}


def _matrix(name, rows, columns):
    if name in TYPES_BY_NAME:
        return blocks.matrix_of(name, blocks.random_rows(name, rows, columns), columns)
    rng = np.random.default_rng(0)
    values = rng.normal(0, 1, (rows, columns)).astype(np.float32)
    if name == "mxfp4":
        groups = (rows, columns // 32)
        values = np.concatenate([rng.integers(0, 256, (*groups, 16)), rng.integers(120, 130, (*groups, 1))], 2)
        values = values.astype("u1")
    return Matrix(name, rows, columns, pack(values, name)[None])


def multiply_each_format(*names):
    """Rows of the identity read weights back, at every place in a tile, and over several tiles and parts."""
    errors = {}
    for name in names:
        block = TYPES_BY_NAME[name].values if name in TYPES_BY_NAME else 32
        columns = 512 if block == 256 else 256 + max(block, 32)
        picked = torch.arange(64) + 64 * (torch.arange(64) % (columns // 64))
        matrix = _matrix(name, 70, columns)
        parts = multiply(torch.eye(columns, dtype=torch.bfloat16)[picked], Tiles.of(matrix, CPU), None, None)
        exact = torch.from_numpy(matrix.unpack())[:, picked]
        is_normal = (exact == 0) | (exact.abs() >= 2.0**-126)  # the interpreter garbles bfloat16's subnormal numbers
        errors[name] = len(parts) > 1, int((exact.bfloat16() != parts.sum(0).T)[is_normal].sum())
    return errors


def group_rows():
    """Return, for a batch with padding, how many groups each expert gets, and whether they hold its picks."""
    rng, experts = np.random.default_rng(0), Experts(12, 2, 8, True)
    scores = torch.from_numpy(rng.normal(0, 1, (40, 12)).astype(np.float32))
    scores[:, 3] += 9
    scores[7] = torch.nan
    choices = choose(Rows(scores[None]), experts, None, None, torch.tensor([0] * 37 + [-1] * 3))
    groups = [(expert, picks[:count]) for expert, count, *picks in choices.groups.tolist() if count]
    picked = dict(sorted((pick, expert) for expert, picks in groups for pick in picks))
    wanted = scores[:37].topk(2).indices
    wanted[7] = torch.tensor([0, 1])
    return {
        "groups": list(Counter(expert for expert, _ in groups).values()),
        "right_picks": picked == dict(enumerate(wanted.flatten().tolist())),
    }


def _layer_to_compile(case, cache):
    """A case is a spec, a folder or a well-known model, with a precision, a number of rows and perhaps a layer."""
    model, precision, rows, *layer = case.split(",")
    if model in SPECS:
        weights = made_up_weights(SPECS[model], precision)
        return dataclasses.replace(weights, layers=(int(layer[0]), int(layer[0]) + 1)), int(rows)
    if Path(model).exists():
        return load(model, cache, precision, (5, 6)), int(rows)
    return made_up_layer(built_in(model)[1], precision, *map(int, layer)), int(rows)


def compile_ahead(capability, cache, *cases):
    """Go through a batch as on such a card, but stop each launch once its kernel is compiled."""
    target, compiled = GPUTarget("cuda", int(capability), 32), {}
    card = {"get_current_target": lambda: target, "get_current_device": lambda: capability, "get_current_stream": id}
    triton.runtime.driver.set_active(SimpleNamespace(**card))

    def only_compile(kernel, grid):
        def launch(*arguments, **options):
            made = kernel.warmup(*arguments, grid=grid, **options)
            compiled[made.hash] = {"name": made.name, "shared": made.metadata.shared, "cubin": len(made.asm["cubin"])}
            compiled[made.hash]["rough_sine"] = "sin.approx" in made.asm["ptx"]
            compiled[made.hash]["fused"] = options.get("enable_fp_fusion")

        return launch

    triton.runtime.jit.JITFunction.__getitem__ = only_compile
    for case in cases:
        if case in TYPES_BY_NAME:
            multiply(torch.zeros(1, 512, dtype=torch.bfloat16), Tiles.of(_matrix(case, 64, 512), CPU), None, None)
            continue
        weights, rows = _layer_to_compile(case, cache)
        engine, hidden = Engine(weights, 1, "triton"), np.zeros((rows, weights.spec.hidden_size), np.float32)
        predict = int(weights.layers[1] == weights.spec.layer_count and "head" in weights.units)
        engine.run([Job(engine.new_cache(engine.layers), 0, [0] * rows, hidden, predict)])
    return list(compiled.values())


def _speed_up_the_interpreter():
    """It searches the whole language for things to patch on each call within a kernel. Only the first finds any."""
    call_and_patch, called = InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function in called:
            return function.rewrite()(*arguments, **options)
        called.add(function)
        return call_and_patch(function, *arguments, **options)

    InterpretedFunction.__call__ = call


if __name__ == "__main__":
    _speed_up_the_interpreter()
    programs = {
        "interpret": interpret,
        "blocks": interpret_blocks,
        "multiply": multiply_each_format,
        "group": group_rows,
        "compile": compile_ahead,
    }
    print(json.dumps([programs[name](*arguments) for name, *arguments in json.load(sys.stdin)]))
