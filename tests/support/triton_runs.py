"""Triton chooses between compiling and interpreting when it is imported, so these run as programs."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from layerswarm.engine.cpu.kernels.sampling import Sampler
from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.weights.loader import Loader
from layerswarm.engine.weights.packing import Matrix, pack
from layerswarm.engine.weights.units import made_up_layer
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.known_specs import built_in
from layerswarm.protocol.messages import Sampling

REAL_SIZE = [("bf16", 32), ("int4", 1)]


def load(model, cache, precision, layers):
    return Loader(open_checkpoint(model, Path(cache)), precision, Path(cache)).load(layers)


def _pass_beside_others(engine, filled, held, inputs):
    """Three tokens of a long stream whose pages are borrowed, between two new streams on other ranges."""
    long = engine.new_cache((4, 6))
    long.borrow(filled, held)
    if engine.backend_name != "torch-cpu":
        for state in long.states.values():
            state.pages = [torch.as_tensor(page) for page in state.pages]
    asks = [Sampling(), Sampling(1.0, seed=3), Sampling(1.0, top_k=5)]
    jobs = [
        Job(engine.new_cache((5, 6)), 0, [0], inputs[:1], 1, asks[0]),
        Job(long, held, [0] * 3, inputs[1:4], 2, asks[1]),
    ]
    return [*jobs, Job(engine.new_cache((4, 6)), 0, [0], inputs[4:5], 1, asks[2])]


def interpret(cache, *cases):
    reports = {}
    for case in cases:
        model, precision, held = case.rsplit(",", 2)
        weights, held = load(model, cache, precision, (4, 6)), int(held)
        plain, fast = Engine(weights, 1, "torch"), Engine(weights, 1, "triton")
        inputs = np.random.default_rng(0).normal(0, 1, (held, weights.spec.hidden_size)).astype(np.float32)
        plain.run([Job(filled := plain.new_cache((4, 6)), 0, [0] * held, inputs)])
        wanted, outcomes = (each.run(jobs := _pass_beside_others(each, filled, held, inputs)) for each in (plain, fast))
        wanted, hidden = (np.concatenate([each.hidden for each in some]) for some in (wanted, outcomes))
        logits, plain_logits = fast.logits(hidden[[0, 2, 3, 4]]), plain.logits(hidden[[0, 2, 3, 4]])
        places = [(job.sampling, job.position + len(job.ids) - n) for job in jobs for n in reversed(range(job.predict))]
        sampler, said = (
            Sampler(weights.spec.vocab_size),
            [p for o in outcomes for p in zip(o.ids, o.logprobs, strict=True)],
        )
        (alone,) = fast.run([Job(fast.new_cache((5, 6)), 0, [0], inputs[:1])])
        reports[case] = {
            "rows": (np.linalg.norm(hidden - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).tolist(),
            "logits": float(np.abs(logits - plain_logits).max() / plain_logits.std()),
            "same_tokens": [sampler.sample(row, *at) for row, at in zip(logits, places, strict=True)]
            == [t for t, _ in said],
            "logprobs": max(
                abs(sampler.logprob(row, t) - logprob) for row, (t, logprob) in zip(logits, said, strict=True)
            ),
            "batch_changes": float(np.abs(alone.hidden[0] - hidden[0]).max()),
        }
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
    """Go through a pass as on such a card, but stop each launch once its kernel is compiled."""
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
