"""Generated weights in the shape of Llama 3.1 8B (16 GB), at int4 over four nodes. It needs 22 GB of disk."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.generated import LLAMA_8B, generate
from benchmarks.measure import PAIRS, WORK, decode_rate, peak_resident_bytes, prefill_rate
from benchmarks.report import Row
from layerswarm.client import Swarm
from layerswarm.model.families.registry import read_spec
from layerswarm.model.formats import weight_bytes
from layerswarm.sim_net.processes import LocalSwarm, even_ranges

SPEC, _ = read_spec(LLAMA_8B)


def run() -> Iterator[Row]:
    WORK.mkdir(parents=True, exist_ok=True)
    ranges = even_ranges(SPEC.layer_count, 4)
    with tempfile.TemporaryDirectory(dir=WORK) as temporary:
        folder = Path(temporary)
        generate(folder, LLAMA_8B)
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
