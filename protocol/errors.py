"""Errors that say whose fault they are."""

import errno


class SwarmError(Exception):
    """The base of every error that layerswarm raises."""


class LocalError(SwarmError):
    """Our own input or set-up is wrong, so another peer will not help."""


class PeerError(SwarmError):
    """A peer is unreachable, failed or broke the protocol, so another peer may help."""


class VersionError(PeerError):
    """A peer speaks another version of the protocol."""


class SecretError(PeerError):
    """A peer does not share our secret, or only one of us has one."""


def explain_os_error(error: OSError) -> str:
    """Return the end of a sentence that says what failed."""
    advice = " Free some space on that disk, or choose a folder on another." * (
        error.errno in (errno.ENOSPC, errno.EDQUOT)
    )
    return f"{error.strerror or error}.{advice}"


def explain_missing_extra(what: str, extra: str = "node") -> str:
    return f'{what} needs the [{extra}] extra. In layerswarm\'s folder: pip install ".[{extra}]"'


def printable(text: str, limit: int = 300) -> str:
    """Return a peer's text as one short line that cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
