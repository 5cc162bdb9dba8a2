"""What callers hand to a swarm, and where its slow work runs."""

import asyncio
import gc
import inspect
import io
import logging
import os
import random
import sys
import threading

import numpy as np
import pytest

from layerswarm.cli.console import show_logs
from layerswarm.cli.text import print_answer
from layerswarm.client import AsyncStream, AsyncSwarm, GrammarError, LocalError, Stream, Swarm, Timing
from layerswarm.client.discovery.prefix_affinity import CachedPrefix, PrefixAffinity
from layerswarm.common.sequences import agreement
from layerswarm.node.serving.prefix_cache import KEEP_S
from layerswarm.sim_net.virtual import VirtualSwarm
from support.network.threaded import ThreadedSwarm
from support.swarms import SAMPLED, collect, some_ids, virtual, wait_until

QUESTION = [{"role": "user", "content": "Hi"}]
SHORT = SAMPLED | {"max_tokens": 4}


@pytest.fixture(scope="module")
def address(tiny, home):
    with ThreadedSwarm(tiny, home / "cache") as swarm:
        yield swarm.start((0, 6))


def public_names(kind):
    return {name for name in vars(kind) if not name.startswith("_")}


def parameters_of(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name != "host"]


def client_threads():
    return {thread for thread in threading.enumerate() if thread.name == "layerswarm-client"}


def test_the_blocking_classes_take_what_the_async_ones_take():
    assert public_names(AsyncStream) - public_names(Stream) == {"take_waiting", "wait_until_admitted"}
    for name in ("__init__", *public_names(Swarm)):
        if inspect.isfunction(getattr(Swarm, name)):
            assert parameters_of(getattr(Swarm, name)) == parameters_of(getattr(AsyncSwarm, name)), name


def test_submit_gives_the_same_answer_while_the_event_loop_goes_on(tiny, address, monkeypatch):
    async def main():
        loop = asyncio.get_running_loop()
        served = []

        def needing_the_loop(work):
            def wrapped(*arguments, **options):
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(timeout=60)
                served.append(work.__name__)
                return work(*arguments, **options)

            return wrapped

        async with AsyncSwarm(tiny, address) as swarm:
            continued = await collect(swarm.generate("Hi", **SHORT))
            answered = await collect(swarm.chat(QUESTION, **SHORT))
            for owner, name in [
                (swarm.tokenizer, "encode"),
                (swarm.tokenizer, "encode_chat"),
                (swarm.grammars, "matcher"),
            ]:
                monkeypatch.setattr(owner, name, needing_the_loop(getattr(owner, name)))
            assert await collect(await swarm.submit("Hi", **SHORT)) == continued
            assert await collect(await swarm.submit_chat(QUESTION, **SHORT)) == answered
            assert served == ["encode", "matcher", "encode_chat", "matcher"]
            with pytest.raises(GrammarError, match="A grammar is text"):
                await swarm.submit("Hi", grammar=5)
        with pytest.raises(LocalError, match="closed"):
            await swarm.submit("Hi")

    asyncio.run(main())


def test_a_swarm_for_another_adapter_lives_as_long_as_the_one_that_it_came_from(tiny, address):
    with Swarm(tiny, address) as swarm:
        with swarm.with_adapter(None) as other:
            tokens = list(other.generate(other.encode_chat(QUESTION), **SHORT))
        assert list(swarm.chat(QUESTION, **SHORT)) == tokens
    with pytest.raises(LocalError, match="closed"):
        other.generate("Hi")


def test_a_swarm_that_is_dropped_closes_after_its_last_stream(tiny, address, monkeypatch):
    closed = []
    close = AsyncSwarm.close

    async def noted_close(swarm):
        await close(swarm)
        closed.append(swarm)

    monkeypatch.setattr(AsyncSwarm, "close", noted_close)
    others = client_threads()
    stream = Swarm(tiny, address).generate("Hi", **SHORT)
    (thread,) = client_threads() - others
    gc.collect()
    assert len(list(stream)) == 4
    del stream
    gc.collect()
    wait_until(lambda: not thread.is_alive())
    assert closed


def test_a_forked_process_is_told_to_open_its_own_swarm(tiny, address, monkeypatch):
    with Swarm(tiny, address) as swarm, swarm.generate("Hi", **SHORT) as stream:
        ids = swarm.encode("Hi")
        with monkeypatch.context() as child:
            child.setattr(os, "getpid", lambda: 0)
            assert swarm.encode("Hi") == ids
            for call in (lambda: swarm.generate("Hi"), lambda: swarm.score("Hi"), lambda: next(stream)):
                with pytest.raises(LocalError, match="Open a Swarm in each process"):
                    call()


@pytest.mark.parametrize(
    ("timing", "message"),
    [
        (None, "must be a Timing"),
        (Timing(heartbeat_s=0), "heartbeat_s must be a number of at least"),
        (Timing(step_timeout_s="3"), "step_timeout_s must be a number"),
    ],
)
def test_a_timing_that_cannot_work_is_refused(timing, message):
    with pytest.raises(LocalError, match=message):
        AsyncSwarm("model", timing=timing)


@virtual
async def test_torch_tensors_are_taken_as_they_come_out_of_a_model(tiny, home):
    torch = pytest.importorskip("torch")
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6))
        client = await swarm.add_client()
        rows = await client.forward(torch.tensor(some_ids(5)), (0, 3))
        expected = await client.forward(rows, (3, 6))
        for tensor in (torch.tensor(rows).bfloat16(), torch.tensor(rows, requires_grad=True)):
            assert np.array_equal(await client.forward(tensor, (3, 6)), expected)


@virtual
async def test_an_input_of_the_wrong_shape_is_told_its_shape(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6))
        client = await swarm.add_client()
        for prompt, message in [
            (np.array([some_ids(5)]), r"Token ids are one sequence .* not \[1, 5\]"),
            ([some_ids(96)], r"Token ids are one sequence .* not \[1, 96\]"),  # as many as an embedding has values
            (np.zeros((1, 5, 96)), r"shape \[tokens, 96\], not \[1, 5, 96\]"),
            ([[0.5], [0.5, 0.5]], r"shape \[tokens, 96\]\.$"),
            (QUESTION, r"shape \[tokens, 96\]\.$"),
        ]:
            with pytest.raises(LocalError, match=message):
                client.generate(prompt)


def test_a_log_line_does_not_run_into_a_piped_answer(monkeypatch):
    pipe = io.StringIO()
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(sys, "stderr", pipe)
    logger = logging.getLogger("layerswarm")
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level
    show_logs(verbose=False)
    logger.setLevel(level)
    for text in ("Once upon", " a time\n"):
        print_answer(text)
        logger.warning("A node has gone.")
    assert pipe.getvalue().splitlines() == ["Once upon", "A node has gone.", " a time", "A node has gone."]


def test_a_common_prefix_is_found_wherever_it_ends():
    rng = random.Random(0)
    for _ in range(500):
        shared = rng.choices(range(2), k=rng.randrange(40))
        one = shared + rng.choices(range(2), k=rng.randrange(9))
        other = shared + rng.choices(range(2), k=rng.randrange(9))
        expected = max(count for count in range(min(len(one), len(other)) + 1) if one[:count] == other[:count])
        affinity = PrefixAffinity()
        affinity.remember(one, ("hop",), 0.0)
        assert agreement(one, other) == expected
        assert affinity.find(other, 0.0) == (CachedPrefix(("hop",), expected) if expected else None)


def test_a_prompt_returns_to_the_latest_route_that_shares_the_most():
    affinity = PrefixAffinity()
    for at, (ids, route) in enumerate([([1, 2, 3], ("a",)), ([1, 2, 4], ("b",)), ([1], ("c",)), ([1, 2, 3, 4], ())]):
        affinity.remember(ids, route, at)
    assert affinity.find([1, 2, 3, 4], 5) == (("a",), 3)
    assert affinity.find([1, 2, 5], 5) == (("b",), 2)
    assert affinity.find([1, 2, 3], KEEP_S + 1.5) == (("c",), 1)
