"""What happened in a simulated run, and the report that sums it up."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerswarm.client import HopTime, Token
from layerswarm.protocol.messages import Precision
from layerswarm.sim_net.scenario import Expectations

REPORT_FORMAT = 1
_BINS = 60


@dataclass
class StreamRecord:
    prompt: list[int]
    answer_tokens: int
    seed: int
    began_s: float
    tokens: list[Token] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)
    pauses_s: list[float] = field(default_factory=list)  # before each token that followed a failover
    failovers: int = 0
    precisions: set[Precision] = field(default_factory=set)
    hop_times: list[HopTime] = field(default_factory=list)
    error: str | None = None
    ended_s: float = 0.0
    matches_reference: bool | None = None  # None if it mixed precisions, which no single node can repeat

    @property
    def is_finished(self) -> bool:
        return len(self.tokens) == self.answer_tokens


@dataclass
class Record:
    streams: list[StreamRecord] = field(default_factory=list)
    coverage: list[tuple[float, float]] = field(default_factory=list)  # when, and the share of layers served
    events: list[tuple[float, str]] = field(default_factory=list)
    duration_s: float = 0.0


def _percentiles(values: Sequence[float]) -> dict[str, float]:
    shares = {"p50": 50, "p95": 95, "p99": 99, "max": 100} if values else {}
    return {name: float(np.percentile(values, share)) for name, share in shares.items()}


def _token_way_s(stream: StreamRecord) -> tuple[float, float]:
    """Split the usual time between two tokens into what the hops report, and the rest."""
    gap_s = statistics.median(later - earlier for earlier, later in itertools.pairwise(stream.times_s))
    in_nodes_s = min(gap_s, sum(hop.compute_s for hop in stream.hop_times))
    return in_nodes_s, gap_s - in_nodes_s


def summarise(record: Record, expect: Expectations) -> dict[str, Any]:
    streams, duration_s = record.streams, max(record.duration_s, 1e-9)
    times = [at for stream in streams for at in stream.times_s]
    counts, edges = np.histogram(times, max(1, min(_BINS, int(duration_s / 2))), (0, duration_s))
    ways = [_token_way_s(stream) for stream in streams if len(stream.tokens) > 1]
    stalls = [each.ended_s - each.times_s[-1] for each in streams if each.tokens and not each.is_finished]
    matches = [stream.matches_reference for stream in streams if stream.matches_reference is not None]
    report: dict[str, Any] = {
        "format": REPORT_FORMAT,
        "text": next(("".join(token.text for token in each.tokens) for each in streams if each.tokens), ""),
        "duration_s": duration_s,
        "streams": len(streams),
        "finished": sum(stream.is_finished for stream in streams),
        "errors": dict(Counter(stream.error for stream in streams if stream.error)),
        "compared": len(matches),
        "matches_reference": bool(matches) and all(matches),
        "tokens": len(times),
        "tokens_per_second": len(times) / duration_s,
        "first_token_s": _percentiles([each.times_s[0] - each.began_s for each in streams if each.tokens]),
        "token_s": _percentiles([b - a for each in streams for a, b in itertools.pairwise(each.times_s)] + stalls),
        "failovers": sum(stream.failovers for stream in streams),
        "failover_pauses_s": sorted(pause for stream in streams for pause in stream.pauses_s),
        "token_time_s": {
            "network": statistics.fmean([between for _, between in ways] or [0]),
            "nodes": statistics.fmean([in_nodes for in_nodes, _ in ways] or [0]),
        },
        "covered": statistics.fmean([share == 1 for _, share in record.coverage] or [0]),
        "coverage": record.coverage,
        "throughput": list(zip(edges.tolist(), (np.append(counts, counts[-1]) / edges[1]).tolist(), strict=True)),
        "events": [{"at_s": at, "text": text} for at, text in record.events],
    }
    checks = _judge(report, expect)
    return report | {"expectations": checks, "held": all(check["held"] for check in checks)}


def _judge(report: dict[str, Any], expect: Expectations) -> list[dict[str, Any]]:
    least = {
        "finished": report["finished"] / max(1, report["streams"]),
        "matches_reference": report["matches_reference"],
        "covered": report["covered"],
        "tokens_per_second": report["tokens_per_second"],
    }
    most = {"first_token_p95": report["first_token_s"].get("p95"), "longest_pause": report["token_s"].get("max")}
    checks = []
    for name, got in (least | most).items():
        if (wanted := getattr(expect, name)) is not None and wanted is not False:
            held = got is not None and (got >= wanted if name in least else got <= wanted)
            bound = "at least" if name in least else "at most"
            checks.append(
                {"name": name, "bound": bound, "wanted": float(wanted), "got": got and float(got), "held": held}
            )
    return checks


def describe(report: dict[str, Any]) -> list[str]:
    """Return the report's main figures as lines of text."""

    def spread(name: str) -> str:
        return ", ".join(f"{each} {1000 * seconds:.0f} ms" for each, seconds in report[name].items()) or "none"

    verdict = "all equal" if report["matches_reference"] else "NOT all equal"
    verdict = verdict if report["compared"] else "since no stream gave tokens at one precision throughout"
    pauses, shares = report["failover_pauses_s"], report["token_time_s"]
    paused = f"; pauses: median {statistics.median(pauses):.2f} s, longest {pauses[-1]:.2f} s" if pauses else ""
    return [
        f"Streams: {report['finished']} of {report['streams']} finished; {report['tokens_per_second']:.1f} tokens/s",
        *(f"{count} failed: {error}" for error, count in list(report["errors"].items())[:5]),
        f"Reference: {report['compared']} compared, {verdict}",
        f"Every layer was served {report['covered']:.0%} of the time",
        f"First token: {spread('first_token_s')}",
        f"Between tokens: {spread('token_s')}",
        f"A token's way: {1000 * shares['nodes']:.1f} ms in nodes, {1000 * shares['network']:.1f} ms in the network",
        f"Failovers: {report['failovers']}{paused}",
        *(
            f"{'held' if each['held'] else 'FAILED'}: {each['name']} {each['bound']} {each['wanted']:g}, "
            f"and it was {each['got'] or 0:.3g}"
            for each in report["expectations"]
        ),
    ]
