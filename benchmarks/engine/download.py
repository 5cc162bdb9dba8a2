"""How much a node with a quarter of SmolLM2-360M's layers fetches from the real hub."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.measure import CACHE, smol
from benchmarks.report import Row
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.layout import parts_of, units_for

MODEL, LAYERS = smol("360M"), (8, 16)

# A process of its own, because the hub's library reads the place of its cache at import.
_COUNT = f"""
import pathlib, sys, huggingface_hub
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint
replies, cache = [], pathlib.Path(sys.argv[1])
huggingface_hub.get_session().event_hooks["response"].append(replies.append)
Loader(open_checkpoint({MODEL!r}, cache), "bf16", cache).prepare({LAYERS})
print(sum(reply.num_bytes_downloaded for reply in replies))
"""


def run() -> Iterator[Row]:
    spec = open_checkpoint(MODEL, CACHE).spec
    pieces = [piece for unit in units_for(spec, LAYERS) for part in parts_of(spec, unit) for piece in part.copies[0]]
    needed = sum(2 * math.prod(piece.shape) for piece in pieces)
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"HF_HUB_CACHE": empty}
        fetched = int(subprocess.check_output([sys.executable, "-P", "-c", _COUNT, empty], env=environment))
    detail = f"{fetched / 1e6:.1f} and {needed / 1e6:.1f} MB, config and tokenizer included"
    yield Row("bytes fetched, to the bytes of the node's tensors", fetched / needed, at_most=1.05, detail=detail)
