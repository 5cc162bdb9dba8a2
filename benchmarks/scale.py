"""Generated weights in the shape of Llama 3.1 8B (16 GB), at int4 over four nodes. It needs 22 GB of disk."""

import json
import math
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from benchmarks.measure import PAIRS, WORK, decode_rate, peak_resident_bytes, prefill_rate, smol
from benchmarks.report import Row
from layerswarm.client import Swarm
from layerswarm.model.families import read_spec
from layerswarm.model.formats import weight_bytes
from layerswarm.model.layout import parts_of, units_for
from layerswarm.sim_net.processes import LocalSwarm, even_ranges

ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "rope_scaling": {"rope_type": "llama3", **ROPE},
}
SPEC, _ = read_spec(CONFIG)


def _generate(folder: Path) -> None:
    noise, weight_map = (0.02 * torch.randn(1 << 24)).bfloat16(), {}
    for unit in units_for(SPEC, (0, SPEC.layer_count)):
        tensors = {}
        for piece in (piece for part in parts_of(SPEC, unit) for piece in part.copies[0]):
            size, name = math.prod(piece.shape), ("" if "lm_head" in piece.tensor else "model.") + piece.tensor
            values = noise.roll(len(weight_map) * 997).repeat(-(-size // len(noise)))[:size].view(piece.shape)
            tensors[name] = values + 1 if values.ndim == 1 else values
            weight_map[name] = f"model-{unit}.safetensors"
        save_file(tensors, folder / f"model-{unit}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shutil.copyfile(hf_hub_download(smol("135M"), "tokenizer.json"), folder / "tokenizer.json")


def run() -> Iterator[Row]:
    WORK.mkdir(parents=True, exist_ok=True)
    ranges = even_ranges(SPEC.layer_count, 4)
    with tempfile.TemporaryDirectory(dir=WORK) as temporary:
        folder = Path(temporary)
        _generate(folder)
        for start in ("first start: hash, quantize and store", "later start"):
            with LocalSwarm(folder, folder / "cache") as local:
                began = time.perf_counter()
                nodes = local.start_all(ranges, precision="int4", threads=2, memory="2.2GB")
                yield Row(f"all four nodes ready, {start}", time.perf_counter() - began, "s")
                if start == "later start":
                    with Swarm(folder, local.addresses, home=local.folder, cache=folder / "cache") as client:
                        yield Row(
                            "decoding",
                            statistics.median(decode_rate(client, None, 12) for _ in range(PAIRS)),
                            "tokens/s",
                        )
                        yield Row("prefill of 128 tokens", prefill_rate(client, 128), "tokens/s")
                peaks = [peak_resident_bytes(node.process.pid) for node in nodes]
                each = zip(peaks, (weight_bytes(SPEC, layers, "int4") for layers in ranges), strict=True)
                detail = "peak / weights: " + ", ".join(f"{peak / 1e9:.2f} / {held / 1e9:.2f}" for peak, held in each)
                yield Row(f"largest node, {start.split(':')[0]}", max(peaks) / 1e9, "GB", detail=detail)
