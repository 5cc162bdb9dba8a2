import html
import itertools
import json
import random
import re

import pytest

from layerswarm.client import HopTime, Token
from layerswarm.sim_net.scenarios.page import render_page
from layerswarm.sim_net.scenarios.record import Record, StreamRecord, describe, summarise
from layerswarm.sim_net.scenarios.scenario import Expectations

RELEASED_KEYS = {"format", "text", "duration_s", "streams", "finished", "errors", "compared", "matches_reference"}
RELEASED_KEYS |= {"tokens", "tokens_per_second", "first_token_s", "token_s", "failovers", "failover_pauses_s"}
RELEASED_KEYS |= {"token_time_s", "covered", "coverage", "throughput", "events", "expectations", "held"}
WHOLE = [(0.0, 1.0)]


def stream(gaps_s, first_s=0.5, delay_s=0.0, compute_s=0.0, **more):
    times_s = list(itertools.accumulate(gaps_s, initial=first_s))
    tokens = [Token(1, "a", 0)] * len(times_s)
    more |= {"hop_times": [HopTime(None, delay_s, compute_s)], "matches_reference": True, "ended_s": times_s[-1]}
    return StreamRecord([1], len(tokens), 0, 0.0, tokens, times_s, **more)


def report_of(streams=(), coverage=WHOLE, duration_s=100.0, **expect):
    return summarise(Record(list(streams) or [stream([0.1])], coverage, [], duration_s), Expectations(**expect))


def plot_labels(page):
    return [html.unescape(label) for label in re.findall(r"<text[^>]*>([^<]*)</text>", page)]


def test_coverage_counts_time_although_an_outage_has_fewer_samples():
    coverage = [(0.5 * step, 1.0) for step in range(82)] + [(41 + 1.5 * step, 0.9) for step in range(40)]
    report = report_of(coverage=coverage, covered=0.6)
    assert (report["covered"], report["held"]) == (pytest.approx(0.41), False)


@pytest.mark.parametrize("seed", range(5))
def test_coverage_is_the_share_of_moments_at_which_the_last_sample_was_whole(seed):
    rng = random.Random(seed)
    seconds = sorted(rng.sample(range(1, 120), 20))  # the first is late, and some are after the end
    coverage = [(float(second), rng.choice([1.0, 1.0, 0.5, 0.0])) for second in seconds]
    shares = [next((share for at, share in coverage[::-1] if at <= now), coverage[0][1]) for now in range(100)]
    assert report_of(coverage=coverage)["covered"] == pytest.approx(shares.count(1.0) / 100)


def test_a_run_without_an_outage_is_covered_exactly():
    assert report_of(coverage=[(0.1 * step, 1.0) for step in range(1, 300)], duration_s=30.3, covered=1.0)["held"]


def test_each_token_counts_alike_in_the_average_token():
    streams = [stream([0.01] * 99, compute_s=0.01), stream([1.0], compute_s=1.0)]
    assert report_of(streams)["token_time_s"]["nodes"] == pytest.approx(0.0199)


def test_time_that_neither_links_nor_nodes_account_for_is_waiting_and_a_failover_is_none_of_them():
    queued = stream([0.1] * 5 + [4.0] + [0.1] * 5, delay_s=0.002, compute_s=0.03, pauses_s=[4.0], failovers=1)
    assert report_of([queued])["token_time_s"] == pytest.approx({"network": 0.002, "nodes": 0.03, "waiting": 0.068})


def test_the_parts_of_a_token_never_add_up_to_more_than_its_time():
    parts_s = report_of([stream([0.01] * 9, delay_s=0.01, compute_s=0.03)])["token_time_s"]
    assert parts_s == pytest.approx({"network": 0.0025, "nodes": 0.0075, "waiting": 0})


@pytest.mark.parametrize(("unanswered", "holds"), [(1, True), (2, False)])
def test_a_stream_that_never_got_a_token_counts_against_the_time_to_the_first(unanswered, holds):
    streams = [stream([0.1])] * (20 - unanswered) + [StreamRecord([1], 2, 0, 0.0, error="No.")] * unanswered
    assert report_of(streams, finished=0, first_token_p95=1.0)["held"] == holds


def test_the_report_leads_with_what_failed_in_words_and_units():
    expect = {"covered": 0.95, "longest_pause": 0.25, "first_token_p95": 0.4, "tokens_per_second": 2.0}
    report = report_of([stream([0.1, 2.5])], [(0, 1.0), (41, 0.5)], **expect)
    assert describe(report)[:6] == [
        "FAILED: 4 of 6 expectations did not hold.",
        "  FAILED  The whole model was served 41% of the time; expected at least 95%. [covered]",
        "  FAILED  All answers together came at 0.03 tokens per second; expected at least 2. [tokens_per_second]",
        "  FAILED  95% of the answers began within 500 ms; expected at most 400 ms. [first_token_p95]",
        "  FAILED  The longest pause in mid-answer was 2.5 s; expected at most 250 ms. [longest_pause]",
        "  held    1 of 1 answer finished (100%); expected 100%. [finished]",
    ]
    page = render_page("run", report)
    assert page.index("expected at least 95%") < page.index("1 of 1 answer finished") < page.index("<svg")


def test_a_narrow_miss_is_not_rounded_into_a_pass():
    report = report_of([stream([5.0004])], [(0, 1.0), (99.996, 0.5)], covered=1.0, longest_pause=5.0)
    text = "\n".join(describe(report))
    assert "served 99.996% of the time; expected 100%." in text
    assert "was 5.0004 s; expected at most 5 s." in text


@pytest.mark.slow
def test_an_outage_is_told_and_drawn_as_one_however_many_samples_it_has():
    report = report_of(coverage=[(0, 1.0), (10, 0.5), (12, 0.0), (20, 0.5), (25, 1.0)])
    (told,) = [line for line in describe(report) if "Outage of" in line]
    assert "Outage of 15 s, from 10.0 s to 25.0 s." in told
    labels = plot_labels(render_page("run", report))
    assert {"outage: 15 s", "How much of the model was served", "Wait for an answer to begin"} <= set(labels)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_the_page_and_in_its_plots():
    names = ["_spare", "$x^$", "<b>&amp;", "小明的电脑"]
    report = report_of(coverage=[(0, 1.0), (10, 0.5)])
    span = {"start_s": 0, "end_s": 100, "state": "serving", "layers": (0, 3)}
    report["node_states"] = {name: [span] for name in names}
    report["events"] = [{"at_s": 10 + 20 * number, "text": f"kill {name}"} for number, name in enumerate(names)]
    page = render_page(" ".join(names), report)
    assert set(names) <= set(plot_labels(page))
    assert not [name for name in names if f"kill {html.escape(name)}" not in page]
    assert "<b>" not in page


def test_the_json_keeps_the_keys_of_format_1_and_a_report_with_only_those_can_be_shown():
    report = json.loads(json.dumps(report_of(), allow_nan=False))
    stored = {key: report[key] for key in RELEASED_KEYS} | {"token_time_s": {"network": 0.01, "nodes": 0.02}}
    assert (report["format"], describe(stored)[0]) == (1, "PASSED: every expectation held.")
    assert "20 ms" in plot_labels(render_page("run", stored))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_run_without_a_prompt_says_so():
    report = summarise(Record(coverage=WHOLE, duration_s=1.0), Expectations(first_token_p95=1.0, longest_pause=1.0))
    assert "No prompt was sent" in describe(report)[1]
    assert "Nothing to measure." in plot_labels(render_page("run", report))
