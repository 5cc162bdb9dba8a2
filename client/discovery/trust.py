"""The list of the only nodes that a client may use."""

import re
from collections.abc import Iterable

from layerswarm.common.errors import LocalError, printable

Trust = str | Iterable[str] | None


def read_trust(trust: Trust) -> frozenset[str] | None:
    """Take ids, or addresses that begin with one. None trusts every node, and an empty list none."""
    if trust is None:
        return None
    given = [trust] if isinstance(trust, str) or not isinstance(trust, Iterable) else list(trust)
    peer_ids = set()
    for entry in given:
        for text in re.findall(r"[^\s,]+", str(entry)) or [""]:
            match = re.fullmatch(r"([0-9a-f]{64})(@.*)?", text.lower())
            if match is None:
                raise LocalError(
                    f"'{printable(text, 80)}' cannot be trusted, since it is not a whole peer id of 64 hex digits. "
                    "A node prints its own in its ready line, and `layerswarm status --json` lists them."
                )
            peer_ids.add(match[1])
    return frozenset(peer_ids)
