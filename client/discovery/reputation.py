"""What this client has itself seen of each node, kept from run to run. No other peer's word enters it."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from filelock import FileLock

from layerswarm.common.errors import LocalError, explaining_os_errors, printable
from layerswarm.common.home import replacing
from layerswarm.protocol.messages import Digest

log = logging.getLogger(__name__)

HALF_LIFE_S = 6 * 3600.0  # of failures and of slowness
DOUBT_S = 24 * 3600.0
MAX_NODES = 4096
_FAILURE_COST = 0.2
_DOUBT_COST = 100.0
_MAX_FAILURES = 5.0
_MAX_SLOWNESS = 10.0
_SAVE_S = 30.0


class Standing(msgspec.Struct, frozen=True, omit_defaults=True):
    """What speaks against one node. Its fields are stored under these names."""

    at: float = 0.0  # when it last changed, in seconds since 1970
    lie: str = ""
    doubted_until: float = 0.0
    failures: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    slowness: Annotated[float, msgspec.Meta(ge=1)] = 1.0  # how many times as long as it offered it took

    def aged(self, now: float) -> "Standing":
        kept = 0.5 ** (max(0.0, now - self.at) / HALF_LIFE_S)
        return Standing(now, self.lie, self.doubted_until, self.failures * kept, 1 + (self.slowness - 1) * kept)

    @property
    def is_doubted(self) -> bool:
        return self.at < self.doubted_until

    @property
    def cost(self) -> float:
        """How many times its offered time the node counts for, when a route is chosen."""
        doubt = _DOUBT_COST if self.is_doubted else 1.0
        return (1 + _FAILURE_COST * self.failures) * self.slowness * doubt

    def describe(self) -> str:
        remarks = {
            f"never used: {printable(self.lie)} in an audit": self.lie,
            "doubted after an audit": self.is_doubted,
            f"{self.failures:.1f} recent failures": self.failures >= 0.1,
            f"{self.slowness:.1f} times as slow as it offered": self.slowness >= 1.1,
        }
        return "; ".join(text for text, applies in remarks.items() if applies)


class _Stored(msgspec.Struct):
    format: Literal[1]
    nodes: dict[Digest, Standing]


def path_beside(identity_file: Path) -> Path:
    return identity_file.with_suffix(".reputation.json")


def read_standings(path: Path) -> dict[str, Standing]:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Stored).nodes
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.DecodeError):
        raise LocalError(
            f"{path} is damaged, unreadable or from a later release. "
            "Restore it, or delete it to forget which nodes lied or failed."
        ) from None


@contextmanager
def editing_standings(path: Path) -> Iterator[dict[str, Standing]]:
    """Several programs may share the file."""
    with explaining_os_errors(), FileLock(path.with_suffix(".lock")):
        standings = read_standings(path)
        yield standings
        with replacing(path) as file:
            file.write(msgspec.json.encode(_Stored(1, _weightiest(standings))))


def _weightiest(standings: dict[str, Standing]) -> dict[str, Standing]:
    return dict(sorted(standings.items(), key=lambda item: (bool(item[1].lie), item[1].at))[-MAX_NODES:])


class Reputation:
    """Without an identity file, as in the simulator, it lasts for one run."""

    def __init__(self, identity_file: Path | None) -> None:
        self._path = identity_file and path_beside(identity_file)
        self._standings = read_standings(self._path) if self._path else {}
        self._unsaved: set[str] = set()
        self._now: Callable[[], float] = time.time if self._path else asyncio.get_running_loop().time
        self._saved_at = -_SAVE_S

    def of(self, peer_id: str) -> Standing:
        standing = self._standings.get(peer_id)
        return Standing() if standing is None else standing.aged(self._now())

    def note_lie(self, peer_id: str, lie: str) -> None:
        self._change(peer_id, lie=lie)
        self.save()

    def note_doubt(self, peer_id: str) -> None:
        self._change(peer_id, doubted_until=self._now() + DOUBT_S)
        self.save()

    def note_failure(self, peer_id: str) -> None:
        self._change(peer_id, failures=min(self.of(peer_id).failures + 1, _MAX_FAILURES))

    def note_pace(self, peer_id: str, slowness: float) -> None:
        """A node that keeps its offered pace, which is a slowness of 1, clears its name by half."""
        known = self.of(peer_id).slowness
        if known > 1.01 or slowness > 1:
            updated = max(slowness, (known + slowness) / 2)
            self._change(peer_id, slowness=min(updated, _MAX_SLOWNESS))

    def _change(self, peer_id: str, **changes: object) -> None:
        self._standings[peer_id] = msgspec.structs.replace(self.of(peer_id), at=self._now(), **changes)
        self._unsaved.add(peer_id)
        if self._now() > self._saved_at + _SAVE_S:
            self.save()

    def save(self) -> None:
        """Write our news, and take in that of other programs with the same state folder."""
        unsaved = self._unsaved
        self._unsaved = set()
        self._saved_at = self._now()
        if self._path is None or not unsaved:
            return
        try:
            with editing_standings(self._path) as stored:
                for peer_id in unsaved:
                    ours = self._standings[peer_id]
                    theirs = stored.get(peer_id, Standing())
                    until = max(ours.doubted_until, theirs.doubted_until)
                    stored[peer_id] = msgspec.structs.replace(ours, lie=ours.lie or theirs.lie, doubted_until=until)
            self._standings = _weightiest(stored)
        except (LocalError, OSError) as error:
            self._unsaved = unsaved
            log.warning("What this client knows of nodes was not saved. %s", error)
