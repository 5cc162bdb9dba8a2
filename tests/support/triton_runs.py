"""Triton chooses between compiling and interpreting when it is imported, so these run as programs."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from layerswarm.engine.kv_cache import KvCache
from layerswarm.engine.layer_state import PagedState
from layerswarm.engine.pytorch.device import DeviceMemory
from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.sampler import Sampler
from layerswarm.engine.weights.loader import Loader
from layerswarm.engine.weights.packing import Matrix, pack
from layerswarm.engine.weights.units import made_up_layer
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.formats import MAX_BATCH_TOKENS, kv_token_bytes
from layerswarm.model.known_specs import built_in
from layerswarm.protocol.messages import Sampling

LAYERS = (4, 6)
REAL_SIZE = [("bf16", 32), ("int4", 1)]


def load(model, cache, precision, layers):
    return Loader(open_checkpoint(model, Path(cache)), precision, Path(cache)).load(layers)


def _cache_that_frees_nothing(weights):
    token_bytes = kv_token_bytes(weights.spec, weights.precision)
    memory = DeviceMemory(torch.device("cpu"))
    kinds = weights.spec.state_ranks(LAYERS)
    return KvCache(LAYERS, {kind: PagedState(ranks, token_bytes, memory) for kind, ranks in kinds.items()})


def _batch_beside_others(engine, long, filled, held, inputs):
    """Three tokens of a long stream whose pages are borrowed, between two new streams on other ranges."""
    long.borrow(filled, held)
    return [
        Job(engine.new_cache((5, 6)), 0, [0], inputs[:1], 1, Sampling()),
        Job(long, held, [0] * 3, inputs[1:4], 2, Sampling(1.0, seed=3)),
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

    logits = fast.logits(hidden[[0, 2, 3, 4]])
    plain_logits = plain.logits(hidden[[0, 2, 3, 4]])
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


def multiply_each_format():
    """Rows of the identity read each weight back, over several blocks of rows, tiles and parts."""
    from layerswarm.engine.cuda.matmul import Tiles, multiply

    rng, errors = np.random.default_rng(0), {}
    for format in ("bf16", "int8", "int4", "mxfp4"):
        values = rng.normal(0, 1, (70, 288)).astype(np.float32)
        if format == "mxfp4":
            values = np.concatenate([rng.integers(0, 256, (70, 9, 16)), rng.integers(120, 130, (70, 9, 1))], 2).astype(
                "u1"
            )
        matrix = Matrix(format, 70, 288, pack(values, format)[None])
        parts = multiply(torch.eye(288, dtype=torch.bfloat16), Tiles.of(matrix, torch.device("cpu")), None, None)
        errors[format] = len(parts), float((parts.sum(0).T - torch.from_numpy(matrix.unpack()).bfloat16()).abs().max())
    return errors


def compile_ahead(capability, cache, *models):
    """Go through a batch as on such a card, but stop each launch once its kernel is compiled."""
    target, compiled = GPUTarget("cuda", int(capability), 32), {}
    card = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**card))

    def only_compile(kernel, grid):
        def launch(*arguments, **options):
            made = kernel.warmup(*arguments, grid=grid, **options)
            compiled[made.hash] = {"name": made.name, "shared": made.metadata.shared, "cubin": len(made.asm["cubin"])}
            compiled[made.hash]["rough_sine"] = "sin.approx" in made.asm["ptx"]

        return launch

    triton.runtime.jit.JITFunction.__getitem__ = only_compile
    runs = [(made_up_layer(built_in("llama-3.1-8b")[1], precision), rows) for precision, rows in REAL_SIZE]
    for weights, rows in runs + [(load(model, cache, "int8", (5, 6)), 1) for model in models]:
        engine, hidden = Engine(weights, 1, "triton"), np.zeros((rows, weights.spec.hidden_size), np.float32)
        engine.run([Job(engine.new_cache(engine.layers), 0, [0] * rows, hidden, int("head" in weights.units))])
    return list(compiled.values())


if __name__ == "__main__":
    programs = {"interpret": interpret, "multiply": multiply_each_format, "compile": compile_ahead}
    print(json.dumps(programs[sys.argv[1]](*sys.argv[2:])))
