"""A node's ties to the saved swarm: it starts from the members known there, adds to them, and ends with it."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from layerswarm.common.errors import LocalError
from layerswarm.common.home import resolve_home
from layerswarm.protocol.identity.saved_swarm import SavedSwarm, load_swarm, update_swarm
from layerswarm.protocol.transport.address import Address

if TYPE_CHECKING:
    from layerswarm.node.daemon import Node
    from layerswarm.node.settings import Settings

log = logging.getLogger(__name__)

ROUND_S = 1.0
_STOP_WAIT_S = 20.0


def in_swarm(settings: "Settings", saved: SavedSwarm) -> "Settings":
    """Return a node's settings for the saved swarm. Addresses that the user gave come first."""
    join = list(dict.fromkeys([*settings.join, *saved.addresses]))
    return replace(settings, join=join, secret=saved.secret, swarm=saved)


def remembered_cache(home: Path | None) -> Path | None:
    """Return the `--cache` that the saved swarm's node was given, if any."""
    folder = resolve_home(home)
    try:
        saved = load_swarm(folder)
    except LocalError:
        return None  # a damaged file must not keep anyone from leaving, or from freeing the disk
    cache = saved.node_options.get("cache") if saved else None
    return Path(cache) if isinstance(cache, str) else None


def _node_lock(home: Path) -> FileLock:
    return FileLock(home / "swarm-node.lock", thread_local=False)


def is_node_running(home: Path, wait_s: float = 0) -> bool:
    """Say whether a node of the saved swarm runs, after waiting so long for it to stop."""
    try:
        with _node_lock(home).acquire(timeout=wait_s):
            return False
    except Timeout:
        return True


def wait_for_node_to_stop(home: Path) -> None:
    """A node stops by itself once its swarm is no longer the saved one."""
    is_node_running(home, _STOP_WAIT_S)


@contextmanager
def running_as_member(home: Path) -> Iterator[None]:
    """Let other commands see that a node runs. Of several in one folder, they see the first."""
    lock = _node_lock(home)
    with suppress(Timeout):
        lock.acquire(timeout=0.2)  # another command may be looking
    try:
        yield
    finally:
        lock.release()


class Member:
    """Keeps the saved swarm's addresses up to date with what a running node sees."""

    def __init__(self, home: Path, saved: SavedSwarm, node: "Node") -> None:
        self._home = home
        self._secret = saved.secret
        self._node = node
        self._noted: Sequence[Address] = ()

    async def stop_on_leaving(self, serving: asyncio.Task[None] | None) -> None:
        """Cancel the task that runs the node, once the swarm is no longer the saved one."""
        while await asyncio.to_thread(self._is_saved):
            await asyncio.sleep(ROUND_S)
            self.note_members()
        log.info("This machine has left the swarm, so this node stops.")
        assert serving is not None
        serving.cancel()

    def _is_saved(self) -> bool:
        try:
            saved = load_swarm(self._home)
        except LocalError:
            return True  # a file that cannot be read for now is no reason to drop streams
        return saved is not None and saved.secret == self._secret

    def note_members(self) -> None:
        seen = self._node.member_addresses()
        if seen == self._noted:
            return
        self._noted = seen
        try:
            update_swarm(self._home, self._secret, partial(_with_sightings, seen, self._node.local_address))
        except LocalError as error:
            log.warning("%s", error)


def _with_sightings(seen: Sequence[Address], own: Address | None, saved: SavedSwarm) -> SavedSwarm:
    return replace(saved.with_members(seen), own_node=own or saved.own_node)
