"""The planner's tokens per second beside real nodes on shaped links, calibrated on one single-node run."""

import statistics
from collections.abc import Iterator

from benchmarks.measure import CACHE, decode_rate, smol
from benchmarks.report import Row
from benchmarks.swarm.distance import shaped, warm_client
from layerswarm.model.checkpoint import open_spec
from layerswarm.routing.cost import HOP_OVERHEAD_S
from layerswarm.routing.estimate import BANDWIDTH_SHARE, Links, Machine, estimate, token_work
from layerswarm.sim_net.processes import even_ranges
from layerswarm.sim_net.shaping import Shape

CALIBRATION = "360M"
ROUND_TRIPS_MS = {1: (0, 100), 2: (0, 40), 3: (10, 100), 4: (0, 100)}  # by the number of nodes


def _measure(size: str, ranges: list[tuple[int, int]], round_trips_ms: tuple[int, ...]) -> Iterator[float]:
    with shaped(smol(size), ranges, 0.0) as local:
        for round_trip_ms in round_trips_ms:
            local.usual = Shape(round_trip_ms / 2000)
            with warm_client(local, smol(size), draft=None) as client:  # a new one, which measures these links
                yield statistics.median(decode_rate(client, tokens=16 if round_trip_ms > 10 else 48) for _ in range(3))


def run() -> Iterator[Row]:
    spec = open_spec(smol(CALIBRATION), CACHE)
    (rate,) = _measure(CALIBRATION, [(0, spec.layer_count)], (0,))
    (layer_bytes, _), (head_bytes, _) = token_work(spec, "int8")
    bandwidth = (spec.layer_count * layer_bytes + head_bytes) / (1 / rate - HOP_OVERHEAD_S) / BANDWIDTH_SHARE
    machine = Machine("calibrated", 10**10, bandwidth, 1e11)
    yield Row(
        f"calibration: {CALIBRATION} on one node",
        rate,
        "tokens/s",
        detail=f"as for a machine of {bandwidth / 1e9:.1f} GB/s",
    )
    for size in ("360M", "135M"):
        spec = open_spec(smol(size), CACHE)
        for count, round_trips_ms in ROUND_TRIPS_MS.items():
            ranges = even_ranges(spec.layer_count, count)
            for measured, round_trip_ms in zip(_measure(size, ranges, round_trips_ms), round_trips_ms, strict=True):
                held = [(machine, layers) for layers in ranges]
                planned = estimate(spec, "int8", held, Links(round_trip_ms / 1000), 64, 8).tokens_per_s.value
                name = f"{size}, {count} node{'s' * (count > 1)}, {round_trip_ms} ms round trip"
                detail = f"{planned:.1f} planned and {measured:.1f} measured tokens/s"
                yield Row(name, planned / measured, "x", 0.8, 1.2, detail)
