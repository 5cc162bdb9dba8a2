"""How long a stream pauses when a node of its route dies or freezes: SmolLM2-135M, 200 tokens of context."""

import itertools
import time
from collections.abc import Iterator

from benchmarks.measure import GREEDY, fresh_ids, running, smol
from benchmarks.report import Row
from layerswarm.sim_net.processes import even_ranges

THIRDS = even_ranges(30, 3)


def _pause_s(signal: str, hop: int) -> float:
    with running(smol("135M"), [*THIRDS, THIRDS[hop]]) as (local, client):
        stream, times = client.generate(fresh_ids(190), max_tokens=30, **GREEDY), []
        for _ in stream:
            times.append(time.perf_counter())
            if len(times) == 10:
                victim = local.by_id(stream.route[hop].peer_id)
                victim.process.kill() if signal == "SIGKILL" else victim.freeze()
        if stream.failovers != 1:
            raise RuntimeError(f"The stream failed over {stream.failovers} times, not once.")
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def run() -> Iterator[Row]:
    for signal, target_s in (("SIGKILL", 1), ("SIGSTOP", 5)):
        pauses = [_pause_s(signal, hop) for hop in range(3)]
        detail = "first, middle and last hop: " + ", ".join(f"{pause:.2f} s" for pause in pauses)
        yield Row(f"longest pause after {signal}", max(pauses), "s", at_most=target_s, detail=detail)
