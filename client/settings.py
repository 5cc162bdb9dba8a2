"""What a client is told once, for all its streams."""

import math
import os
from dataclasses import dataclass, field

from layerswarm.client.discovery.connection import Join
from layerswarm.client.options import check_number
from layerswarm.client.session.failure_detector import Timing
from layerswarm.common.errors import LocalError
from layerswarm.common.progress import Track
from layerswarm.protocol.messages import PRECISIONS, Precision, Wire

Location = str | os.PathLike[str]  # a file or folder, or for a model also a hub name

_SHORTEST_S = 0.001  # of a heartbeat or a timeout


@dataclass(frozen=True)
class Settings:
    """The arguments of `AsyncSwarm`, once they have been checked."""

    model: Location | None  # None is the saved swarm's
    join: Join
    min_precision: Precision | None
    wire: Wire
    draft: Location | None
    wait_s: float
    trust: frozenset[str] | None
    audit_share: float
    secret: bytes | None = field(repr=False)
    home: Location | None
    cache: Location | None
    timing: Timing
    track: Track
    adapter: Location | None = None

    @property
    def draft_model(self) -> Location | None:
        return None if self.draft == "ngram" else self.draft

    @property
    def is_audit_strict(self) -> bool:
        """Whether no token is given out unchecked."""
        return self.audit_share == 1


def read_model(model: Location | None) -> Location | None:
    if not isinstance(model, str | os.PathLike | None):
        raise LocalError(f"model must be a hub name or a folder, not {type(model).__name__}.")
    return model


def read_adapter(adapter: Location | None) -> Location | None:
    if not isinstance(adapter, str | os.PathLike | None):
        raise LocalError(f"adapter must be a PEFT folder or a hub name, not {type(adapter).__name__}.")
    return adapter


def read_min_precision(min_precision: Precision | None) -> Precision | None:
    if min_precision not in (None, *PRECISIONS):
        raise LocalError(f"min_precision must be one of {', '.join(PRECISIONS)}, not {min_precision!r}.")
    return min_precision


def read_wire(wire: Wire) -> Wire:
    if wire not in ("bf16", "int8"):
        raise LocalError(f"wire must be bf16 or int8, not {wire!r}.")
    return wire


def read_draft(draft: Location | None) -> Location | None:
    if not isinstance(draft, str | os.PathLike | None):
        raise LocalError(f'draft must be "ngram", a model or None, not {type(draft).__name__}.')
    return None if draft == "none" else draft


def read_wait(wait: float) -> float:
    return float(check_number("wait", wait, 0, math.inf))


def read_timing(timing: Timing) -> Timing:
    if not isinstance(timing, Timing):
        raise LocalError(f"timing must be a Timing, not {type(timing).__name__}.")
    for name in ("heartbeat_s", "step_timeout_s", "stall_timeout_s", "queue_timeout_s"):
        check_number(name, getattr(timing, name), _SHORTEST_S, math.inf)
    return timing


def read_audit(audit: float) -> float:
    return float(check_number("audit", audit, 0, 1))
