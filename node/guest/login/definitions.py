"""The files that tell systemd, launchd and Windows' task scheduler how to run a node. Nothing here does I/O."""

import plistlib
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from layerswarm.common.errors import LocalError, printable

RESTART_S = 30
_TASK_NAMESPACE = "http://schemas.microsoft.com/windows/2004/02/mit/task"


@dataclass(frozen=True)
class Job:
    """A command to run from login on, and again if it fails."""

    name: str
    command: Sequence[str]
    log: Path  # where the manager has no journal
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for word in (*self.command, *self.environment.values()):
            if not word.isprintable():
                raise LocalError(f"A service cannot use '{printable(word)}', which has an unprintable character.")

    @property
    def label(self) -> str:
        """launchd's name for it."""
        return f"org.{self.name}.node"


def _systemd_word(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def systemd_unit(job: Job) -> bytes:
    """systemd expands variables in a command's arguments, but neither in its program nor in `Environment`."""
    program, *arguments = job.command
    words = [program, *(each.replace("$", "$$") for each in arguments)]
    if any(character in program for character in "\"'\\"):  # which it refuses in a program's path
        words = ["/usr/bin/env", program.replace("$", "$$"), *words[1:]]
    lines = [
        "[Unit]",
        "Description=layerswarm node",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        f"ExecStart={' '.join(map(_systemd_word, words))}",
        *(f"Environment={_systemd_word(f'{name}={value}')}" for name, value in job.environment.items()),
        "Restart=on-failure",
        f"RestartSec={RESTART_S}",
        "KillMode=mixed",
        "CPUWeight=10",  # of 100; niceness counts only within a control group
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def launchd_agent(job: Job) -> bytes:
    agent = {
        "Label": job.label,
        "ProgramArguments": list(job.command),
        "EnvironmentVariables": dict(job.environment),
        "StandardOutPath": str(job.log),
        "StandardErrorPath": str(job.log),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ThrottleInterval": RESTART_S,
        "ProcessType": "Interactive",  # other types are throttled even on an idle machine; the node lowers itself
    }
    return plistlib.dumps(agent)


def scheduled_task(job: Job, user: str) -> bytes:
    """A task has no environment, and the scheduler expands `%NAME%` with no way to escape it."""
    program, *arguments = job.command
    line = subprocess.list2cmdline(arguments)
    for text in (program, line):
        if text.count("%") > 1:
            raise LocalError(f"The task scheduler would take part of {text} for a variable. Use a path without %.")
    task = {
        "RegistrationInfo": {"Description": "layerswarm node"},
        "Triggers": {"LogonTrigger": {"UserId": user}},
        "Principals": {"Principal": {"UserId": user, "LogonType": "InteractiveToken", "RunLevel": "LeastPrivilege"}},
        "Settings": {
            "MultipleInstancesPolicy": "IgnoreNew",
            "DisallowStartIfOnBatteries": "false",
            "StopIfGoingOnBatteries": "false",
            "ExecutionTimeLimit": "PT0S",
            "Priority": "4",  # normal, where the default is below it; the node lowers itself unless told not to
            "RestartOnFailure": {"Interval": "PT1M", "Count": "255"},
        },
        "Actions": {"Exec": {"Command": f'"{program}"', "Arguments": line}},
    }
    root = ElementTree.Element("Task", version="1.2", xmlns=_TASK_NAMESPACE)
    _add_elements(root, task)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="UTF-16", xml_declaration=True))


def _add_elements(parent: ElementTree.Element, children: Mapping[str, object]) -> None:
    for tag, content in children.items():
        element = ElementTree.SubElement(parent, tag)
        if isinstance(content, Mapping):
            _add_elements(element, content)
        else:
            element.text = str(content)
