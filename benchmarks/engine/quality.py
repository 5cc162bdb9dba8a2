"""What quantization costs SmolLM2-360M, on the prose of the Python Language Reference that ships with Python."""

import re
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks.baseline import Baseline
from benchmarks.measure import CACHE, smol
from benchmarks.report import Row
from layerswarm.engine.runner import MAX_BATCH_TOKENS, Engine, Job
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.formats import weight_bytes
from layerswarm.model.layout import parts_of, units_for
from layerswarm.model.tokenizer import Tokenizer

MODEL, WINDOWS, WINDOW_TOKENS = smol("360M"), 8, 1024


def prose() -> str:
    """Return the reference's paragraphs, without its code, tables and headings."""
    blocks = (block for _, text in sorted(topics.items()) for block in text.split("\n\n"))
    paragraphs = (" ".join(block.split()) for block in blocks if re.fullmatch(r"[A-Z](?:.|\n(?=\S))+\.", block))
    return "\n\n".join(dict.fromkeys(paragraphs))


def our_logits(engine: Engine, ids: list[int]) -> np.ndarray:
    cache, starts = engine.new_cache(engine.layers), range(0, len(ids), MAX_BATCH_TOKENS)
    outcomes = [engine.run([Job(cache, at, ids[at : at + MAX_BATCH_TOKENS])])[0] for at in starts]
    return engine.logits(np.concatenate([outcome.hidden for outcome in outcomes]))


def run() -> Iterator[Row]:
    checkpoint = open_checkpoint(MODEL, CACHE)
    spec, ids = checkpoint.spec, Tokenizer(checkpoint).encode(prose())
    layers = (0, spec.layer_count)
    engines = {name: Engine(Loader(checkpoint, name, CACHE).load(layers), 2) for name in ("bf16", "int8", "int4")}
    baseline = Baseline(MODEL, "int4", WINDOW_TOKENS, logits_all=True, flash_attn=True)
    totals = {name: np.zeros(3) for name in (*engines, "Q4_0")}  # loss, KL divergence from bf16, same top token
    for window in np.reshape(ids[: WINDOWS * WINDOW_TOKENS], (WINDOWS, WINDOW_TOKENS)).tolist():
        for name in totals:
            logits = baseline.logits(window) if name == "Q4_0" else our_logits(engines[name], window)
            logprobs = torch.from_numpy(logits[:-1]).log_softmax(-1)
            if name == "bf16":
                exact = logprobs
            loss = -logprobs[range(len(logprobs)), window[1:]].mean()
            divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
            totals[name] += np.array([loss, divergence, (exact.argmax(-1) == logprobs.argmax(-1)).float().mean()])

    perplexity = {name: float(np.exp(total[0] / WINDOWS)) for name, total in totals.items()}
    yield Row("perplexity at bf16", perplexity["bf16"], "", detail=f"{WINDOWS} windows of {WINDOW_TOKENS} tokens")
    for name, target in (("int8", 1), ("int4", 15), ("Q4_0", None)):
        _, divergence, agreement = totals[name] / WINDOWS
        rise = 100 * (perplexity[name] / perplexity["bf16"] - 1)
        detail = f"KL divergence {divergence:.4f}; same top token {agreement:.1%}"
        yield Row(f"perplexity above bf16, {name}", rise, "%", at_most=target, detail=detail)
    yield Row("perplexity at int4, to llama.cpp's Q4_0", perplexity["int4"] / perplexity["Q4_0"], at_most=1)
    count = sum(part.rows * part.columns for unit in units_for(spec, layers) for part in parts_of(spec, unit))
    bits = 8 * weight_bytes(spec, layers, "int4") / count
    yield Row("bits a weight at int4, head and scales included", bits, "", at_most=5, detail=f"{bits:.3f}")
