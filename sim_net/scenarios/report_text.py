"""A run's report in words, for a reader who has seen neither the scenario nor the manual."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerswarm.common.errors import printable
from layerswarm.common.units import format_ranges, format_size

Report = Mapping[str, Any]

PERCENTILES = {"p50": "half within", "p95": "95% within", "p99": "99% within", "max": "longest"}
TOKEN_PARTS = {
    "nodes": "in nodes, computing or queued",
    "network": "on the network's links",
    "waiting": "waiting elsewhere (busy cores, outages)",
}
STATES = {
    "serving": "was serving",
    "starting": "was starting",
    "loading": "was loading layers",
    "draining": "was handing over its work",
    "unreachable": "did not answer",
    "frozen": "was frozen",
    "cut off": "was cut off",
    "killed": "was killed",
    "left": "had left",
    "crashed": "had crashed",
    "away": "had not joined yet",
}
_ACTIONS = {
    "join": "starts, and loads its layers",
    "leave": "hands over its work, and stops",
    "kill": "stops without warning",
    "freeze": "hangs, with its connections open",
    "partition": "is cut off from everyone else",
    "heal": "no longer frozen or cut off",
}
_LISTED = 12  # so many outages, errors or events at a terminal


class Check(NamedTuple):
    """One expectation, by its key in the scenario file."""

    key: str
    held: bool
    sentence: str


def format_time(seconds: float, limit_s: float | None = None, digits: int = 3) -> str:
    scale = 1000 if seconds < 1 else 1
    number = _number(scale * seconds, None if limit_s is None else scale * limit_s, digits)
    return f"{number} {'ms' if seconds < 1 else 's'}"


def _number(value: float, limit: float | None = None, digits: int = 3) -> str:
    """Round to significant digits, but never onto the limit or across it."""
    while True:
        text = np.format_float_positional(float(value), digits, fractional=False, trim="-")
        if limit is None or digits >= 17 or np.sign(float(text) - limit) == np.sign(value - limit):
            return text
        digits += 1


def _percent(share: float, limit: float = 1.0) -> str:
    """A share just short of the whole never reads as 100%."""
    text = _number(100 * share, 100 * limit)
    return f"{_number(100 * share, 100) if text == '100' else text}%"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def verdict(report: Report) -> str:
    total = len(report["expectations"])
    failed = sum(not check["held"] for check in report["expectations"])
    if failed:
        return f"FAILED: {failed} of {_count(total, 'expectation')} did not hold."
    return "PASSED: every expectation held."


def checks(report: Report) -> list[Check]:
    """Return the expectations, with those that failed first."""
    told = [Check(each["name"], each["held"], _tell_check(each, report)) for each in report["expectations"]]
    return sorted(told, key=lambda check: check.held)


def _tell_check(check: Mapping[str, Any], report: Report) -> str:
    got = check["got"]
    wanted = check["wanted"]
    least_share = "100%" if wanted == 1 else f"at least {_number(100 * wanted, digits=9)}%"
    most_time = f"at most {format_time(wanted, digits=9)}"
    match check["name"]:
        case "finished" | "first_token_p95" if not report["streams"]:
            return "No prompt was sent. Raise duration or arrivals_per_second."
        case "finished":
            found = f"{report['finished']} of {_count(report['streams'], 'answer')} finished ({_percent(got, wanted)})"
            return f"{found}; expected {least_share}."
        case "covered":
            return f"The whole model was served {_percent(got, wanted)} of the time; expected {least_share}."
        case "tokens_per_second":
            found = f"All answers together came at {_number(got, wanted)} tokens per second"
            return f"{found}; expected at least {_number(wanted, digits=9)}."
        case "first_token_p95" if got is None:
            found = f"{report['streams'] - _answered(report)} of {_count(report['streams'], 'answer')} never began"
            return f"{found}; expected 95% to begin within {format_time(wanted, digits=9)}."
        case "first_token_p95":
            return f"95% of the answers began within {format_time(got, wanted)}; expected {most_time}."
        case "longest_pause" if got is None:
            return f"No answer got far enough to measure a pause; expected pauses of {most_time}."
        case "longest_pause":
            return f"The longest pause in mid-answer was {format_time(got, wanted)}; expected {most_time}."
    return _tell_reference(report)


def _answered(report: Report) -> int:
    return int(report["streams"] - report.get("unanswered", 0 if report["tokens"] else report["streams"]))


def _tell_reference(report: Report) -> str:
    compared = _count(report["compared"], "answer")
    reference = "what one undisturbed node with the whole model gives"
    if not report["compared"]:
        return f"No answer could be compared with {reference}: none had tokens of one precision throughout."
    if report["matches_reference"]:
        return f"Every answer that was compared ({report['compared']}) equalled {reference}."
    return f"{report.get('differing', 'Some')} of {compared} differed from {reference}."


def summary(report: Report) -> str:
    duration = format_time(report["duration_s"])
    setup = report.get("setup")
    if not setup:
        return f"The run took {duration}."
    return (
        f"For {duration}, {_count(setup['load']['clients'], 'client')} asked a swarm of "
        f"{_count(len(setup['nodes']), 'node')}, which shared the {setup['layer_count']} layers of "
        f"{printable(setup['model'])}."
    )


def outage_lines(report: Report) -> list[str]:
    lines = []
    for outage in report.get("outages", ()):
        start_s = outage["start_s"]
        end_s = outage["end_s"]
        until = "the end" if end_s >= report["duration_s"] else f"{end_s:.1f} s"
        layers = f"layers {format_ranges(*outage['missing'])}" if outage["missing"] else "some layers"
        causes = [f"{name} {STATES[state]}" for name, state in outage["causes"].items()]
        why = f": {', '.join(_first_of(causes, 4))}" if causes else ""
        lines.append(
            f"Outage of {format_time(end_s - start_s)}, from {start_s:.1f} s to {until}. No node served {layers}{why}."
        )
    return lines


def error_lines(report: Report) -> list[str]:
    errors = sorted(report["errors"].items(), key=lambda each: -each[1])
    return [f"{_count(count, 'answer')} failed: {printable(error, 1000)}" for error, count in errors]


def result_lines(report: Report) -> list[str]:
    answers = f"Answers: {report['finished']} of {report['streams']} finished"
    if _answered(report) < report["streams"]:
        answers += f", and {report['streams'] - _answered(report)} never began"
    lines = [
        f"{answers}.",
        f"Speed: {_number(report['tokens_per_second'])} tokens per second, of all answers together.",
        f"Availability: the whole model was served {_percent(report['covered'])} of the time.",
        f"Wait for an answer to begin: {_spread(report['first_token_s'])}.",
        f"Time from one token to the next: {_spread(report['token_s'])}.",
    ]
    parts_s = report["token_time_s"]
    if any(parts_s.values()):
        parts = [f"{format_time(parts_s[part])} {label}" for part, label in TOKEN_PARTS.items() if part in parts_s]
        lines.append(f"An average token took {format_time(sum(parts_s.values()))}: {'; '.join(parts)}.")
    failovers = f"Failovers (an answer lost a node and went on): {report['failovers'] or 'none'}."
    pauses_s = report["failover_pauses_s"]
    if pauses_s:
        failovers += f" Median pause {format_time(statistics.median(pauses_s))}, longest {format_time(max(pauses_s))}."
    lines.append(failovers)
    if all(check["name"] != "matches_reference" for check in report["expectations"]):
        lines.append(_tell_reference(report))
    return lines


def _spread(percentiles: Mapping[str, float]) -> str:
    parts = [f"{PERCENTILES[name]} {format_time(seconds)}" for name, seconds in percentiles.items()]
    return ", ".join(parts) or "nothing to measure"


def event_lines(report: Report) -> list[str]:
    lines = []
    for event in report["events"]:
        text = printable(event["text"], 3000)
        action, _, rest = text.partition(" ")
        is_action = action in _ACTIONS and not rest.startswith("ended by itself") and "(no effect" not in rest
        meaning = f" ({_ACTIONS[action]})" if is_action else ""
        lines.append(f"At {event['at_s']:.1f} s: {text}{meaning}")
    return lines


def setup_lines(report: Report) -> list[str]:
    setup = report.get("setup")
    if not setup:
        return []
    count = setup["layer_count"]
    layers = f"layers 0:{count}, that is 0 to {count - 1}"
    return [
        f"Model: {printable(setup['model'])}, with {layers}. An answer needs them all.",
        *map(_tell_node, setup["nodes"]),
        *(map(_tell_link, setup["links"]) if setup["links"] else ["Links: no delay, and no limit on bandwidth."]),
        *_tell_load(setup),
        *map(_tell_churn, setup["churn"]),
        "All nodes ran on one machine and shared its cores, so separate machines would be faster.",
    ]


def _tell_node(node: Mapping[str, Any]) -> str:
    traits = [f"layers {format_ranges(node['layers'])}" if node["layers"] else "chooses its own layers"]
    if node["precision"]:
        traits.append(f"{node['precision']} weights")
    if node["memory_bytes"]:
        traits.append(f"{format_size(node['memory_bytes'])} of memory")
    if node["context"]:
        traits.append(f"a context of {node['context']} tokens")
    if node["slowdown"] > 1:
        traits.append(f"{node['slowdown']:g} times as slow")
    if node["nat"]:
        traits.append("behind a router that lets no call in")
    if node["joins_late"]:
        traits.append("joins later")
    return f"Node {node['name']}: {', '.join(traits)}."


def _tell_link(link: Mapping[str, Any]) -> str:
    forms = ("Links", "Links of {}", "Link between {} and {}")
    which = forms[len(link["between"])].format(*link["between"])
    traits = [f"{format_time(link['delay_s'])} of delay each way"]
    if link["jitter_s"]:
        traits.append(f"up to {format_time(link['jitter_s'])} more at random")
    if link["bytes_per_s"]:
        traits.append(f"{_number(8 * link['bytes_per_s'] / 1e6)} Mbit/s")
    return f"{which}: {', '.join(traits)}."


def _tell_load(setup: Mapping[str, Any]) -> list[str]:
    load = setup["load"]
    rate = load["arrivals_per_second"]
    pace = f"{rate:g} prompts per second in all, at random times" if rate else "each asking again once it is answered"
    return [
        f"Load: {_count(load['clients'], 'client')} for {format_time(setup['duration_s'])}, {pace}.",
        f"Prompts: {_lengths(load['prompt_tokens'])} random tokens (seed {setup['seed']}). "
        f"Answers: {_lengths(load['answer_tokens'])} tokens, "
        f"given up after {format_time(load['wait_s'])} without a node for some layer.",
    ]


def _lengths(lengths: int | Sequence[int]) -> str:
    return str(lengths) if isinstance(lengths, int) else f"{lengths[0]} to {lengths[1]}"


def _tell_churn(churn: Mapping[str, Any]) -> str:
    victim = f"one of {', '.join(churn['nodes'])}" if churn["nodes"] else "a random node"
    return (
        f"Churn: from {churn['at_s']:g} s, about every {format_time(churn['every_s'])}, "
        f"{victim} is killed and restarted if others serve its layers too."
    )


def _first_of(items: Sequence[str], count: int) -> list[str]:
    return [*items[:count], f"and {len(items) - count} more"] if len(items) > count else list(items)


def describe(report: Report) -> list[str]:
    """Return the report as lines for a terminal, beginning with the expectations that failed."""
    lines = [verdict(report)]
    lines += [f"  {'held' if held else 'FAILED':6}  {sentence} [{key}]" for key, held, sentence in checks(report)]
    lines += ["", summary(report)]
    sections = {
        "Outages": _first_of(outage_lines(report), _LISTED),
        "Answers that failed": _first_of(error_lines(report), _LISTED),
        "Results": result_lines(report),
        "Events": _first_of(event_lines(report), _LISTED),
        "Set-up": setup_lines(report),
    }
    for title, body in sections.items():
        if body:
            lines += ["", title, *(f"  {line}" for line in body)]
    return lines
