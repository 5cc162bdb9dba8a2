"""How hard a model should think, in the words that its template takes."""

from collections.abc import Sequence
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def effort_variables(effort: str | None, levels: Sequence[str] = EFFORTS) -> dict[str, Any]:
    """Each template reads one of these variables, or none. `levels` are those of `EFFORTS` that the model has."""
    if effort is None:
        return {}
    thinks = effort != "none"
    return {"reasoning_effort": _nearest_level(effort, levels), "enable_thinking": thinks, "thinking": thinks}


def _nearest_level(effort: str, levels: Sequence[str]) -> str:
    """Of two that are as near, take the higher. A request to think never becomes `none`."""
    candidates = [level for level in reversed(levels) if level != "none" or effort == "none"]
    if effort not in EFFORTS or not candidates:
        return effort
    return min(candidates, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
