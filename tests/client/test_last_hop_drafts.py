"""Draft tokens that the last hop makes, runner-ups, and grammars on the ring."""

import asyncio
import logging
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from layerswarm.client import LocalError, Timing
from layerswarm.drafting import relatives
from layerswarm.drafting.drafters import Choice
from layerswarm.drafting.model_stream import ModelStream
from layerswarm.engine.runner import Engine
from layerswarm.engine.weights.loader import Loader
from layerswarm.grammar.compiler import compile_grammar
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.node.drafting import drafter
from layerswarm.node.drafting.loans import Loans
from layerswarm.node.placement.scratch import scratch_bytes
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.protocol.masks import deflate_mask
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.virtual import VirtualSwarm
from support import checkpoints, families
from support.cases import quick_first
from support.hub import NAME, Hub
from support.room import memory_for
from support.swarms import SAMPLED, THIRDS, collect, now, some_ids, take, until, virtual

FAR = {"delay_s": 0.025, "compute_s": 0.005}  # 50 ms one way between any two
TRIP_S = 0.165
PROMPT = some_ids(40)
PLAIN = SAMPLED | {"max_tokens": 60}
RECORDS = 'start: ("name: " /[a-z]{1,4}/ ", age: " /[0-9]{1,2}/ "; ")~5'
RELEASED_FEATURES = ("ring", "int8-wire", "masks", "sampling-options", "seals")


def ask(client, options=PLAIN):
    """Grammars run in this process, which spares each client the start of a worker."""
    if "grammar" in options:
        options = options | {"grammar": compile_grammar(client.grammars.tokens, options["grammar"])}
    return client.generate(PROMPT, **options)


def reference(model, home, options=PLAIN, **serving):
    """The answer of one node, with every token and every mask by way of the client."""

    async def ask_plainly():
        async with VirtualSwarm(model, home) as swarm:
            await swarm.add_node((0, 6), **serving)
            return await collect(ask(await swarm.add_client(draft=None, timing=Timing(ring=False)), options))

    return ask_plainly()


@pytest.fixture(scope="module")
def expected(tiny, home):
    return run_in_virtual_time(reference(tiny, home))


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    model = checkpoints.random_model("gemma3_text", **families.GEMMA)
    return checkpoints.save(model.bfloat16(), tmp_path_factory.mktemp("models") / "windowed")


async def far_swarm(swarm, ranges=THIRDS, client=(), **serving):
    for layers in ranges:
        await swarm.add_node(layers, **FAR, **serving)
    return await swarm.add_client(swarm.net.add_machine(0.025, 0.001), **{"audit": 0, **dict(client)})


async def timed(stream):
    """Return the tokens, and the time for each after the first."""
    tokens, times = zip(*[(token, now()) async for token in stream], strict=True)
    return list(tokens), (times[-1] - times[0]) / (len(times) - 1)


def watch(swarm, change=lambda message: message):
    """Return a list of all messages from now on, each with its sender."""
    seen = []

    def note(sender, _receiver, payload):
        frame = codec.decode(payload)
        seen.append((sender, frame.message))
        return codec.encode(change(frame.message), *frame[1:])

    swarm.net.tamper = note
    return seen


def use_oracle(monkeypatch, answer, first, second, rng):
    """The nodes' models give each token of the answer as their first or their second choice, with these chances."""
    ids = PROMPT + [token.id for token in answer]

    class Oracle:
        last_step_tokens = 1

        def __init__(self, *_):
            pass

        def step(self, before, _mask, _most_tokens):
            right = ids[min(len(before), len(ids) - 1)]
            wrong, other = rng.sample([token for token in range(4, 260) if token != right], 2)
            luck = rng.random()
            return Choice(right if luck < first else wrong, 2, right if first <= luck < first + second else other)

    monkeypatch.setattr(drafter, "ModelStream", Oracle)


@virtual
async def test_a_default_client_gets_the_draft_tokens_of_the_last_hops_model(tiny, home):
    options = PLAIN | {"presence_penalty": 0.5, "repetition_penalty": 1.2}
    expected = await reference(tiny, home, options, precision="int8")
    async with VirtualSwarm(tiny, home) as swarm:
        client = await far_swarm(swarm, precision="int8", draft=str(tiny))
        seen = watch(swarm)
        stream = ask(client, options)
        tokens, token_s = await timed(stream)
        assert (tokens, token_s < TRIP_S / 5) == (expected, True)
        assert stream.guesses_sent == stream.guesses_accepted > 50
        drafters = {sender for sender, message in seen if isinstance(message, m.Step) and message.guesses}
        assert drafters == {swarm.nodes[2].machine}


@pytest.mark.parametrize(
    ("client", "node", "who"), [(None, "ngram", None), ("ngram", None, "client"), ("ngram", "ngram", "node")]
)
@virtual
async def test_either_side_can_turn_the_last_hops_drafting_off(tiny, home, client, node, who):
    async with VirtualSwarm(tiny, home) as swarm:
        asker = await far_swarm(swarm, client={"draft": client}, draft=node)
        seen = watch(swarm)
        await collect(stream := ask(asker, PLAIN | {"logit_bias": {5: 100}, "max_tokens": 20}))
        senders = {sender for sender, message in seen if isinstance(message, m.Step) and message.guesses}
        drafters = {"node" if sender is swarm.nodes[2].machine else "client" for sender in senders}
        assert (drafters, stream.guesses_accepted > 10) == ({who} - {None}, who is not None)


@virtual
async def test_when_the_ring_breaks_the_client_drafts_again(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        client = await far_swarm(swarm)
        swarm.net.cut(swarm.nodes[0].machine, swarm.nodes[2].machine, lasting=True)
        stream = ask(client, PLAIN | {"logit_bias": {5: 100}})
        await collect(stream)
        assert (stream.guesses_accepted > 30, stream.failovers) == (True, 0)


@virtual
async def test_nobody_drafts_next_door(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, delay_s=0.0002)
        seen = watch(swarm)
        await collect(ask(await swarm.add_client(), PLAIN | {"logit_bias": {5: 100}, "max_tokens": 9}))
        assert not [each for _, each in seen if getattr(each, "guesses", 0) or getattr(each, "drafts", None)]


@virtual
async def test_a_runner_up_that_is_right_adds_a_token_to_its_trip(tiny, home, expected, monkeypatch):
    """The model is never right, so a trip brings one token, or two if the runner-up always is."""
    ids = PROMPT + [token.id for token in expected] + [4] * 30
    tokens_per_trip = []
    for wrong_by in (2, 0):

        def step(_stream, before, *_, wrong_by=wrong_by):
            right = ids[len(before)]
            return Choice(right ^ 1, 2, right ^ wrong_by)

        monkeypatch.setattr(ModelStream, "step", step)
        async with VirtualSwarm(tiny, home) as swarm:
            tokens, token_s = await timed(ask(await far_swarm(swarm, draft=str(tiny)), PLAIN | {"max_tokens": 20}))
            assert tokens == expected[:20]
            tokens_per_trip.append(TRIP_S / token_s)
    assert tokens_per_trip[0] < 1.05 < 1.5 < tokens_per_trip[1]


@pytest.mark.slow
@virtual
async def test_a_useless_model_costs_no_time_and_is_soon_left_alone(tiny, home, monkeypatch):
    options = PLAIN | {"max_tokens": 120}
    expected = await reference(tiny, home, options)
    use_oracle(monkeypatch, expected, 0, 0, random.Random(0))
    async with VirtualSwarm(tiny, home) as swarm:
        stream = ask(await far_swarm(swarm, draft=str(tiny)), options)
        begun, token_s = await timed(_first(stream, 60))
        early = stream.guesses_sent
        assert (begun + await collect(stream), token_s < 1.05 * TRIP_S) == (expected, True)
        assert stream.guesses_sent - early < 10 < early


async def _first(stream, count):
    for _ in range(count):
        yield await anext(stream)


@pytest.mark.parametrize(
    ("ranges", "draft", "gain"), quick_first([(THIRDS, "ngram", 1.8), ([(0, 6)], "ngram", 1.5), (THIRDS, None, 1.25)])
)
@virtual
async def test_a_grammar_runs_on_the_ring_with_the_same_bits(tiny, home, ranges, draft, gain):
    options = {"grammar": RECORDS, "temperature": 0.9, "top_p": 0.9, "seed": 3, "top_logprobs": 2}
    async with VirtualSwarm(tiny, home) as swarm:
        client = await far_swarm(swarm, ranges, client={"draft": draft})
        slow = await swarm.add_client(swarm.net.add_machine(0.025, 0.001), draft=None, timing=Timing(ring=False))
        expected, slow_s = await timed(ask(slow, options))
        tokens, token_s = await timed(stream := ask(client, options))
        assert (tokens, stream.finish_reason) == (expected, "stop")
        assert slow_s / token_s > gain


@virtual
async def test_a_distant_node_runs_ahead_on_samples_that_the_grammar_has_yet_to_allow(tiny, home):
    letters = dict.fromkeys(range(68, 94), 100)
    options = {"grammar": "start: /[a-z]{60}/", "temperature": 1, "seed": 1, "logit_bias": letters}
    expected = await reference(tiny, home, options)
    async with VirtualSwarm(tiny, home) as swarm:
        tokens, token_s = await timed(ask(await far_swarm(swarm, [(0, 6)]), options))
        assert (tokens, token_s < 0.1 / 4) == (expected, True)


@virtual
async def test_a_token_that_its_mask_forbids_is_refused_among_several(tiny, home):
    def spoil(message):
        is_several = isinstance(message, m.Results) and len(message.ids) > 1 and not spoiled
        if is_several:
            spoiled.append(message)
        return replace(message, ids=(*message.ids[:-1], 0)) if is_several else message

    spoiled = []
    options = {"grammar": RECORDS, "seed": 3}
    expected = await reference(tiny, home, options)
    async with VirtualSwarm(tiny, home) as swarm:
        client = await far_swarm(swarm, [*THIRDS, THIRDS[2]])
        watch(swarm, spoil)
        stream = ask(client, options)
        assert (await collect(stream), len(spoiled), stream.failovers) == (expected, 1, 1)


@pytest.mark.parametrize("deflated", [b"no zlib", deflate_mask(b"")], ids=["damaged", "empty"])
@virtual
async def test_a_mask_that_cannot_be_read_is_never_sampled_under_and_keeps_no_node_busy(tiny, home, deflated):
    async with VirtualSwarm(tiny, home) as swarm:
        client = await far_swarm(swarm, client={"draft": None})
        seen = watch(swarm, lambda each: replace(each, deflated=deflated) if isinstance(each, m.PathMask) else each)
        async with ask(client, {"grammar": RECORDS}):
            await asyncio.sleep(5)
        kinds = Counter(type(message) for _, message in seen)
        passes = max(message.passes for _, message in seen if isinstance(message, m.Progress))
        assert (kinds[m.PathMask], kinds[m.Results], passes) == (1, 0, 1)


async def disturb(swarm, stream, rng, serving):
    node = swarm.by_id(rng.choice(stream.route).peer_id)
    trouble = rng.choice(["kill", "kill", "freeze", "cut", "pause", "slow"])
    if trouble == "kill" and not node.machine.is_dead:
        offer = node.node.describe().offer
        node.kill()
        await swarm.add_node((offer.start, offer.stop), **FAR, **serving)
    elif trouble == "freeze":
        node.machine.freeze()
        asyncio.get_running_loop().call_later(rng.uniform(0, 5), node.machine.thaw)
    elif trouble == "cut":
        swarm.net.cut(node.machine, swarm.by_id(rng.choice(stream.route).peer_id).machine, silently=rng.random() < 0.5)
    elif trouble == "pause":
        await asyncio.sleep(5)
    else:
        node.machine.delay_s = rng.uniform(0, 0.2)


@pytest.mark.parametrize("seed", quick_first(range(8), 2))
def test_random_drafts_grammars_audits_and_failures_change_no_bit(request, home, monkeypatch, seed):
    model = request.getfixturevalue(["tiny", "tiny", "windowed", "recurrent"][seed % 4])
    rng = random.Random(seed)
    options = PLAIN | {"frequency_penalty": 0.3, "top_logprobs": 2, "temperature": rng.choice([0, 0.9])}
    if seed % 3 == 1:
        options |= {"grammar": RECORDS, "ignore_eos": False}
    expected = run_in_virtual_time(reference(model, home, options))
    use_oracle(monkeypatch, expected, rng.choice([0.4, 0.7]), 0.25, rng)
    is_sealed = seed % 5 != 2  # without seals, nothing but the step rule stands between a wrong draft and the answer
    released = set()

    def as_offered(message):
        if not isinstance(message, m.Description) or message.offer is None:
            return message
        features = RELEASED_FEATURES if message.offer.addresses[0] in released else message.offer.features
        features = tuple(each for each in features if is_sealed or each != "seals")
        return replace(message, offer=replace(message.offer, features=features))

    async def play():
        serving = {"draft": str(model)}
        async with VirtualSwarm(model, home, seed) as swarm:
            watch(swarm, as_offered)
            for layers in [*THIRDS, *THIRDS, (0, 3)]:
                machine = swarm.net.add_machine(rng.uniform(0.01, 0.06), rng.uniform(0.001, 0.01))
                node = await swarm.add_node(layers, machine=machine, **serving)
                if layers == (0, 3):
                    released.add(node.node.describe().offer.addresses[0])
            audit = rng.choice([0, 1]) if is_sealed else 0
            client = await swarm.add_client(swarm.net.add_machine(rng.uniform(0, 0.08), 0.001), wait=60, audit=audit)
            stream = ask(client, options)
            tokens = []
            for _ in range(4):
                tokens += await take(stream, rng.randrange(4, 14))
                await asyncio.sleep(rng.uniform(0, 0.1))
                await disturb(swarm, stream, rng, serving)
            assert tokens + await collect(stream) == expected
            assert stream.guesses_sent > stream.guesses_accepted > 0
            assert stream.audited == ("exact" if audit else "none")
            assert not any(client.is_barred(node.peer_id) for node in swarm.nodes)

    run_in_virtual_time(play())


@pytest.mark.slow
@virtual
async def test_clients_take_turns_at_the_model_however_many_streams_they_have(tiny, home, monkeypatch):
    steps = Counter()
    step = ModelStream.step

    def counted(stream, ids, *arguments):
        steps[ids[0]] += 1
        return step(stream, ids, *arguments)

    monkeypatch.setattr(ModelStream, "step", counted)
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, delay_s=0.15, compute_s=0.005, draft=str(tiny))
        greedy, modest = [await swarm.add_client(audit=0) for _ in range(2)]
        streams = [greedy.generate([5, *some_ids(300, n)], **PLAIN) for n in range(3)]
        streams.append(modest.generate([6, *some_ids(300)], **PLAIN))
        await until(lambda: steps[5] and steps[6])
        steps.clear()
        await until(lambda: steps.total() >= 30)
        assert abs(steps[5] - steps[6]) <= 2


def test_a_client_takes_borrowed_memory_from_one_that_has_more_but_never_from_the_model():
    loans = Loans(lambda: 100, lambda: None)
    recalled = []

    def take(size_bytes, client):
        return loans.take(size_bytes, lambda: recalled.append(client), client) is not None

    assert [take(35, None), *(take(10, "a") for _ in range(5))] == [True] * 5 + [False]
    assert ([take(10, "b") for _ in range(3)], recalled, loans.size_bytes) == ([True, True, False], ["a", "a"], 75)


@virtual
async def test_the_model_gives_its_memory_back_to_streams_that_need_it(tiny, home, caplog):
    caplog.set_level(logging.INFO)
    spec = open_checkpoint(tiny, home).spec
    model_bytes = relatives.whole_bytes(spec) + scratch_bytes(spec)
    memory_bytes = memory_for(tiny, home, (3, 6), 0) + model_bytes * 7 // 5
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 3), **FAR)
        node = await swarm.add_node((3, 6), **FAR, memory_bytes=memory_bytes, draft=str(tiny))
        table = node.node._service._shard.table
        await until(lambda: "Drafting with" in caplog.text)
        assert table.loans.size_bytes == model_bytes
        client = await swarm.add_client(wait=0, audit=0)
        streams = []
        while table.loans.size_bytes >= model_bytes:
            streams.append(client.generate(some_ids(450, len(streams)), **PLAIN))
            await streams[-1].wait_until_admitted()
            assert table.used_bytes + table.loans.size_bytes + table.prefixes.size_bytes <= table.capacity_bytes
        await until(lambda: "Streams need the memory" in caplog.text)
        assert table.used_bytes > table.capacity_bytes - model_bytes
        assert (len(table), [stream.failovers for stream in streams]) == (len(streams), [0] * len(streams))


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A hub with the tiny model, which passes for a small relative of itself."""
    monkeypatch.setattr("layerswarm.node.drafting.source.relative_of", lambda _name: f"{NAME}@v1")
    monkeypatch.setattr(relatives, "_LARGEST_SHARE", 1)
    with Hub(tiny) as server, server.in_this_process(tmp_path / "hf"):
        yield server


@pytest.mark.slow
@virtual
async def test_a_relative_is_fetched_from_the_hub_only_once_a_stream_would_gain(hub, tmp_path, expected):
    async with VirtualSwarm(NAME, tmp_path) as swarm:
        unwilling = await far_swarm(swarm, client={"draft": None})
        await collect(ask(unwilling, PLAIN | {"max_tokens": 5}))
        assert not hub.count("/v1")
        tokens, token_s = await timed(ask(await swarm.add_client(swarm.net.add_machine(0.025, 0.001))))
        assert (tokens, token_s < TRIP_S / 3, hub.count("/v1") > 0) == (expected, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("is_on_disk", [False, True])
@virtual
async def test_without_a_hub_or_with_a_model_from_disk_a_node_goes_on_quietly(
    hub, tiny, tmp_path, expected, caplog, is_on_disk
):
    async with VirtualSwarm(tiny if is_on_disk else NAME, tmp_path) as swarm:
        client = await far_swarm(swarm)
        hub.fail("", 404)
        caplog.clear()
        caplog.set_level(logging.INFO, "layerswarm.node.drafting")
        assert (await collect(ask(client)), caplog.text) == (expected, "")
        assert hub.count("/v1") == 0 if is_on_disk else 0 < hub.count("/v1") < 4


@pytest.mark.parametrize(
    ("name", "relative"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("unsloth/Qwen3-32B-GGUF:Q4_K_M", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3.5-27B+long", "Qwen/Qwen3.5-0.8B"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct@main", None),
        ("openai/gpt-oss-20b", None),
    ],
)
def test_a_relative_is_known_by_its_familys_name(name, relative):
    assert relatives.relative_of(name) == relative


@virtual
async def test_a_node_refuses_a_chosen_model_that_cannot_draft(tiny, home, tmp_path):
    other = checkpoints.copy_of(tiny, tmp_path / "other")
    (other / "tokenizer.json").write_bytes((other / "tokenizer.json").read_bytes().replace(b"<turn>", b"<tour>"))
    async with VirtualSwarm(tiny, home) as swarm:
        for draft, message in ((other, "tokenizer differs"), (tmp_path / "nothing", "neither a folder")):
            with pytest.raises(LocalError, match=f"--draft.*{message}"):
                await swarm.add_node((0, 6), draft=str(draft))


def test_a_model_with_a_window_follows_a_longer_stream_with_the_streams_own_noise(tiny, home):
    engine = Engine(Loader(open_checkpoint(tiny, home), "int8", home / "cache").load((0, 6)), 1)
    sampling = m.Sampling(temperature=1000, seed=5)  # the noise decides, whatever the model has seen
    ids = some_ids(400)
    whole = ModelStream(engine, sampling, 512)
    narrow = ModelStream(engine, sampling, 64)
    for length in (30, 64, 65, 90, 99, 400, 20):
        choices = [
            next(filter(None, (each.step(ids[:length], None, 48) for _ in range(9)))) for each in (whole, narrow)
        ]
        assert choices[0].token == choices[1].token
        assert len(narrow._held) <= 64


@virtual
async def test_draft_tokens_pay_for_their_rows_on_a_thin_uplink(tiny, home):
    sent = []
    for uplink_bytes_per_s in (1e6, 1000):  # a row has 192 bytes
        async with VirtualSwarm(tiny, home) as swarm:
            client = await far_swarm(swarm, uplink_bytes_per_s=uplink_bytes_per_s)
            stream = ask(client, {"grammar": RECORDS, "max_tokens": 12})
            await collect(stream)
            sent.append(stream.guesses_sent)
    assert sent[0] > sent[1] == 0
