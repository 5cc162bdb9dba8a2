"""Triton chooses between compiling and interpreting when it is imported, so these run as programs."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from layerswarm.engine import selfcheck
from layerswarm.engine.loading import Loader
from layerswarm.engine.runner import Engine, Job
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.protocol.messages import Sampling


def load(model, cache, precision, layers):
    return Loader(open_checkpoint(model, Path(cache)), precision, Path(cache)).load(layers)


def interpret(model, cache, precision):
    """Two layers and the head: a stream that crosses a page, others beside it, and one that borrows its page."""
    weights, results = load(model, cache, precision, (4, 6)), {}
    inputs = np.random.default_rng(0).normal(0, 1, (69, weights.spec.hidden_size)).astype(np.float32)
    rows = 69 if not weights.spec.layers[5].experts else 26  # the interpreter takes long over each expert's row
    for backend in ("torch", "triton"):
        engine = Engine(weights, 1, backend)
        long, short, copy = engine.new_cache((4, 6)), engine.new_cache((5, 6)), engine.new_cache((4, 6))
        held = rows - 3
        start = engine.run([Job(long, 0, [0] * held, inputs[:held])])
        copy.borrow(long, held)
        jobs = [Job(long, held, [0] * 2, inputs[held : held + 2], 2, Sampling(1.0, seed=3))]
        together = engine.run(
            [
                Job(short, 0, [0], inputs[:1], 1),
                *jobs,
                Job(engine.new_cache((4, 6)), 0, [0], inputs[1:2], 1, Sampling(1.0, 5)),
            ]
        )
        (alone,) = engine.run([Job(copy, held, [0], inputs[held : held + 1], 1, Sampling(1.0, seed=3))])
        results[backend] = np.concatenate([each.hidden for each in (*start, *together)])
        if backend == "triton":
            hidden = np.concatenate([each.hidden for each in together])
            logits, plain_logits = engine.logits(hidden), Engine(weights, 1, "torch").logits(hidden)
            sampler, asks = (
                engine._sampler,
                [(Sampling(), 1), *[(jobs[0].sampling, held + n) for n in (1, 2)], (Sampling(1.0, 5), 1)],
            )
            tokens = [sampler.sample(row, *ask) for row, ask in zip(logits, asks, strict=True)]
            report = {
                "logits": float(np.abs(logits - plain_logits).max() / plain_logits.std()),
                "same_tokens": tokens == [token for each in together for token in each.ids],
                "logprobs": max(
                    abs(sampler.logprob(row, t) - p)
                    for row, t, p in zip(logits, tokens, [p for each in together for p in each.logprobs], strict=True)
                ),
                "batch_changes": float(np.abs(alone.hidden[0] - together[1].hidden[0]).max()),
            }
    errors = np.linalg.norm(results["triton"] - results["torch"], axis=1) / np.linalg.norm(results["torch"], axis=1)
    return report | {"rows": sorted(errors.tolist())}


def self_check(model, cache, precision):
    weights = load(model, cache, precision, (5, 6))
    selfcheck.compare(Engine(weights, 1, "triton"), selfcheck.expect(weights, 1))
    return "passed"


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
    for model, precision, rows in (each.rsplit(",", 2) for each in models):
        last = open_checkpoint(model, Path(cache)).spec.layer_count
        engine = Engine(load(model, cache, precision, (last - 1, last)), 1, "triton")
        hidden = np.zeros((int(rows), engine.spec.hidden_size), np.float32)
        engine.run([Job(engine.new_cache(engine.layers), 0, [0] * len(hidden), hidden, 1)])
    return list(compiled.values())


if __name__ == "__main__":
    print(
        json.dumps(
            {"interpret": interpret, "self-check": self_check, "compile": compile_ahead}[sys.argv[1]](*sys.argv[2:])
        )
    )
