"""`layerswarm service`, against stand-ins for the service managers' programs."""

import os
import plistlib
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from layerswarm.cli.guest import service
from layerswarm.cli.guest.background import keep_running
from layerswarm.common.errors import LocalError
from layerswarm.node.guest.login.definitions import Job, launchd_agent, scheduled_task, systemd_unit
from layerswarm.node.guest.login.managers import Launchd, TaskScheduler
from layerswarm.protocol.identity.invite import Invite
from layerswarm.protocol.identity.saved_swarm import SavedSwarm, save_swarm
from layerswarm.protocol.messages import Fingerprint
from support import checkpoints
from support.friends import Friend
from support.swarms import call_command, error_of, wait_until
from support.systems import needs_linux, needs_unix, on_windows

SCRIPTS = needs_unix("shell, for the stand-ins")
SYSTEMD = needs_linux("choice of systemd")
AWKWARD = 'Zoë\'s 100% "$HOME" & <co>'
STAND_IN = """#!/bin/sh
echo "$*" >> "$HOME/calls"
[ "$1" = print ] && exit 1
[ -z "$FAIL" ] || { echo "$FAIL" >&2; exit 1; }
"""
FAILS_ONCE = """
import os, sys
print("ran")
if not os.path.exists(sys.argv[1]):
    os.mkdir(sys.argv[1])
    sys.exit(1)
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Returns what the stand-ins were called with since it was last asked. No real manager is on the path."""
    for name in ("systemctl", "launchctl", "schtasks"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)

    def take():
        lines = (tmp_path / "calls").read_text().splitlines()
        (tmp_path / "calls").unlink()
        return lines

    return take


@pytest.fixture
def member(tmp_path):
    folder = tmp_path / "my home"
    folder.mkdir()
    save_swarm(folder, SavedSwarm(Invite(bytes(32), "tiny", Fingerprint("a" * 64, "b" * 64))))
    return folder


def job(tmp_path, program="/usr/bin/env", word=AWKWARD):
    return Job("layerswarm", [program, "join", "--home", word], tmp_path / "service.log", {"HF_HOME": AWKWARD})


@SYSTEMD
def test_install_status_and_remove_with_systemd(calls, member, tmp_path):
    def said(verb):
        return call_command("service", verb, "--home", member, env={"HF_TOKEN": "hf_private"}).stdout

    assert "tiny starts at login" in said("install")
    (unit,) = (tmp_path / ".config/systemd/user").iterdir()
    assert f'"join" "--home" "{member}"\n' in unit.read_text()
    assert "hf_private" not in unit.read_text()
    assert calls() == ["--user daemon-reload", f"--user enable {unit.name}", f"--user restart {unit.name}"]
    assert (str(unit) in said("status"), "No node is running" in said("status")) == (True, True)
    assert "Removed" in said("remove")
    assert (calls()[0], unit.exists()) == (f"--user disable --now {unit.name}", False)
    assert "No service is installed" in said("remove")


@SYSTEMD
def test_an_install_that_fails_says_why_and_leaves_nothing(calls, member, tmp_path):
    assert "layerswarm join" in error_of(call_command("service", "install", "--home", tmp_path / "empty"))
    assert "No bus" in error_of(call_command("service", "install", "--home", member, env={"FAIL": "No bus"}))
    (tmp_path / "systemctl").unlink()
    assert "has no systemctl" in error_of(call_command("service", "install", "--home", member))
    assert not list((tmp_path / ".config/systemd/user").iterdir())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("folder", ["100% of $5 h", AWKWARD])
def test_systemd_reads_the_unit_without_a_complaint_and_finds_its_program(tmp_path, folder):
    program = tmp_path / folder / "python"
    program.parent.mkdir()
    program.symlink_to(sys.executable)
    unit = tmp_path / "layerswarm.service"
    unit.write_bytes(systemd_unit(job(tmp_path, str(program))))
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path)}
    verified = subprocess.run(["systemd-analyze", "--user", "verify", unit], capture_output=True, env=environment)
    assert (verified.returncode, unit.name.encode() in verified.stderr) == (0, False), verified.stderr
    assert '"Zoë\'s 100%% \\"$$HOME\\" & <co>"\n' in unit.read_text()


@SCRIPTS
def test_launchd_gets_an_agent_that_restarts_only_after_a_failure(calls, tmp_path):
    manager = Launchd(job(tmp_path), 501)
    manager.install()
    agent = plistlib.loads(manager.path.read_bytes())
    assert (agent["ProgramArguments"][-1], agent["KeepAlive"]) == (AWKWARD, {"SuccessfulExit": False})
    assert (calls()[-1], manager.path.read_bytes()) == (f"bootstrap gui/501 {manager.path}", launchd_agent(manager.job))
    manager.remove()
    assert (calls()[0], manager.is_installed) == ("bootout gui/501/org.layerswarm.node", False)


@SCRIPTS
def test_the_task_scheduler_gets_a_task_of_this_user_without_a_time_limit(calls, tmp_path):
    manager = TaskScheduler(job(tmp_path, r"C:\Program Files\pythonw.exe", r"C:\Zoë & co\100%"))
    manager.install()
    task = ElementTree.parse(manager.path)
    tags = ("Command", "Arguments", "RunLevel", "ExecutionTimeLimit", "Priority")
    assert [task.findtext(f".//{{*}}{tag}") for tag in tags] == [
        r'"C:\Program Files\pythonw.exe"',
        r'join --home "C:\Zoë & co\100%"',
        "LeastPrivilege",
        "PT0S",
        "4",
    ]
    assert [line.split()[0] for line in calls()] == ["/End", "/Create", "/Run"]
    manager.remove()
    assert (calls()[-1].split()[0], manager.is_installed) == ("/Delete", False)


def test_paths_that_a_manager_would_misread_are_refused(tmp_path):
    with pytest.raises(LocalError, match="for a variable"):
        scheduled_task(job(tmp_path, word=r"C:\%TEMP%"), "zoe")
    with pytest.raises(LocalError, match="unprintable"):
        job(tmp_path, word="home\nExecStartPre=true")


def test_the_windows_launcher_logs_and_starts_again_until_the_node_ends_well(tmp_path):
    keep_running([sys.executable, "-S", "-c", FAILS_ONCE, tmp_path / "mark"], tmp_path / "log", pause_s=0)
    assert (tmp_path / "log").read_text() == "ran\nran\n"


@on_windows
@pytest.mark.slow
def test_the_tasks_command_serves_without_a_console_until_it_is_ended(tmp_path):
    """It stands in for the scheduler, so that no test leaves a task in a real one."""
    with Friend(tmp_path / "Zoë & co") as zoe:
        zoe.serve("create", checkpoints.parrot(tmp_path / "parrot", ":Hi<end>"), "--listen", "127.0.0.1:0")
        zoe.stop()
        task = service._manager(zoe.home).job
        with subprocess.Popen(task.command, creationflags=subprocess.DETACHED_PROCESS) as launcher:
            try:
                wait_until(lambda: "A node is serving" in zoe.call("service", "status").stdout, 120, pause_s=0.5)
                assert zoe.call("chat", "Hello", "--temperature", "0").stdout.split() == ["Hi"]
            finally:
                launcher.kill()  # as `schtasks /End` does
        wait_until(lambda: "No node is running" in zoe.call("service", "status").stdout, pause_s=0.5)
    log = task.log.read_text(encoding="utf-8")
    assert ("ready " in log, "Traceback" in log) == (True, False)
