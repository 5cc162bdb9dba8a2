import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from layerswarm.cli import options
from layerswarm.cli.status_line import format_work
from layerswarm.client.async_swarm import DEFAULT_AUDIT
from layerswarm.gateway.server import DEFAULT_MAX_STREAMS
from layerswarm.protocol.messages import Description
from support import checkpoints
from support.network.threaded import ThreadedSwarm
from support.swarms import COMMAND, call_command, error_of, run_command, wait_until

ANY_PORT = ["--listen", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def parrot_swarm(tmp_path_factory, home):
    folder = checkpoints.parrot(tmp_path_factory.mktemp("parrot"), ":Hi中!<end>")
    with ThreadedSwarm(folder, home / "cache") as swarm:
        yield folder, swarm.start((0, 6), name="my \x1b[2J parrot")


@pytest.fixture
def chat_settings(parrot_swarm):
    folder, address = parrot_swarm
    return {"LAYERSWARM_JOIN": address, "LAYERSWARM_MODEL": str(folder), "LAYERSWARM_TEMPERATURE": "0"}


def test_chat_answers_one_prompt_and_shows_its_route(chat_settings):
    result = call_command("chat", "Hello", "--max-tokens", 2, "--show-route", env=chat_settings)
    assert result.stdout == "Hi\n"
    assert "(layers 0:6)" in result.stderr


@pytest.mark.slow
def test_chat_answers_one_line_after_another(chat_settings):
    assert run_command("chat", env=chat_settings, input="\ufeffone\r\n\r\ntwo\r\n").stdout == "Hi中!\nHi中!\n"


def test_chat_asks_for_a_folder_when_the_hub_cannot_know_the_model(parrot_swarm):
    assert "--model FOLDER" in error_of(call_command("chat", "Hello", "--join", parrot_swarm[1]))


def test_status_draws_coverage_and_keeps_a_name_as_text(parrot_swarm):
    lines = call_command("status", "--join", parrot_swarm[1]).stdout.splitlines()
    assert lines[0].startswith("my \\x1b[2J parrot (6 layers")
    assert lines[1] == "  ██████  complete, context 512 tokens"


@pytest.mark.slow
def test_status_names_missing_layers(local):
    node = local.start((1, 4), precision="int8")
    assert "·███··  missing layers 0:1, 4:6" in call_command("status", "--join", node.address).stdout
    (model,) = json.loads(call_command("status", "--join", node.address, "--json").stdout)["models"]
    assert (model["name"], model["layers"], model["missing"]) == ("tiny", 6, [[0, 1], [4, 6]])
    wanted = {"peer_id": node.peer_id, "layers": [1, 4], "precision": "int8", "state": "serving", "sessions": 0}
    assert wanted.items() <= model["nodes"][0].items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layers", "4:9"], "which has layers 0:6"),
        (["--layers", "3:3"], "which has layers 0:6"),
        (["--layers", "3"], "Write A:B"),
        (["--memory", "8"], "such as 8GB"),
        (["--memory", "10MB"], "need at least"),
        (["--context", "9999"], "limit of 512"),
        (["--join", "nowhere"], "HOST:PORT"),
        (["--announce", "0.0.0.0:1"], "Nobody can dial"),
        (["--precision", "fp8"], "int4"),
    ],
)
def test_a_nodes_bad_options_get_one_message(tiny, arguments, message):
    assert message in error_of(call_command("node", tiny, *ANY_PORT, *arguments))


def test_what_is_no_model_gets_one_message():
    assert "neither a folder nor" in error_of(call_command("node", "./no/such/folder", *ANY_PORT))


def test_a_taken_port_gets_one_message(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"Cannot listen on {address}" in error_of(call_command("node", tiny, "--listen", address))


@pytest.mark.slow
def test_sim_survives_its_own_kill_and_the_cache_commands_show_and_free_its_layers(tiny, tmp_path):
    report = json.loads(run_command("sim", "--model", tiny, "--nodes", 3, "--json", "--home", tmp_path).stdout)
    assert (report["failovers"], report["matches_reference"]) == (1, True)
    assert (bool(report["text"]), report["tokens_per_second"] > 0) == (True, True)

    assert re.search(r"MB  bf16 +tiny  layers 0:6", call_command("cache", "list", "--home", tmp_path).stdout)
    assert "holds no other" in error_of(call_command("cache", "remove", "other", "--home", tmp_path))
    assert "Freed 1." in call_command("cache", "remove", "tiny", "--home", tmp_path).stdout
    assert not list(tmp_path.rglob("*.packed"))
    assert list(tiny.glob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals to one process")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_sim_leaves_no_process_behind(tiny, name, tmp_path, monkeypatch):
    def nodes():
        return [child for child in psutil.Process(sim.pid).children() if "node" in child.cmdline()]

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([*COMMAND, "sim", "--model", tiny, "--nodes", "2"], stderr=subprocess.PIPE, text=True) as sim:
        started = wait_until(lambda: len(found := nodes()) == 2 and found)
        sim.send_signal(getattr(signal, name))
        assert ("Traceback" not in sim.stderr.read(), sim.wait() != 0) == (True, True)
    wait_until(lambda: all(map(is_gone, started)))


def test_cache_remove_touches_only_its_own_folders(tmp_path):
    (mine := tmp_path / "layers" / "my work").mkdir(parents=True)
    assert call_command("cache", "remove", "--all", "--cache", tmp_path).stdout == "Freed 0 B.\n"
    assert mine.exists()


def test_fingerprint_writes_a_manifest(tiny, tmp_path):
    folder = checkpoints.copy_of(tiny, tmp_path / "model")
    assert re.fullmatch(r"[0-9a-f]{64}/[0-9a-f]{64}\n", call_command("fingerprint", folder).stdout)
    manifest = json.loads((folder / "layerswarm-manifest.json").read_text())
    assert sorted(manifest["files"]) == sorted(path.name for path in folder.glob("*.safetensors"))


def test_the_commands_have_the_librarys_defaults():
    assert (options.DEFAULT_AUDIT, options.DEFAULT_MAX_STREAMS) == (DEFAULT_AUDIT, DEFAULT_MAX_STREAMS)


def test_a_mistyped_cache_folder_is_named_and_not_created(tmp_path):
    assert "is not a folder" in error_of(call_command("cache", "list", "--cache", tmp_path / "typo"))
    assert not (tmp_path / "typo").exists()


def test_a_path_may_begin_with_a_tilde_that_the_shell_has_left(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "model")
    own_home = {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    assert call_command("fingerprint", "~/model", env=own_home).returncode == 0
    assert "nobody-at-all is not a folder" in error_of(call_command("cache", "list", "--cache", "~nobody-at-all"))


def test_a_pause_does_not_change_the_status_lines_count_of_tokens():
    for is_paused in (False, True):
        offer = SimpleNamespace(is_paused=is_paused, state="serving", start=0, stop=6, precision="bf16", backend="")
        assert format_work(Description(offer, tokens_computed=5, tokens_served=70)).endswith("| 70 tokens served")


def test_a_flag_that_a_scenario_would_ignore_is_refused_even_at_its_default():
    assert "sets its own" in error_of(call_command("sim", "lan", "--precision", "bf16"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals of this kind")
def test_chat_at_a_terminal_has_commands_history_and_line_editing(chat_settings, tmp_path):
    import pty

    def reply_to(keys):
        os.write(ours, keys.encode())
        shown = b""
        while not shown.endswith(b"\n> "):
            shown += os.read(ours, 4096)
        return shown.decode()

    ours, theirs = pty.openpty()
    environment = os.environ | chat_settings | {"TERM": "dumb", "PYTHONUTF8": "1", "HOME": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "chat"], stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as chat:
        os.close(theirs)
        try:
            assert "/help" in reply_to("")
            assert "Forget the conversation" in reply_to("elp\x01/h\n")  # Ctrl-A goes to the line's start
            assert "Forget the conversation" in reply_to("\x1b[A\n")
            assert "no command /clean" in reply_to("/clean\n")
            assert reply_to('"""one\ntwo"""\n').count("Hi中!") == 1
            assert "(layers 0:6)" in reply_to("/route\n")
            assert "forgotten" in reply_to("/clear\n")
            os.write(ours, b"/exit\n")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
