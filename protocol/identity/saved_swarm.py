"""The private swarm that a state folder belongs to, in `swarm.json`, and those that it belonged to before."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import msgspec
from filelock import FileLock

from layerswarm.common.errors import LocalError, explain_os_error, explaining_os_errors
from layerswarm.common.home import replacing, resolve_home
from layerswarm.protocol.identity.invite import Invite, format_invite, parse_invite
from layerswarm.protocol.transport.address import Address

MAX_ADDRESSES = 64  # of all members together

_FORMAT = 1
_FILE = "swarm.json"
_EARLIER = "earlier-swarms"
NO_SWARM = "No swarm is saved here. Make one with `layerswarm create MODEL`, or run `layerswarm join INVITE`."


@dataclass(frozen=True)
class SavedSwarm:
    """What `create` and `join` leave behind, so that no other command needs flags."""

    invite: Invite  # its addresses are all that this machine has known, the last seen first
    local_model: str = ""  # this machine's own folder or file with the model, as an absolute path
    node_options: dict[str, Any] = field(default_factory=dict)  # by the names of the `node` command's parameters
    own_node: Address | None = None  # where programs on this machine reached its node last

    @property
    def secret(self) -> bytes:
        return self.invite.secret

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self.invite.addresses

    @property
    def entries(self) -> list[Address]:
        """Where a client on this machine may get in."""
        return list(dict.fromkeys([self.own_node, *self.addresses] if self.own_node else self.addresses))

    def with_members(self, seen: Sequence[Address]) -> "SavedSwarm":
        """Put these addresses first. They replace those that their members had before."""
        moved = {address.peer_id for address in seen}
        others = [address for address in self.addresses if address.peer_id not in moved]
        distinct = tuple(dict.fromkeys([*seen, *others]))
        return replace(self, invite=replace(self.invite, addresses=distinct[:MAX_ADDRESSES]))


class _Version(msgspec.Struct):
    format: int


class _Stored(_Version):
    invite: str
    members: list[str] = []
    local_model: str = ""  # percent-encoded, since a path need not be text
    node_options: dict[str, Any] = {}
    own_node: str = ""


def load_swarm(home: Path) -> SavedSwarm | None:
    return _read(home / _FILE)


def saved_unless_told(join: object, secret: object, home: str | os.PathLike[str] | None) -> SavedSwarm | None:
    """Return the saved swarm, unless the user has named another by an address or a secret."""
    return None if join or secret is not None else load_swarm(resolve_home(home))


def require_swarm(home: Path) -> SavedSwarm:
    saved = load_swarm(home)
    if saved is None:
        raise LocalError(NO_SWARM)
    return saved


def earlier_swarms(home: Path) -> list[SavedSwarm]:
    """Return the swarms that another has replaced, the latest first."""
    paths = sorted((home / _EARLIER).glob("*.json"), key=os.path.getmtime, reverse=True)
    return [saved for saved in map(_read, paths) if saved is not None]


def save_swarm(home: Path, swarm: SavedSwarm) -> None:
    """Make this the saved swarm. Another that was saved is kept among the earlier ones."""
    with explaining_os_errors(), _lock(home):
        before = load_swarm(home)
        if before is not None and before.secret != swarm.secret:
            _write(_earlier_path(home, before), before)
        _write(home / _FILE, swarm)
        _earlier_path(home, swarm).unlink(missing_ok=True)


def restore_swarm(home: Path, before: SavedSwarm | None) -> None:
    """Undo `save_swarm`, given what was saved until then."""
    with explaining_os_errors(), _lock(home):
        if before is None:
            (home / _FILE).unlink(missing_ok=True)
        else:
            _write(home / _FILE, before)
            _earlier_path(home, before).unlink(missing_ok=True)


def update_swarm(home: Path, secret: bytes, change: Callable[[SavedSwarm], SavedSwarm]) -> None:
    """Change the saved swarm, if it is still the one with this secret."""
    with explaining_os_errors(), _lock(home):
        saved = load_swarm(home)
        if saved is None or saved.secret != secret:
            return
        changed = change(saved)
        if changed != saved:
            _write(home / _FILE, changed)


def forget_swarm(home: Path, *, with_earlier: bool = False) -> int:
    """Delete the saved swarm, even a damaged one. Return how many swarms were forgotten."""
    with explaining_os_errors(), _lock(home):
        paths = list(home.glob(_FILE))
        if with_earlier:
            paths += (home / _EARLIER).glob("*.json")
        for path in paths:
            path.unlink()
        return len(paths)


def _lock(home: Path) -> FileLock:
    return FileLock(home / "swarm.lock")


def _earlier_path(home: Path, swarm: SavedSwarm) -> Path:
    return home / _EARLIER / f"{swarm.invite.swarm_id}.json"


def _read(path: Path) -> SavedSwarm | None:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise LocalError(f"Cannot read the saved swarm {path}: {explain_os_error(error)}") from None
    try:
        version = msgspec.json.decode(content, type=_Version).format
        if version == _FORMAT:
            return _from_stored(msgspec.json.decode(content, type=_Stored))
    except (msgspec.DecodeError, UnicodeError, RecursionError, LocalError):
        raise LocalError(f"The saved swarm {path} is damaged. Restore it, or delete it and join again.") from None
    raise LocalError(f"The saved swarm {path} has format {version}, which needs a later release of layerswarm.")


def _from_stored(stored: _Stored) -> SavedSwarm:
    addresses = tuple(Address.parse(text) for text in stored.members)
    if not all(address.peer_id for address in addresses):
        raise LocalError("A member has no id.")
    invite = replace(parse_invite(stored.invite), addresses=addresses)
    own_node = Address.parse(stored.own_node) if stored.own_node else None
    return SavedSwarm(invite, os.fsdecode(unquote_to_bytes(stored.local_model)), stored.node_options, own_node)


def _write(path: Path, swarm: SavedSwarm) -> None:
    stored = _Stored(
        format=_FORMAT,
        invite=format_invite(replace(swarm.invite, addresses=())),
        members=[str(address) for address in swarm.addresses],
        local_model=quote(os.fsencode(swarm.local_model)),
        node_options=swarm.node_options,
        own_node=str(swarm.own_node or ""),
    )
    with replacing(path, is_durable=True) as file:  # this may be the only copy of the secret
        file.write(msgspec.json.format(msgspec.json.encode(stored)))
