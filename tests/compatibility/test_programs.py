"""A program that was written for the release finds its classes, arguments, flags, routes and keys in today's code."""

import json
import os
import runpy
import sys
import warnings
from unittest import mock

import pytest

from layerswarm.client import Swarm
from support import gateways
from support.network.threaded import ThreadedSwarm
from support.release import source
from support.release.values import read_table
from support.swarms import call_command

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from support.release import interface

RELEASED = read_table(source.GOLDEN / "interface.json")
# These flags now default to None, which stands for the same value unless the model brings its own.
CHANGED = {
    "layerswarm chat": {"--temperature defaults to 0.7"},
    "layerswarm sim": {"--precision defaults to 'bf16'"},
}

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "seed": 7}
COMPLETION = {"model": "tiny", "prompt": "Hello", "max_tokens": 6, "seed": 7}
STREAMED = {"stream": True, "stream_options": {"include_usage": True, "include_route": True}}
REQUESTS = {
    "the models": ("/v1/models", None),
    "one model": ("/v1/models/tiny", None),
    "health": ("/health", None),
    "the swarm": ("/swarm", None),
    "a chat": ("/v1/chat/completions", CHAT | {"n": 2, "logprobs": True, "top_logprobs": 2}),
    "a streamed chat": ("/v1/chat/completions", CHAT | STREAMED),
    "a completion": ("/v1/completions", COMPLETION | {"echo": True, "logprobs": 2}),
    "a streamed completion": ("/v1/completions", COMPLETION | STREAMED),
    "an unknown model": ("/v1/chat/completions", CHAT | {"model": "another"}),
    "a wrong value": ("/v1/completions", COMPLETION | {"temperature": -1}),
    "an unknown route": ("/v1/nothing", None),
}
# Apps act on these. Other values are times, ids, or sentences for people.
STABLE_KEYS = {
    "text",
    "content",
    "token",
    "logprob",
    "finish_reason",
    "total_tokens",
    "object",
    "type",
    "code",
    "param",
}


def facts_of(value, path=""):
    """Yield the path and the type of everything in some JSON, with the values of the stable keys."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from facts_of(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from facts_of(item, f"{path}[]")
    elif value is not None:
        yield f"{path} is {'a number' if type(value) in (int, float) else type(value).__name__}"
        if path.rpartition(".")[2] in STABLE_KEYS:
            yield f"{path} = {value!r}"


def facts_of_gateway(copy, nodes, model):
    facts = set()
    with (
        mock.patch.dict(os.environ, copy.environment),
        mock.patch.object(gateways, "COMMAND", copy.command("layerswarm.cli")),
        gateways.gateway_for(nodes, model) as gateway,
    ):
        for name, (path, body) in REQUESTS.items():
            with gateway.open(path, body) as response:
                facts.add(f"{name}: {response.status} {response.headers.get_content_type()}")
                lines = response.read().decode().split("\n")
            contents = (line.removeprefix("data: ") for line in lines if line.startswith(("{", "data: {")))
            facts |= set(facts_of([json.loads(content) for content in contents], name))
        with gateway.open("/metrics") as response:
            facts |= interface.metric_names(response.read().decode())
        with gateway.open("/") as response:
            facts.add(f"the page: {response.status} {response.headers.get_content_type()}")
    return facts


@pytest.fixture(scope="module")
def nodes(tiny, home):
    with ThreadedSwarm(tiny, home / "cache") as swarm:
        swarm.start((0, 6))
        yield swarm


def test_the_library_commands_bodies_and_metrics_have_all_that_the_release_had_and_need_no_more():
    described = interface.describe()
    assert not RELEASED.keys() - described.keys()
    changed = {}
    for subject, released in RELEASED.items():
        lost = set(released["facts"]) - set(described[subject]["facts"])
        lost |= {f"works without {name}" for name in described[subject]["needs"] if name not in released["needs"]}
        if lost:
            changed[subject] = lost
    assert changed == CHANGED


@pytest.mark.slow
def test_the_gateway_gives_the_releases_answers_with_all_their_keys(release, today, nodes, tiny):
    released = facts_of_gateway(release, nodes, tiny)
    assert {"a chat: 200 application/json", "a streamed completion[].usage.total_tokens is a number"} < released
    assert not released - facts_of_gateway(today, nodes, tiny)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["status --join {}", "cache list", "plan llama-3.1-70b --machine rtx3090x2"])
def test_a_commands_json_has_the_releases_keys(release, nodes, words):
    arguments = [*words.format(*nodes.addresses).split(), "--json"]
    released = set(facts_of(json.loads(release.run("layerswarm.cli", *arguments))))
    assert len(released) > 4
    assert not released - set(facts_of(json.loads(call_command(*arguments).stdout)))


@pytest.mark.usefixtures("release")
def test_the_releases_examples_run_on_todays_library_and_node(nodes, tiny, tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        path = tmp_path / name
        path.write_bytes(source.released_file(f"examples/{name}"))
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(path))
        return capsys.readouterr().out

    (address,) = nodes.addresses
    assert "(layers 0:6)" in run("chat.py", tiny, address)
    assert "Honey is made by" in run("many_at_once.py", tiny, address)
    with Swarm(tiny, address) as swarm:
        expected = [token.id for token in swarm.generate([5, 6], max_tokens=8, temperature=0, ignore_eos=True)]
    assert [int(each) for each in run("bare_client.py", address, 5, 6).split()] == expected
