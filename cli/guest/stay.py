"""A node's process as a guest: its priority, its ear for `pause`, and its restart to let go of a card."""

import asyncio
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from layerswarm.common.errors import LocalError, explaining_os_errors
from layerswarm.common.system.power import WakeLock
from layerswarm.common.system.processes import CAN_EXEC
from layerswarm.common.tasks import Tasks
from layerswarm.node.guest.awake import keep_awake
from layerswarm.node.guest.control import ControlFolder, new_node_name
from layerswarm.node.guest.idle import Verdict

if TYPE_CHECKING:
    from layerswarm.node.daemon import Node
    from layerswarm.node.guest.steward import Steward
    from layerswarm.node.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Carried:
    """What a node hands to the process that replaces it. The command is not run again, as it may have read a pipe."""

    settings: "Settings"
    home: Path
    exit_with_stdin: bool
    is_verbose: bool
    name: str  # in the control folder
    verdict: Verdict


class Stay:
    """Ties one process's node to its owner."""

    def __init__(self, settings: "Settings", home: Path, exit_with_stdin: bool, carried: Carried | None) -> None:
        is_verbose = log.isEnabledFor(logging.DEBUG)
        self.has_restarted = carried is not None
        self._state = carried or Carried(settings, home, exit_with_stdin, is_verbose, new_node_name(), Verdict())
        self._is_restart_due = False
        self._control: ControlFolder | None = None
        try:
            self._control = ControlFolder(home)
        except LocalError as error:
            log.debug("`layerswarm pause` cannot reach this node. %s", error)

    @contextmanager
    def registered(self) -> Iterator[None]:
        """Run at the node's priority, and within reach of `pause`."""
        from layerswarm.node.guest.priority import lower_priority, lowered_session

        with ExitStack() as stack:
            if self._state.settings.low_priority:
                lower_priority()
                stack.enter_context(lowered_session())
            if self._control is not None:
                stack.enter_context(self._control.registered(self._state.name))
            yield

    def attend(self, node: "Node", tasks: Tasks) -> None:
        """Call in the task that is about to run the node, so that one that is to pause loads nothing."""
        from layerswarm.node.guest.memory import trim_heap_forever
        from layerswarm.node.guest.steward import Steward

        steward = Steward(self._control, self._state.name, node.duty, self._state.verdict)
        steward.follow()
        tasks.spawn(self._follow(steward, node, asyncio.current_task()))
        tasks.spawn(trim_heap_forever(node.work_done))
        if self._state.settings.when_idle and node.duty is not None:
            from layerswarm.node.guest.load import LoadMeter

            tasks.spawn(steward.watch_load_forever(LoadMeter().sample))
        if self._state.settings.keep_awake:
            tasks.spawn(keep_awake(node.work_done, WakeLock()))

    async def _follow(self, steward: "Steward", node: "Node", running: asyncio.Task[None] | None) -> None:
        from layerswarm.node.guest import memory

        await steward.follow_until(lambda: CAN_EXEC and memory.holds_cuda_context())
        assert running is not None and node.local_address is not None
        settings = self._state.settings
        settings = replace(settings, listen=replace(settings.listen, port=node.local_address.port))
        self._state = replace(self._state, settings=settings, verdict=steward.verdict)
        self._is_restart_due = not running.cancelling()
        running.cancel()

    def restart_if_due(self) -> None:
        """Call once the node has stopped. The new process has this one's id, terminal and standard streams."""
        if not self._is_restart_due:
            return
        log.info("Restarting, which alone takes CUDA's context off the card.")
        with explaining_os_errors(), tempfile.TemporaryFile(dir=self._state.home) as file:
            pickle.dump(self._state, file)
            file.seek(0)
            os.set_inheritable(file.fileno(), True)
            os.execv(sys.executable, [sys.executable, "-P", "-m", "layerswarm.cli.guest.restarted", str(file.fileno())])
