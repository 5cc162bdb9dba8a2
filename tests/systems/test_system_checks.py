"""`doctor` on systems that this may not be. The programs' answers are written after their manuals."""

import pytest

from layerswarm.cli.guest.system_checks import check_system
from layerswarm.common.system import facts

POWERCFG = """
    GUID der Energieeinstellung: 29f6c1db-86da-48c5-9fdb-f2b67b1f44da  (Deaktivierung nach)
      Minimum: 0x00000000
      Maximum: 0xffffffff
    Index der aktuellen Wechselstromeinstellung: 0x00000708
    Index der aktuellen Gleichstromeinstellung: 0x00000384
"""
PMSET = "Battery Power:\n sleep                1\nAC Power:\n displaysleep         10\n sleep                {}\n"


def answering(**answers):
    return lambda command: next((text for word, text in answers.items() if word in " ".join(command)), "")


def verdicts(found):
    return {each.check: each.verdict for each in check_system(found)}


def test_windows_on_a_public_network_that_sleeps():
    found = facts.windows_facts(answering(powercfg=POWERCFG, powershell="Private\r\nPublic\r\n"))
    assert verdicts(found) == {"firewall": "warn", "sleep": "warn"}
    assert "after 30 min" in list(check_system(found))[-1].text


def test_windows_that_answers_nothing():
    assert verdicts(facts.windows_facts(answering())) == {"firewall": "skip", "sleep": "skip"}


def test_a_mac_that_is_ready_to_serve():
    ask = answering(pmset=PMSET.format(0), socketfilterfw="Firewall is enabled. (State = 1)", arm64="1\n")
    expected = {"firewall": "ok", "local network": "skip", "App Nap": "ok", "unified memory": "ok", "sleep": "ok"}
    assert verdicts(facts.macos_facts(ask)) == expected


def test_a_mac_that_blocks_calls_sleeps_and_runs_an_intel_python():
    ask = answering(pmset=PMSET.format(10), socketfilterfw="Firewall is blocking all. (State = 2)", translated="1\n")
    found = facts.macos_facts(ask)
    warned = [check for check, verdict in verdicts(found).items() if verdict == "warn"]
    assert warned == ["firewall", "Rosetta", "sleep"]
    assert found.sleep_after_s == 600


@pytest.mark.parametrize(
    ("kernel", "mode", "expected"),
    [
        ("6.8.0-generic", "", {}),
        ("5.15.153.1-microsoft-standard-WSL2", "nat\n", {"WSL2": "warn"}),
        ("4.19.128-microsoft-standard", "", {"WSL2": "warn"}),
        ("6.6.87.2-microsoft-standard-WSL2", "mirrored\n", {"WSL2": "ok"}),
    ],
)
def test_wsl_is_told_from_linux(kernel, mode, expected):
    assert verdicts(facts.linux_facts(answering(wslinfo=mode), kernel)) == expected
