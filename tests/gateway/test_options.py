"""What the dialects share: options, models' names, other pages, keys, tokenizing, and callers taking turns."""

import asyncio
import logging
from contextlib import AsyncExitStack
from unittest import mock

import aiohttp
import anthropic
import openai
import pytest

from layerswarm.client import AsyncStream, LocalError, NoRouteError
from layerswarm.gateway.core import sending
from layerswarm.gateway.core.names import read_aliases, resolve
from layerswarm.gateway.core.service import Defaults
from layerswarm.gateway.core.turns import RequestQueue, Turns
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.guard import Guard
from layerswarm.gateway.responses.store import ResponseStore, Stored
from layerswarm.protocol.messages import Fingerprint, Offer
from layerswarm.protocol.transport.address import Address
from layerswarm.routing.cost import Server
from layerswarm.routing.route import Hop
from support.dialects import CITY, GREETING, clients_for
from support.gateways import gateway_in_loop
from support.swarms import some_ids, until

HELLO = [{"role": "user", "content": "Hello."}]
CHAT = {"model": "scripted", "messages": HELLO, "temperature": 0}


async def call(api, method, path, body=None, **headers):
    async with aiohttp.request(method, api.url + path, json=body, headers=headers) as response:
        is_json = response.content_type == "application/json"
        return response.status, await (response.json() if is_json else response.text()), response.headers


async def chat(api, **options):
    return (await api.openai.chat.completions.create(**CHAT, extra_body=options)).choices[0].message


async def test_the_library_gets_the_options_that_a_request_gave_and_no_others(api):
    hints = {"verbosity": "low", "reasoning_effort": "none", "store": True, "metadata": {}, "cache_prompt": True}
    await chat(api, repeat_penalty=1.01, min_tokens=2, max_tokens=-1, stop_token_ids=[5], **hints)
    given = {"repetition_penalty": 1.01, "min_tokens": 2, "stop_token_ids": [5]}
    assert api.options[-1] == given | {"temperature": 0, "top_logprobs": 0, "grammar": None}
    await chat(api, temperature=None, max_tokens=1)
    await chat(api, temperature=None, max_tokens=1, model_defaults=True)
    assert [(each.get("temperature"), each.get("model_defaults")) for each in api.options[-2:]] == [
        (1, None),
        (None, True),
    ]
    await api.ollama.chat("scripted", HELLO, options={"repeat_penalty": 1.1, "seed": -1, "num_predict": 2})
    assert (api.options[-1]["repetition_penalty"], "seed" in api.options[-1]) == (1.1, False)


async def test_a_chat_continues_a_message_takes_thinking_by_any_name_and_holds_calls_to_allowed_tools(api):
    begun = {"role": "assistant", "content": "H"}
    assert (await chat(api, messages=[*HELLO, begun], continue_final_message=True)).content == GREETING[1:]
    assert (await chat(api, messages=[*HELLO, begun | {"prefix": True}])).content == GREETING[1:]
    for name in ("reasoning_content", "reasoning", "thinking"):
        await chat(api, messages=[*HELLO, begun | {name: "Hm"}, *HELLO])
        assert "<think>Hm</think>H" in api.prompts[-1]
    tools = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    answer = await chat(api, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert ([each.function.name for each in answer.tool_calls], "weather" in api.prompts[-1]) == (["time"], True)
    tools[0]["function"]["strict"] = True
    await chat(api, tools=tools)
    await chat(api, tools=tools, stop="x")
    assert [each["grammar"] is None for each in api.options[-2:]] == [False, True]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
async def test_a_client_that_splits_a_stream_at_unicodes_line_breaks_gets_whole_events(api, path):
    body = CHAT | {"stream": True, "input": HELLO, "options": {"temperature": 0}}
    status, stream, _ = await call(api, "POST", path, body)
    assert (status, "\\u2028" in stream, stream.splitlines() == stream.split("\n")[:-1]) == (200, True, True)


async def test_a_bad_constraint_is_named_as_the_dialect_calls_it(api):
    bad = {"type": "nothing"}
    both = {"response_format": {"type": "json_object"}, "grammar": 'start: "a"'}
    tool = {"type": "function", "name": "f", "strict": True, "parameters": bad}
    for path, options, param in (
        ("chat/completions", {"response_format": {"type": "json_object", "schema": bad}}, "response_format"),
        ("chat/completions", both, "grammar"),
        ("completions", both | {"prompt": "a"}, "grammar"),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": bad}}}, "text.format"),
        ("responses", {"grammar": "start: a"}, "grammar"),
        ("responses", {"tools": [tool]}, "tools"),
    ):
        status, reply, _ = await call(api, "POST", f"/v1/{path}", CHAT | {"input": HELLO} | options)
        assert (status, reply["error"]["param"]) == (400, param)


UNSUPPORTED = [
    ("/v1/chat/completions", CHAT | {"mirostat": 2}),
    ("/v1/responses", {"model": "scripted", "input": "Hello.", "tools": [{"type": "web_search"}]}),
    ("/v1/responses", {"model": "scripted", "input": [{"type": "web_search_call"}, *HELLO]}),
    ("/v1/messages", CHAT | {"messages": [{"role": "user", "content": [{"type": "image"}]}, *HELLO]}),
    ("/api/chat", CHAT | {"options": {"tfs_z": 2}}),
]


async def test_what_is_unsupported_is_refused_or_logged_once(api, scripted_swarm, home, caplog):
    for path, body in UNSUPPORTED:
        status, reply, _ = await call(api, "POST", path, body)
        assert (status, "--ignore-unsupported" in str(reply["error"])) == (400, True)
    defaults = Defaults(model_defaults=True, ignore_unsupported=True)
    async with clients_for(*scripted_swarm, home, defaults=defaults) as lenient:
        with caplog.at_level(logging.WARNING, "layerswarm.gateway"):
            for path, body in UNSUPPORTED * 2:
                assert (await call(lenient, "POST", path, body))[0] == 200
    assert len([each for each in caplog.messages if "not supported" in each]) == len(UNSUPPORTED)
    assert "user:[image left out]\n\nHello." in lenient.prompts[3]
    assert all(options["model_defaults"] for options in lenient.options)


async def test_tokenize_and_detokenize_answer_as_vllm_and_llama_cpp_do(api):
    _, reply, _ = await call(api, "POST", "/tokenize", {"model": "tiny", "prompt": "<turn>" + "中" * 200})
    assert (reply["count"], reply["tokens"][0], reply["max_model_len"]) == (601, 2, 512)
    _, text, _ = await call(api, "POST", "/detokenize", {"model": "tiny", "tokens": reply["tokens"]})
    assert text["prompt"] == text["content"] == "<turn>" + "中" * 200
    _, reply, _ = await call(api, "POST", "/tokenize", {"model": "tiny", "content": "aé", "with_pieces": True})
    assert [token["piece"] for token in reply["tokens"]] == ["a", [195], [169]]
    for path, body in (("/tokenize", {}), ("/detokenize", {"tokens": [-1]}), ("/detokenize", {"tokens": [2**40]})):
        assert (await call(api, "POST", path, body | {"model": "tiny"}))[0] == 400


MODELS = {1: {"a/Small"}, 2: {"b/Small"}, 3: {"a/Big", "/models/big-folder/"}}
ALIASES = {"gpt-4": "big", "claude-*": "a/Small", "a/Big": "b/Small"}


@pytest.mark.parametrize(
    ("name", "model"),
    [("a/Big", 3), ("big:latest", 3), ("big-folder", 3), ("gpt-4", 3), ("claude-x", 1), ("c/Big", None), ("", None)],
)
def test_a_model_answers_to_its_names_their_last_parts_and_its_aliases(name, model):
    assert resolve(name, MODELS, ALIASES) == model


def test_an_ambiguous_name_and_a_bad_flag_are_explained():
    with pytest.raises(ApiError, match="a/Small or b/Small"):
        resolve("small", MODELS, ALIASES)
    for pairs in (["a"], ["=b"], ["a=b", "a=c"]):
        with pytest.raises(LocalError, match="--alias"):
            read_aliases(pairs)
    with pytest.raises(LocalError, match="--allow-origin"):
        Guard(Address("127.0.0.1", 0), origins=["localhost:3000"])


async def test_aliases_keys_and_allowed_origins(api, scripted_swarm, home):
    page = "http://localhost:3000"
    preflight = {"Origin": page, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    status, _, headers = await call(api, "OPTIONS", "/v1/messages", **preflight)
    assert (status, "Access-Control-Allow-Origin" in headers) == (403, False)
    settings = {"api_key": "sesame", "origins": [page], "aliases": {"gpt-4": "scripted", "claude-*": "scripted"}}
    async with clients_for(*scripted_swarm, home, **settings) as guarded:
        assert [model.id async for model in guarded.openai.models.list()] == ["scripted", "tiny", "gpt-4"]
        assert (await chat(guarded, model="gpt-4")).content == GREETING
        request = {"model": "claude-x", "max_tokens": 1, "messages": HELLO}
        assert (await guarded.anthropic.messages.create(**request)).model == "scripted"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await guarded.anthropic.with_options(api_key="wrong").messages.create(**request)
        assert (await call(guarded, "HEAD", "/"))[0] == 200

        status, _, headers = await call(guarded, "OPTIONS", "/v1/messages", **preflight)
        allowed = [headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Headers")]
        assert (status, allowed) == (204, [page, "x-api-key"])
        for origin, key, expected in ((page, "sesame", 200), (page, "wrong", 401), (page + "1", "sesame", 403)):
            sent = {"Origin": origin, "x-api-key": key}
            status, _, headers = await call(guarded, "POST", "/v1/messages", request | {"stream": True}, **sent)
            assert (status, headers.get("Access-Control-Allow-Origin")) == (expected, page if origin == page else None)
    with pytest.raises(LocalError, match="--alias a names b"):
        await AsyncExitStack().enter_async_context(clients_for(*scripted_swarm, home, aliases={"a": "b"}))


async def test_a_gateway_of_one_model_need_not_ask_the_swarm_what_a_wildcard_or_no_name_means(scripted_swarm, home):
    addresses, models = scripted_swarm
    async with gateway_in_loop(addresses, models[:1], home, aliases={"claude-*": "scripted"}) as (_, catalogue):
        with mock.patch.object(catalogue, "statuses", wraps=catalogue.statuses) as statuses:
            assert [await catalogue.find(name) for name in ("claude-x", "")] == 2 * catalogue.served
            statuses.assert_not_called()
            with pytest.raises(ApiError, match="There is no model 'other'"):
                await catalogue.find("other")
            statuses.assert_called_once()


def test_the_store_of_responses_is_bounded_in_count_and_in_bytes():
    def held(store):
        names = ""
        for name in "abcde":
            try:
                names += store.item(name).decode()
            except ApiError:
                continue
        return names

    store = ResponseStore(max_responses=2, max_bytes=1000)
    for name, size, expected in (("a", 1, "a"), ("b", 1, "ab"), ("c", 1, "bc"), ("d", 900, "d"), ("e", 1000, "d")):
        store.add(name, Stored(bytes(size), [], {name: name.encode()}))
        assert held(store) == expected


async def test_references_cannot_make_an_input_larger_than_a_body_may_be(api):
    first = await api.openai.responses.create(model="scripted", input="Hello.", temperature=0)
    body = {"model": "scripted", "input": [{"id": first.output[0].id}] * 100_000}
    assert (await call(api, "POST", "/v1/responses", body))[0] == 413


# Taking turns


@pytest.fixture
def held_prefills(monkeypatch):
    """Until the event is set, no stream of over 100 tokens seems to get its first token."""
    may_go_on = asyncio.Event()
    first_token = AsyncStream.__await__

    def late_first_token(stream):
        if stream.prompt_tokens > 100:
            yield from may_go_on.wait().__await__()
        return (yield from first_token(stream))

    monkeypatch.setattr(AsyncStream, "__await__", late_first_token)
    return may_go_on


async def test_a_chat_passes_a_batch_that_would_fill_the_gateway(scripted_swarm, home, held_prefills):
    async with clients_for(*scripted_swarm, home, max_streams=12) as api:
        prompts = [some_ids(120, seed) for seed in range(12)]
        request = {"model": "tiny", "max_tokens": 3, "temperature": 0}
        batch = asyncio.create_task(api.openai.completions.create(**request, prompt=prompts))
        await until(lambda: api.prompts)
        assert (await chat(api)).content == GREETING
        assert len(api.prompts) == 4 + 1
        held_prefills.set()
        last = await api.openai.completions.create(**request, prompt=prompts[-1])
        assert (await batch).choices[11].text == last.choices[0].text


async def test_a_stream_that_waits_for_its_first_token_is_kept_alive(api, held_prefills, monkeypatch):
    monkeypatch.setattr(sending, "KEEP_ALIVE_S", 0.01)
    body = {"model": "tiny", "prompt": some_ids(120), "stream": True}
    async with aiohttp.request("POST", f"{api.url}/v1/completions", json=body) as response:
        assert [await response.content.readuntil(b"\n\n") for _ in range(2)] == [b": keep-alive\n\n"] * 2
        held_prefills.set()
        assert (await response.read()).endswith(b"data: [DONE]\n\n")
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        await api.openai.completions.create(**body, logit_bias={"9999": 1})


def route_of(hops, round_trip_s=0.0):
    route = []
    for layer in range(hops):
        offer = Offer("m", Fingerprint("a" * 64, "b" * 64), hops, layer, layer + 1, "int8", "kernels", "serving", (), 9)
        route.append(Hop(str(layer), (layer, layer + 1), "int8", Server(str(layer), offer, round_trip_s)))
    return route


@pytest.mark.parametrize(
    ("route", "least", "most"), [(route_of(1), 4, 4), (route_of(8), 8, 17), (route_of(1, 0.1), 9, 20)]
)
async def test_a_lone_batch_has_enough_prompts_under_way_to_keep_a_long_or_distant_route_busy(route, least, most):
    turns = Turns()
    turns.fit_to(route)
    queue = RequestQueue(turns, "batch", 64)
    started = []

    async def prefill():
        async with queue.turn(200):
            started.append(None)
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(prefill()) for _ in range(64)]
    await until(lambda: queue.tokens == 64 * 200)
    assert least <= len(started) <= most
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_one_callers_many_requests_hold_up_neither_another_caller_nor_its_own_short_one():
    turns = Turns()
    started = {}

    async def prefill(name, caller, tokens):
        async with RequestQueue(turns, caller, 1).turn(tokens):
            started[name] = asyncio.get_running_loop().create_future()
            await started[name]

    requests = [*((number, "batch", 2000) for number in range(30)), ("own", "batch", 20), ("other", "chat", 5000)]
    tasks = [asyncio.create_task(prefill(*request)) for request in requests]
    await until(lambda: "other" in started)
    assert list(started) == [*range(8), "other"]
    started[0].set_result(None)
    await until(lambda: "own" in started)
    assert 8 not in started
    started[1].set_exception(NoRouteError("Layers are missing."))
    await until(lambda: len(started) == len(requests))
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
