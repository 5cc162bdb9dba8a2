"""Real weights over three node processes, beside transformers on the same 128 token ids."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.engine.quality import prose
from benchmarks.measure import CACHE, WORK, smol
from benchmarks.report import Row
from layerswarm.client import Swarm
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.sim_net.processes import LocalSwarm, even_ranges

MODELS = [smol("135M"), smol("360M"), smol("1.7B"), "openai-community/gpt2"]


def _theirs(model: str, ids: list[int], dtype: torch.dtype) -> np.ndarray:
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(torch.tensor([ids])).logits
    return logits[0, :-1].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def _ours(model: str, ids: list[int], ranges: list[tuple[int, int]], precision: str, cache: Path) -> np.ndarray:
    with LocalSwarm(model, cache) as local:
        local.start_all(ranges, precision=precision, threads=2)
        with Swarm(model, local.addresses, home=local.folder, cache=cache) as client:
            return np.array(client.score(ids))


def run() -> Iterator[Row]:
    transformers.utils.logging.disable_progress_bar()
    for model in MODELS:
        checkpoint, name = open_checkpoint(model, CACHE), model.split("/")[1].removesuffix("-Instruct")
        ids, count = Tokenizer(checkpoint).encode(prose()[:2000])[:128], checkpoint.spec.layer_count
        exact, thirds = _theirs(model, ids, torch.float32), even_ranges(count, 3)
        with tempfile.TemporaryDirectory(dir=WORK) as passing:
            error = np.abs(_ours(model, ids, thirds, "float32", Path(passing)) - exact).max()
        yield Row(f"{name}: largest error in a log-probability at float32", float(error), "", at_most=1e-3)
        cut, whole = (_ours(model, ids, ranges, "bf16", CACHE) for ranges in (thirds, [(0, count)]))
        ours, theirs = (float(np.abs(each - exact).mean()) for each in (cut, _theirs(model, ids, torch.bfloat16)))
        detail = f"{ours:.4f} and {theirs:.4f}"
        yield Row(f"{name}: mean error at bf16, to transformers' bfloat16", ours / theirs, at_most=1, detail=detail)
        yield Row(f"{name}: values that differ between one node and three", int((cut != whole).sum()), "", at_most=0)
