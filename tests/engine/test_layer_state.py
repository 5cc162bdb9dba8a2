"""Sliding-window layers free their pages, and give the bits of a cache that frees nothing."""

import random

import numpy as np
import pytest

from layerswarm.engine.kv_cache import KvCache, new_states
from layerswarm.engine.layer_state import HostMemory, PagedState
from layerswarm.engine.runner import Engine, Job
from layerswarm.model.formats import (
    CHECKPOINT_TOKENS,
    MAX_BATCH_TOKENS,
    PAGE_TOKENS,
    REWIND_TOKENS,
    kv_token_bytes,
    round_up,
    state_bytes,
)
from layerswarm.model.spec import LayerSpec, ModelSpec, Rope
from support import golden

SIZES = {"vocab_size": 300, "context": 1 << 17, "hidden_size": 64, "mlp_width": 64, "norm_eps": 1e-5, "tied_head": True}
GEMMA_WINDOWS = [0 if number % 6 == 5 else 1024 for number in range(62)]
LONG = 32_768


def spec_with(windows, kv_heads=1, head_dim=16):
    layers = tuple(LayerSpec(Rope(1e4, head_dim), window) for window in windows)
    return ModelSpec("llama", layers, heads=kv_heads, kv_heads=kv_heads, head_dim=head_dim, **SIZES)


def cache_of(spec):
    layers = (0, spec.layer_count)
    return KvCache(layers, new_states(spec, layers, "bf16", HostMemory()))


def cache_that_frees_nothing(engine, layers):
    token_bytes = kv_token_bytes(engine.spec, engine.precision)
    kinds = engine.spec.state_ranks(layers)
    return KvCache(layers, {kind: PagedState(ranks, token_bytes, HostMemory()) for kind, ranks in kinds.items()})


def bytes_of_every_page(spec, tokens):
    return spec.layer_count * round_up(tokens, PAGE_TOKENS) * kv_token_bytes(spec, "bf16")


def fill(cache, start, stop):
    for position in range(start, stop, MAX_BATCH_TOKENS):
        cache.open_for_writing(position, min(MAX_BATCH_TOKENS, stop - position))


def written(spec, tokens, checkpoint=None):
    cache = cache_of(spec)
    if checkpoint is not None:
        cache.checkpoint(checkpoint)
    fill(cache, 0, tokens)
    return cache


class Stream:
    """A cache, and beside it one that frees nothing and shares nothing."""

    def __init__(self, engine, layers):
        self.engine = engine
        self.cache = engine.new_cache(layers)
        self.reference = cache_that_frees_nothing(engine, layers)
        self.length = 0
        self.checkpoint = 0

    def fork(self, tokens):
        forked = Stream(self.engine, self.cache.layers)
        forked.cache.borrow(self.cache, tokens)
        forked.length = tokens
        forked.checkpoint = self.checkpoint
        for kind, state in forked.reference.states.items():
            state.open_for_writing(0, tokens)
            for page, source in zip(state.pages, self.reference.states[kind].pages, strict=False):
                page[:] = source
        return forked


def write_and_compare(engine, streams, rng):
    jobs = []
    reference_jobs = []
    for stream in streams:
        most = MAX_BATCH_TOKENS // len(streams)
        count = rng.choice([1, rng.randint(1, most), most, most])
        hidden = np.random.default_rng(rng.getrandbits(32)).normal(0, 1, (count, 64)).astype(np.float32)
        jobs.append(Job(stream.cache, stream.length, [0] * count, hidden))
        reference_jobs.append(Job(stream.reference, stream.length, [0] * count, hidden))
        stream.length += count
    for outcome, expected in zip(engine.run(jobs), engine.run(reference_jobs), strict=True):
        assert np.isfinite(outcome.hidden).all()
        assert outcome.hidden.tobytes() == expected.hidden.tobytes()


@pytest.mark.parametrize(
    ("backend", "precision", "steps"),
    [(None, "bf16", 700), pytest.param("torch", "float32", 400, marks=pytest.mark.slow)],
)
def test_rewinds_forks_and_checkpoints_give_the_bits_of_a_cache_that_frees_nothing(backend, precision, steps):
    spec = spec_with([100, 0, 20, 100, 1])
    engine = Engine(golden.made_up_weights(spec, precision), 1, backend)
    rng = random.Random(0)
    streams = [Stream(engine, (0, 5)), Stream(engine, (2, 4))]
    far_resumes = 0
    batches_with_freed_pages = 0
    for _ in range(steps):
        stream = rng.choice(streams)
        action = rng.choices(["write", "draft", "checkpoint", "rewind", "fork"], [70, 10, 4, 4, 3])[0]
        if action == "draft":
            stream.length = stream.cache.resume_point(max(0, stream.length - rng.randint(1, 30)))
        elif action == "checkpoint" and rng.random() < 0.5:
            stream.checkpoint = stream.length + rng.randint(0, 100)
            stream.cache.checkpoint(stream.checkpoint)
        elif action in ("rewind", "fork"):
            wanted = rng.choice([stream.checkpoint - rng.randint(0, 64), stream.length - rng.randint(0, 900)])
            position = stream.cache.resume_point(max(0, wanted))
            far_resumes += 0 < position < stream.length - REWIND_TOKENS - 2 * PAGE_TOKENS
            if action == "fork":
                streams = [*streams[:2], stream.fork(position)]
            else:
                stream.length = position
        batch = rng.sample(streams, rng.choice([1, 1, 2]))
        write_and_compare(engine, batch, rng)
        for each in batch:
            assert each.cache.size_bytes <= state_bytes(spec, each.cache.layers, precision, each.length)
            batches_with_freed_pages += each.cache.size_bytes < each.reference.size_bytes
    assert far_resumes > 0
    assert batches_with_freed_pages > steps // 10


@pytest.mark.parametrize("window", [1, 20, 64, 65, 1024])
def test_a_cache_can_go_back_as_far_as_promised_within_its_bound(window):
    spec = spec_with([window])
    cache = cache_of(spec)
    rng = random.Random(window)
    checkpoint = 1500 + rng.randrange(PAGE_TOKENS)
    cache.checkpoint(checkpoint)
    length = 0
    furthest = 0
    while furthest < 6000:
        count = rng.choice([1, rng.randint(1, MAX_BATCH_TOKENS), MAX_BATCH_TOKENS])
        cache.open_for_writing(length, count)
        length += count
        furthest = max(furthest, length)
        assert cache.size_bytes <= state_bytes(spec, (0, 1), "bf16", length)
        earliest = max(0, furthest - REWIND_TOKENS)
        assert cache.resume_point(earliest) == earliest
        if rng.random() < 0.05:
            length = rng.randint(earliest, length)
    near_checkpoint = list(range(checkpoint - CHECKPOINT_TOKENS, checkpoint + 1))
    assert [cache.resume_point(position) for position in near_checkpoint] == near_checkpoint


def test_a_resume_point_is_the_last_position_that_every_kind_of_layer_can_see_from():
    cache = written(spec_with([100, 0, 300]), 4000, checkpoint=1000)
    resumable = [position for position in range(4100) if cache.resume_point(position) == position]
    assert resumable == [0, *range(931, 1025), *range(3563, 4001)]
    assert [cache.resume_point(position) for position in (930, 3562, 5000)] == [0, 1024, 4000]


@pytest.mark.parametrize("position", [500, 2000, 4001])
def test_a_write_or_fork_that_would_see_a_missing_page_is_refused_and_loses_nothing(position):
    spec = spec_with([0, 100])
    cache = written(spec, 4000, checkpoint=1000)
    size_bytes = cache.size_bytes
    with pytest.raises(ValueError, match=f"before position {position}"):
        cache.open_for_writing(position, 1)
    with pytest.raises(ValueError, match=f"before position {position}"):
        cache_of(spec).borrow(cache, position)
    assert cache.size_bytes == size_bytes
    assert cache.resume_point(4000) == 4000


def test_a_new_checkpoint_replaces_the_old():
    cache = written(spec_with([100]), 3000, checkpoint=1000)
    cache.checkpoint(3500)
    fill(cache, 3000, 6000)
    assert cache.resume_point(1000) == 0
    assert cache.resume_point(3500) == 3500


def test_a_fork_inherits_the_checkpoint_and_a_chat_goes_on_from_each_prompt():
    spec = spec_with([100, 0])
    cache = written(spec, 3000, checkpoint=1000)
    for prompt in (1000, 2500, 4000):
        forked = cache_of(spec)
        forked.borrow(cache, prompt + 2000)
        assert forked.resume_point(prompt - 3) == prompt - 3
        forked.checkpoint(prompt + 1500)
        fill(forked, prompt - 3, prompt + 3500)
        assert forked.size_bytes <= state_bytes(spec, (0, 2), "bf16", prompt + 3500)
        cache = forked


@pytest.mark.parametrize("wanted", [1000, 2300, 2340, 2360])
def test_a_resume_point_outlasts_a_batch_that_is_under_way_and_a_new_checkpoint(wanted):
    cache = written(spec_with([100]), 3000, checkpoint=1000)
    position = cache.resume_point(wanted)
    cache.checkpoint(5000)
    cache.open_for_writing(3000, MAX_BATCH_TOKENS)
    fill(cache, position, 3000)
    assert position > 0
    assert cache.resume_point(3000) == 3000


def test_without_windows_every_page_stays_and_any_position_can_be_written():
    spec = spec_with([0, 0])
    cache = written(spec, 3000, checkpoint=1000)
    assert cache.size_bytes == state_bytes(spec, (0, 2), "bf16", 3000) == bytes_of_every_page(spec, 3000)
    assert all(cache.resume_point(position) == position for position in range(3001))
    cache.open_for_writing(5000, 1)
    assert cache.size_bytes == bytes_of_every_page(spec, 5001)


def test_the_bound_grows_with_the_stream_and_never_passes_the_size_of_every_page():
    spec = spec_with([1024, 0, 128])
    lengths = range(0, 5000, 7)
    bounds = [state_bytes(spec, (0, 3), "bf16", tokens) for tokens in lengths]
    assert bounds == sorted(bounds)
    assert all(bound <= bytes_of_every_page(spec, tokens) for bound, tokens in zip(bounds, lengths, strict=True))


def test_a_stream_can_reach_the_bound():
    spec = spec_with([1024])
    cache = written(spec, 6000, checkpoint=2000)
    sizes = []
    for position in range(6000, 6000 + PAGE_TOKENS):
        fill(cache, cache.resume_point(position - 1), position)
        cache.open_for_writing(position, MAX_BATCH_TOKENS)
        sizes.append(cache.size_bytes)
    assert max(sizes) == state_bytes(spec, (0, 1), "bf16", 7000)


@pytest.mark.parametrize(("windows", "share"), [(GEMMA_WINDOWS, 0.25), ([4096] * 32, 0.28)], ids=["gemma", "mistral"])
def test_a_long_stream_holds_a_fraction_of_its_pages(windows, share):
    spec = spec_with(windows, kv_heads=2)
    cache = written(spec, LONG, checkpoint=LONG // 2 + 1)
    held_bytes = sum(page.nbytes for state in cache.states.values() for page in state.pages if page is not None)
    bound = state_bytes(spec, (0, spec.layer_count), "bf16", LONG)
    assert held_bytes == cache.size_bytes
    assert held_bytes <= bound <= share * bytes_of_every_page(spec, LONG)


@pytest.mark.slow
def test_a_model_with_gemmas_pattern_gives_the_same_bits_to_the_end_of_a_long_stream():
    spec = spec_with(GEMMA_WINDOWS[:6])
    engine = Engine(golden.made_up_weights(spec, "bf16"), 1)
    cache = engine.new_cache(engine.layers)
    cache.checkpoint(LONG // 2)
    reference = cache_that_frees_nothing(engine, engine.layers)
    ids = random.Random(0).choices(range(spec.vocab_size), k=LONG)
    for position in range(0, LONG, MAX_BATCH_TOKENS):
        some = ids[position : position + MAX_BATCH_TOKENS]
        (outcome,) = engine.run([Job(cache, position, some)])
        (expected,) = engine.run([Job(reference, position, some)])
        assert outcome.hidden.tobytes() == expected.hidden.tobytes()
    assert np.isfinite(outcome.hidden).all()
    assert cache.size_bytes <= 0.25 * reference.size_bytes


def test_a_write_at_a_freed_page_gets_a_new_one():
    cache = cache_of(spec_with([16]))
    (state,) = cache.states.values()
    for position in range(REWIND_TOKENS + 129):
        cache.open_for_writing(position, 1)
    assert state.pages[0] is None
    for position, count in [(100, 1), (0, 96)]:
        cache.open_for_writing(position, count)
    assert [page is not None for page in state.pages] == [True, True]
