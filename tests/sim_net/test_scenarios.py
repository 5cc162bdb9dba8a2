import contextlib
import itertools
import json
import re
import shlex
import subprocess
import sys

import psutil
import pytest

from layerswarm.client import Token
from layerswarm.common.errors import LocalError
from layerswarm.model.families.registry import read_spec
from layerswarm.sim_net.scenarios.record import Record, StreamRecord, summarise
from layerswarm.sim_net.scenarios.runner import check_against
from layerswarm.sim_net.scenarios.scenario import (
    SHIPPED,
    Event,
    Expectations,
    LinkSpec,
    Load,
    NodeSpec,
    Scenario,
    read_scenario,
)
from support.friends import Friend
from support.swarms import COMMAND, call_command, error_of, run_command, wait_until
from support.systems import lists_connections

FORMAT_1 = """format = 1
duration = "8s"
seed = 3

[[nodes]]
name = "first"
layers = "0:3"
slowdown = 3

[[nodes]]
name = "second"
layers = "3:6"

[[nodes]]
name = "hidden"
layers = "3:6"
nat = true

[[links]]
delay = "2ms"
bandwidth = "100Mbit"

[[links]]
between = ["hidden"]
delay = "20ms"

[load]
clients = 2
prompt_tokens = [5, 40]
answer_tokens = 200

[[events]]
at = "2s"
action = "kill"
node = "second"

[[events]]
at = "4s"
action = "partition"
nodes = ["first"]
lasting = "1s"
"""


def written(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "a<b>.toml" if sys.platform != "win32" else tmp_path / "a.toml").write_bytes(
        text.encode(encoding)
    )
    return str(path)


@pytest.mark.parametrize("name", SHIPPED)
def test_the_shipped_scenarios_fit_their_model(name):
    config = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    config |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    check_against(scenario := read_scenario(name), read_spec(config)[0], 8 * 10**9)
    assert scenario.model.endswith("135M-Instruct")


def test_crlf_and_a_byte_order_mark_change_nothing(tmp_path):
    clean = read_scenario(written(tmp_path, FORMAT_1))
    assert read_scenario(written(tmp_path, FORMAT_1.replace("\n", "\r\n"), "utf-8-sig")) == clean
    with pytest.raises(LocalError, match="Save it as UTF-8"):
        read_scenario(written(tmp_path, FORMAT_1, "utf-16"))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("slowdown = 3", "slowdwon = 3", "nodes 1: there is no key 'slowdwon'. Did you mean slowdown?"),
        ("seed = 3", "sead = 3", "there is no key 'sead'. Did you mean seed?"),
        ('delay = "20ms"', "delay = 20", "links 2, delay: '20' is not a time. Write a number with a unit"),
        ('"100Mbit"', '"100mb"', "links 1, bandwidth: '100mb' is not a rate"),
        ('node = "second"', 'node = "secnod"', "events 1: there is no node 'secnod'. Did you mean second?"),
        ('"kill"', '"kil"', "events 1, action: there is no action 'kil'. Did you mean kill?"),
        ('at = "4s"', 'at = "4min"', "events 2, at: that is after the end"),
        ('name = "hidden"', 'name = "first"', "nodes 3, name: 'first' is taken"),
        ('"0:3"', '"0-3"', "nodes 1, layers: '0-3' is not a range"),
        ('"2ms"', "2ms", "line 20"),
        ('name = "hidden"', 'name = "my laptop"', 'nodes 3, name: Write it as in name = "my-laptop"'),
        ('between = ["hidden"]', 'between = "hidden"', 'links 2, between: Write it as in between = ["a", "b"]'),
        ("[load]", "[[load]]", "load: Write it as in [load]"),
        ('at = "2s"', "", 'events 1: at is missing. Add it, as in at = "10s"'),
        ("format = 1", "format = 2", "reads format 1"),
        ("format = 1", "format = 2\nweather = 1", "format: Write it as in format = 1, not format = 2."),
        ("format = 1", 'format = "v1"', 'format: Write it as in format = 1, not format = "v1".'),
        ("format = 1", "version = 1", "there is no key 'version'. Did you mean format?"),
        ("seed = 3", "model = 3", 'model: Write it as in model = "models/smol", not model = 3.'),
        (
            "seed = 3",
            r'model = "C:\temp"',
            r'not model = "C:\temp". It takes a hub name or a folder, in quotes, with /',
        ),
        ("seed = 3", r'model = "C:\Users"', "Paths need / in place of"),
        ("seed = 3", "seed = " + "1" * 5000, "a number with too many digits"),
        ("seed = 3", "seed = 3\nseed = 4", "Give each key once in its table"),
        ("seed = 3", "seed: 3", "Put = between a key and its value"),
        ("seed = 3", "precision = 8", 'Write it as in precision = "int8", not precision = 8.'),
        ("clients = 2", 'duration = "1s"', "load: there is no key 'duration' here. It belongs at the top of the file"),
        ("nat = true", 'nat = "yes"', 'nodes 3, nat: Write it as in nat = true, not nat = "yes".'),
        ("nat = true", "nat = True", "in lower case. Write it as in nat = true. That line is: nat = True"),
        ("slowdown = 3", "slowdown = 1,5", "with a decimal point"),
        ('"2ms"', "2ms", 'Write it as in delay = "20ms". That line is: delay = 2ms'),
        ('"2ms"', "\u201c2ms\u201d", "Text needs straight quotes"),
        ('"2ms"', '"2s"', "links 1: give at most 400ms of delay and jitter together, not 2000ms and 0ms."),
        ("[5, 40]", "[40, 5]", "not prompt_tokens = [40, 5]. It takes a whole number"),
        (
            'nodes = ["first"]',
            'nodes = "first"',
            'events 2, nodes: Write it as in nodes = ["a", "b"], not nodes = "first".',
        ),
        (
            'lasting = "1s"',
            "[expect]\ncovered = 95",
            "not covered = 95. It takes a share from 0 to 1, where 0.95 is 95 %",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_the_likely_fix(tmp_path, right, wrong, message):
    with pytest.raises(LocalError, match=re.escape(message)):
        read_scenario(written(tmp_path, FORMAT_1.replace(right, wrong)))


@pytest.mark.parametrize(
    ("right", "typed"),
    [
        ("format = 1", 'format = "1"'),
        ("seed = 3", 'seed = "3"'),
        ("slowdown = 3", 'slowdown = "3.0"'),
        ("clients = 2", "clients = 2.0"),
        ("nat = true", 'nat = "True"'),
        ("[5, 40]", '["5", "40"]'),
        ("\n", "\r"),
    ],
)
def test_what_can_mean_only_one_thing_reads_as_the_clean_file(tmp_path, right, typed):
    clean = read_scenario(written(tmp_path, FORMAT_1))
    assert read_scenario(written(tmp_path, FORMAT_1.replace(right, typed))) == clean


@pytest.mark.parametrize(
    ("table", "frame"),
    [
        (Scenario, "{}"),
        (NodeSpec, "[[nodes]]\n{}"),
        (LinkSpec, "[[links]]\n{}"),
        (Load, "[load]\n{}"),
        (Event, "[[events]]\n{}"),
        (Expectations, "[expect]\n{}"),
    ],
)
def test_a_value_of_the_wrong_type_is_named_with_its_key_and_a_fix_whatever_the_key(tmp_path, table, frame):
    for key, value in itertools.product(table.__struct_fields__, ["[7171]", "-7171.5", "7171-01-01", "[[7171]]"]):
        nodes = "" if table is NodeSpec or (table, key) == (Scenario, "nodes") else 'nodes = [{ name = "a" }]\n'
        with pytest.raises(LocalError) as refusal:
            read_scenario(written(tmp_path, nodes + frame.format(f"{key} = {value}")))
        assert re.search(rf"\b{key}\b.*7171", message := str(refusal.value).partition(".toml: ")[2]), message
        assert "Write " in message


def test_each_expectation_can_fail():
    stream = StreamRecord([1], 3, 0, 0.0, [Token(1, "a", 0)] * 2, [2.0, 2.5], ended_s=5.5, matches_reference=False)
    record = Record([stream], [(0, 1.0), (1, 0.5)], duration_s=10)
    strict = Expectations(covered=0.11, tokens_per_second=0.3, first_token_p95=1.9, longest_pause=2.9)
    lax = Expectations(
        finished=0, matches_reference=False, covered=0.1, tokens_per_second=0.2, first_token_p95=2, longest_pause=3
    )
    assert [check["held"] for check in summarise(record, strict)["expectations"]] == [False] * 6
    assert (summarise(record, lax)["held"], summarise(Record(), Expectations())["held"]) == (True, False)
    stream.matches_reference = None
    assert not summarise(record, Expectations(finished=0))["held"]  # nothing was compared


@pytest.mark.slow
@lists_connections
def test_a_run_survives_its_events_equals_the_reference_and_its_status_tells_of_a_failed_expectation(tiny, tmp_path):
    path = written(tmp_path, f"{FORMAT_1}\n[expect]\ntokens_per_second = 1e9\n")
    result = run_command("sim", path, "--model", tiny, "--json", "--report", tmp_path / "report.html")
    assert error_of(result) == "Error: Not held: tokens_per_second."
    report, page = json.loads(result.stdout), (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (report["finished"], report["compared"], report["matches_reference"]) == (report["streams"],) * 2 + (True,)
    assert [event["text"] for event in report["events"]] == ["kill second", "partition first", "heal first"]
    assert (report["failovers"] > 0, report["token_s"]["max"] > 0.9) == (True, True)
    _, partitioned_s, healed_s = (event["at_s"] for event in report["events"])
    (outage,) = [each for each in report["outages"] if each["start_s"] < healed_s and partitioned_s < each["end_s"]]
    assert outage["end_s"] - outage["start_s"] > 0.5  # although it is shorter than a survey's patience
    assert (outage["causes"]["first"], report["covered"] < 1) == ("cut off", True)
    assert [span["state"] for span in report["node_states"]["second"]][-1] == "killed"
    assert 0 < report["token_time_s"]["network"] < 0.041  # at most the way to hidden and back
    assert ("Node hidden: layers 3:6" in page, "first was cut off" in page) == (True, True)
    assert ("<svg" in page, "kill second" in page, "<b>" in page, re.findall(r'(?:src|href)="[^#]', page)) == (
        True,
        True,
        False,
        [],
    )
    assert "which has layers 0:6" in error_of(call_command("sim", "lan", "--model", tiny))


@pytest.mark.slow
@lists_connections
def test_a_run_that_loses_its_only_node_leads_with_what_failed_and_calls_the_node_by_its_name(tiny, tmp_path):
    text = """duration = "2s"
nodes = [{name = "_only", layers = "0:6"}]
events = [{at = "0.5s", action = "kill", node = "_only"}]
load = {answer_tokens = 8, wait = "0.1s"}
expect = {covered = 0.99, matches_reference = false}"""
    lines = run_command("sim", written(tmp_path, text), "--model", tiny).stdout.splitlines()
    assert lines[0] == "FAILED: 2 of 2 expectations did not hold."
    assert any(line.endswith("to the end. No node served layers 0:6: _only was killed.") for line in lines)
    assert any("failed: No usable node serves layers 0:6" in line and "Node _only " in line for line in lines)
    assert not re.findall(r"Node [0-9a-f]{8}\b", "\n".join(lines))


@pytest.mark.slow
@lists_connections
def test_a_kept_swarm_can_be_asked_and_not_even_a_frozen_node_outlives_a_killed_simulator(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    text = """duration = "1s"
nodes = [{name = "whole", memory = "300MB"}, {name = "late", layers = "0:1"}, {name = "ice", layers = "0:1"}]
events = [{at = "0s", action = "freeze", node = "ice"}, {at = "0s", action = "join", node = "late"}]"""
    command = [*COMMAND, "sim", written(tmp_path, text), "--model", str(tiny), "--keep"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as sim:
        try:
            chat = next(line for line in sim.stderr if "layerswarm chat" in line)
            assert call_command(*shlex.split(chat)[1:], "Hi", "--max-tokens", 2).returncode == 0
            nodes = psutil.Process(sim.pid).children()
        finally:
            sim.kill()
    assert len(nodes) == 4

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, nodes)))


@pytest.mark.slow
def test_a_plans_commands_make_the_swarm_that_it_describes(tiny, tmp_path):
    small = "memory=247.7MB,bandwidth=10GB/s x3"
    plan = json.loads(call_command("plan", tiny, "--machine", small, "--json", "--plot", tmp_path / "a.png").stdout)
    assert (plan["fits"], len(plan["route"]) > 1, (tmp_path / "a.png").read_bytes()[1:4]) == (True, True, b"PNG")
    with contextlib.ExitStack() as stack:
        friends = [stack.enter_context(Friend(tmp_path / name)) for name in "abc"]
        for friend, machine in zip(friends, plan["machines"], strict=True):
            command = machine["private_command"].replace("INVITE", friends[0].invite)
            own_copy = ["--model", tiny] if friends[0].invite else []
            friend.serve(*shlex.split(command)[1:], "--listen", "127.0.0.1:0", *own_copy)
        (model,) = json.loads(friends[2].call("status", "--json").stdout)["models"]
        assert (model["missing"], model["context"]) == ([], plan["context"])
        members = json.loads(friends[2].call("plan", "--json").stdout)["machines"]
        assert [each["memory_bytes"] for each in members] == [pytest.approx(248e6, rel=0.1)] * 3
    text = run_command("plan", "llama-3.1-405b", "--machine", "this", "--machine", "rtx4090x2").stdout
    assert ("does not fit at int4" in text, "One more machine would need" in text) == (True, True)


def test_a_plans_json_has_the_commands_of_an_open_swarm_as_the_release_gave_them():
    machines = ["--machine", "memory=12GB,bandwidth=50GB/s x2"]
    first, second = json.loads(call_command("plan", "llama-3.1-8b", *machines, "--json").stdout)["machines"]
    for each, ending in ((first, []), (second, ["--join", "FIRST_MACHINE:7447"])):
        flags = shlex.split(each["private_command"])[3:]
        assert shlex.split(each["command"]) == [
            "layerswarm",
            "node",
            "meta-llama/Llama-3.1-8B-Instruct",
            *flags,
            *ending,
        ]


def test_a_plan_without_a_model_lists_what_fits_and_states_its_guesses():
    machines = ["--machine", "memory=24GB", "--machine", "m4-pro"]
    text = call_command("plan", *machines).stdout
    assert "Machine 1: its memory's bandwidth is a guess of 50 GB/s." in text
    assert "Machine 2: its memory is taken to be 24 GB" in text
    assert ("layerswarm create " in text, "layerswarm join INVITE" in text, "layerswarm node" in text) == (
        True,
        True,
        False,
    )
    listed = {each["model"]: each for each in json.loads(call_command("plan", *machines, "--json").stdout)["models"]}
    assert "meta-llama/Llama-3.1-405B-Instruct" not in listed
    assert listed["Qwen/Qwen3-32B"] == json.loads(call_command("plan", "qwen3-32b", *machines, "--json").stdout)
    assert "None of the well-known models fits" in call_command("plan", "--machine", "memory=1GB").stdout
