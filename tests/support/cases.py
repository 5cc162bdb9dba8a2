"""Parameters of which only some run among the quick tests."""

import pytest


def quick_first(cases, count=1):
    """Mark all but the first `count` cases as slow. A tuple holds one value for each parameter."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=pytest.mark.slow if index >= count else ()) for index, row in enumerate(rows)]
