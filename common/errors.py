"""Errors that say whose fault they are."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from layerswarm.common.extras import advise_on_extra


class SwarmError(Exception):
    """The base of every error that layerswarm raises."""


class LocalError(SwarmError):
    """Our own input or set-up is wrong, so another peer will not help."""


class PeerError(SwarmError):
    """A peer is unreachable, failed or broke the protocol, so another peer may help."""


class RefusedError(PeerError):
    """A peer's machine answered that nothing listens on the port."""


class OfflineError(PeerError):
    """This machine has no route to a peer's network."""


class VersionError(PeerError):
    """A peer speaks another version of the protocol."""


class SecretError(PeerError):
    """A peer does not share our secret, or only one of us has one."""


def explain_os_error(error: OSError) -> str:
    """Return the end of a sentence that says what failed."""
    reason = f"{str(error.strerror or error).rstrip('.')}."  # Windows ends it with a full stop of its own
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{reason} Free some space on that disk, or choose a folder on another."
    if error.errno == errno.ENOENT and not _has_working_directory():
        return f"{reason} The working directory has been deleted, so change to another."
    return reason


def _has_working_directory() -> bool:
    try:
        os.getcwd()
    except OSError:
        return False
    return True


@contextmanager
def explaining_os_errors(advice: str = "") -> Iterator[None]:
    """Turn a failure of the file system into a `LocalError` that names the path."""
    try:
        yield
    except OSError as error:
        path = f"{printable(str(error.filename))}: " if error.filename else ""
        raise LocalError(f"{path}{explain_os_error(error)} {advice}".rstrip()) from None


def explain_missing_extra(what: str, extra: str = "node") -> str:
    return f"{what} needs the [{extra}] extra. {advise_on_extra(extra)}"


def printable(text: str, limit: int = 300) -> str:
    """Return a peer's text as one short line that cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
