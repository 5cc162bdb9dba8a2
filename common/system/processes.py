"""Starting a Python process, finding it again, and freezing it."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from layerswarm.common.system import windows

if TYPE_CHECKING:
    import psutil

HAS_SIGNALS = sys.platform != "win32"  # there, `terminate` kills
CAN_EXEC = sys.platform != "win32"  # there, it starts another process, of which the console or scheduler loses track
NO_WINDOW = 0x08000000 if sys.platform == "win32" else 0  # `creationflags` for a hidden console
# Arguments of `Popen` that keep the terminal's Ctrl-C from the child, which is then stopped by its owner alone.
OWN_GROUP: dict[str, Any] = {"creationflags": 0x200} if sys.platform == "win32" else {"process_group": 0}


def python_process(pid: int) -> "psutil.Process":
    """Return the process that runs the code. A virtual environment's python.exe on Windows only launches it."""
    import psutil  # every command imports this module, and few need that

    process = psutil.Process(pid)
    if sys.platform == "win32":
        for child in process.children():
            with suppress(psutil.Error):
                if child.cmdline()[1:] == process.cmdline()[1:]:
                    return child
    return process


def freeze_child(pid: int) -> None:
    """Suspend a child that has its `OWN_GROUP`. If this process dies, Unix hangs up on it, and Windows kills it."""
    process = python_process(pid)
    if sys.platform == "win32":
        windows.end_with_this_process(process.pid)
    process.suspend()
