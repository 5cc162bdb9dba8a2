"""Grammar workers: their limits, their loss, and who gets which."""

import math
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from layerswarm.client import SwarmError
from layerswarm.client.decoding.grammar import GrammarError, Grammars
from layerswarm.grammar import process
from layerswarm.grammar.assignment import MAX_WORKERS, Ask, WorkerState, assign
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.tokenizer import Tokenizer
from support.schemas import CRASHING, ENDLESS
from support.swarms import wait_until

DIGITS = "start: /[0-9]{3}/ /[a-z]{3}/"


def workers():
    found = []
    for child in psutil.Process().children():
        try:
            if "layerswarm.grammar.worker" in child.cmdline():
                found.append(child)
        except (psutil.Error, OSError):  # it has ended, or on Windows has not quite begun
            continue
    return found


@pytest.fixture
def grammars(tiny, home):
    checkpoint = open_checkpoint(tiny, home)
    made = Grammars(checkpoint, Tokenizer(checkpoint))
    yield made
    made.close()
    wait_until(lambda: not workers())


def masks_for(grammars, matcher, text):
    masks = []
    for token in grammars.tokens.tokenize_str(text):
        assert matcher.take(token) is None
        masks.append(matcher.mask())
    return masks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"MAX_PROCESSOR_S": 0.1, "MAX_MEMORY_BYTES": 10**10}, "longer than the limit of 0.1 s"),
        ({"MAX_PROCESSOR_S": 60, "MAX_MEMORY_BYTES": 30 * 10**6}, "more memory than the limit of 30 MB"),
    ],
)
def test_a_schema_past_a_limit_is_refused_and_the_next_one_works(grammars, monkeypatch, limits, message):
    with monkeypatch.context() as patch:
        for name, value in limits.items():
            patch.setattr(process, name, value)
        with pytest.raises(GrammarError, match=message):
            grammars.matcher(ENDLESS, None)
    assert len(set(masks_for(grammars, grammars.matcher(None, DIGITS), "123a"))) == 2


def test_a_grammar_that_crashes_llguidance_is_refused_and_spares_a_running_stream(grammars):
    matcher = grammars.matcher(None, DIGITS)
    with pytest.raises(GrammarError, match="too deep or complex"):
        grammars.matcher(None, CRASHING)
    assert len(set(masks_for(grammars, matcher, "123a"))) == 2


def test_a_stream_goes_on_with_the_same_masks_after_its_worker_has_died(grammars):
    expected = masks_for(grammars, grammars.matcher(None, DIGITS), "123abc")
    matcher = grammars.matcher(None, DIGITS)
    masks = masks_for(grammars, matcher, "12")
    (worker,) = workers()
    worker.kill()
    wait_until(lambda: not worker.is_running())
    assert masks + masks_for(grammars, matcher, "3abc") == expected


def test_a_stream_outlives_a_worker_that_is_killed_in_the_middle_of_its_request(grammars, monkeypatch):
    matcher = grammars.matcher(None, DIGITS)
    (worker,) = workers()
    write = process.write_message

    def kill_first(pipe, message):
        monkeypatch.setattr(process, "write_message", write)
        worker.kill()
        write(pipe, message)

    monkeypatch.setattr(process, "write_message", kill_first)
    assert len(set(masks_for(grammars, matcher, "123a"))) == 2


def test_what_python_prints_at_its_start_does_not_disturb_a_worker(grammars, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', end='')")
    monkeypatch.syspath_prepend(tmp_path)
    assert len(set(masks_for(grammars, grammars.matcher(None, DIGITS), "123a"))) == 2


@pytest.mark.slow
def test_a_running_stream_does_not_wait_for_schemas_that_never_compile(grammars, monkeypatch):
    monkeypatch.setattr(process, "MAX_PROCESSOR_S", math.inf)
    matcher = grammars.matcher(None, DIGITS)
    masks_for(grammars, matcher, "1")
    (own,) = workers()
    with ThreadPoolExecutor(MAX_WORKERS) as threads:
        endless = [threads.submit(grammars.matcher, ENDLESS | {"title": str(n)}, None) for n in range(MAX_WORKERS)]
        wait_until(lambda: len(workers()) > 1)
        assert len(masks_for(grammars, matcher, "23abc")) == 5
        assert own in workers()
        assert not all(each.done() for each in endless)
        grammars.close()
        assert all(isinstance(each.exception(), SwarmError) for each in endless)


def test_a_worker_that_cannot_start_gives_one_clear_error(grammars, monkeypatch, tmp_path):
    (tmp_path / "llguidance.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(GrammarError, match="ended at its start"):
        grammars.matcher(None, DIGITS)


SERVING = WorkerState("idle", 0.1)
FREE = WorkerState("idle", math.inf)
RISKY = WorkerState("risky", math.inf)
QUICK = WorkerState("quick", 0.0)
STARTING = WorkerState("starting", math.inf)
NEW = Ask(is_risky=True, home=None, may_move=True)


@pytest.mark.parametrize(
    ("ask", "states", "choice"),
    [
        (NEW, [], "start"),
        (NEW, [SERVING, FREE], 1),
        (NEW, [SERVING], "start"),
        (NEW, [SERVING, STARTING], "wait"),
        (NEW, [RISKY, RISKY, FREE], "wait"),
        (NEW, [SERVING, WorkerState("idle", 2.0), QUICK, RISKY], 1),
        (Ask(is_risky=False, home=1, may_move=False), [FREE, SERVING], 1),
        (Ask(is_risky=False, home=1, may_move=False), [FREE, RISKY], "wait"),
        (Ask(is_risky=False, home=1, may_move=True), [FREE, RISKY, SERVING], 2),
        (Ask(is_risky=False, home=1, may_move=True), [RISKY, RISKY], "start"),
    ],
)
def test_new_grammars_keep_away_from_running_streams(ask, states, choice):
    assert assign(ask, states) == choice
