"""How much of the rough audit's tolerance honest nodes use, and which lies it catches, on real weights."""

import itertools
from collections.abc import Iterator
from typing import get_args

from benchmarks.measure import CACHE, smol
from benchmarks.prompts import PROMPTS
from benchmarks.report import Row
from layerswarm.client.audit.verdict import COARSE, FINE, WINDOW, WITNESS_TOPS, Tolerance, strain
from layerswarm.client.session.request import Claim
from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.protocol.messages import Sampling
from layerswarm.sim_net.testing.liars import Lie, corrupt

TOKENS = 80
KINDS = {"bf16": "kernels", "int8": "kernels", "int4": "kernels", "float32": "torch"}


def _engine(model: str, precision: str) -> Engine:
    checkpoint = open_checkpoint(model, CACHE)
    return Engine(Loader(checkpoint, precision, CACHE).load((0, checkpoint.spec.layer_count)), 1, KINDS[precision])


def _claims(outcome) -> list[Claim]:
    return [Claim(0, *each, b"", ()) for each in zip(outcome.ids, outcome.logprobs, outcome.tops, strict=True)]


def _speak(engine: Engine, asks: list[tuple[list[int], Sampling]]) -> list[list[Claim]]:
    jobs = [Job(engine.new_cache(engine.layers), 0, ids, None, 1, sampling) for ids, sampling in asks]
    answers = [_claims(engine.run([job])[0]) for job in jobs]
    for step in range(TOKENS - 1):
        pairs = zip(jobs, answers, strict=True)
        steps = [Job(job.cache, len(job.ids) + step, [said[-1].token], None, 1, job.sampling) for job, said in pairs]
        for said, outcome in zip(answers, engine.run(steps), strict=True):
            said += _claims(outcome)
    return answers


def _worst_strains(verifier: Engine, asks, answers, tolerance: Tolerance) -> list[float]:
    """Return, for each answer, the most that any window of it uses."""
    strains = []
    for (ids, sampling), said in zip(asks, answers, strict=True):
        cache = verifier.new_cache(verifier.layers)
        heard = _claims(verifier.run([Job(cache, 0, ids, None, 1, sampling)])[0])
        rest = [claim.token for claim in said[:-1]]
        heard += _claims(verifier.run([Job(cache, len(ids), rest, None, len(rest), sampling)])[0])
        pairs = list(zip(said, heard, strict=True))
        strains.append(max(strain(pairs[max(0, end - WINDOW) : end], tolerance) for end in range(1, TOKENS + 1)))
    return strains


def run() -> Iterator[Row]:
    for model, label in ((smol("135M"), "SmolLM2-135M"), ("openai-community/gpt2", "GPT-2")):
        tokenizer = Tokenizer(open_checkpoint(model, CACHE))
        prompts = [tokenizer.encode(text, add_special_tokens=True)[:40] for texts in PROMPTS.values() for text in texts]
        asks = [(ids, Sampling(0.8 * (n % 2), seed=n, top_logprobs=WITNESS_TOPS)) for n, ids in enumerate(prompts)]
        engines = {precision: _engine(model, precision) for precision in KINDS}
        answers = {precision: _speak(engine, asks) for precision, engine in engines.items()}
        for name, tolerance in (("fine", FINE), ("coarse", COARSE)):
            pairs = [pair for pair in itertools.permutations(KINDS, 2) if ("int4" in pair) == (tolerance is COARSE)]
            worst = max((max(_worst_strains(engines[b], asks, answers[a], tolerance)), a, b) for a, b in pairs)
            detail = f"{worst[1]} checked by {worst[2]}; {len(pairs) * len(asks)} answers of {TOKENS} tokens"
            yield Row(f"{label}: most of the {name} tolerance used", 100 * worst[0], "%", at_most=100, detail=detail)
        for lie in (each for each in get_args(Lie) if each != "serves other weights"):
            corrupt(liar := _engine(model, "bf16"), lie, model, CACHE)
            said = _speak(liar, asks)
            fine, coarse = (
                sum(each > 1 for each in _worst_strains(engines[precision], asks, said, tolerance))
                for precision, tolerance in (("int8", FINE), ("int4", COARSE))
            )
            yield Row(
                f"{label}: caught of {len(asks)}, if it {lie}", fine, "", detail=f"{coarse} with an int4 verifier"
            )
