"""Why a stream could not be served."""

from collections.abc import Sequence

from layerswarm.common.errors import LocalError, SwarmError
from layerswarm.common.units import Range


class NoRouteError(SwarmError):
    """No chain of usable nodes covers the model. `missing` lists the uncovered layers."""

    def __init__(self, message: str, missing: Sequence[Range] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class BusyError(NoRouteError):
    """The nodes that hold the `missing` layers have no room for a new stream. A later try may succeed."""


class AuditError(SwarmError):
    """An audit found that tokens already given out are wrong, or met a disagreement that no third node can settle."""


class InvalidAnswerError(SwarmError):
    """A finished answer breaks a part of its schema that could not be enforced. Another seed may give a valid one."""


class ContextLengthError(LocalError):
    """The prompt is longer than the model, or any route, can hold."""
