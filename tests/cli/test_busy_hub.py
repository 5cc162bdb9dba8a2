"""Commands and clients whose first question to the hub is not answered."""

import signal
import subprocess

import pytest

from layerswarm.client import LocalError, Swarm
from support import checkpoints
from support.hub import NAME, Hub
from support.swarms import COMMAND, run_command
from support.systems import needs_linux, needs_unix

pytestmark = pytest.mark.slow


@needs_unix("signals")
@pytest.mark.parametrize("command", ["node", "chat", "chat --model"])
def test_one_ctrl_c_ends_a_wait_for_the_hub(threaded, tiny, tmp_path, monkeypatch, command):
    join = ["--join", threaded.start((0, 6), name=NAME)] if command == "chat" else []
    arguments = {"node": ["node", NAME, "--listen", "127.0.0.1:0"], "chat": ["chat", "Hi", *join]}
    with Hub(tiny) as hub:
        hub.fail("", 429, {"Retry-After": "500"})
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        line = [*COMMAND, *arguments.get(command, ["chat", "Hi", "--model", NAME])]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("asks to wait 500 s" in each for each in process.stderr)
                process.send_signal(signal.SIGINT)
                assert "Traceback" not in process.communicate(timeout=60)[1]
            finally:
                process.kill()


def test_chat_says_why_the_hub_did_not_give_the_swarms_model(threaded, tiny, tmp_path):
    address = threaded.start((0, 6), name=NAME)
    with Hub(tiny) as hub:
        hub.token = "hf_right"
        result = run_command("chat", "Hi", "--join", address, env=hub.environment(tmp_path) | {"HF_TOKEN": "hf_wrong"})
    assert "does not accept the token in HF_TOKEN" in result.stderr


@needs_linux("file names of any bytes")
def test_a_node_serves_a_folder_whose_name_is_not_utf_8_and_a_client_names_a_bad_cache(local, tiny, tmp_path):
    folder = checkpoints.copy_of(tiny, tmp_path / "caf\udce9")
    address = local.start((0, 6), model=folder).address
    with Swarm(folder, address) as swarm:
        assert len(list(swarm.generate("a", max_tokens=1, ignore_eos=True))) == 1
    (tmp_path / "hashes").touch()
    with pytest.raises(LocalError, match=r"hashes.* --cache"):
        Swarm(folder, address, cache=tmp_path)
