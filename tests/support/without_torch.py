"""Where torch is not installed, the tests that ask for it are skipped. If the rest of the product does, they fail."""

import importlib.util
import traceback
from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]
_MAY_ASK = ("layerswarm.engine.pytorch", "layerswarm.engine.cuda", "layerswarm.nn")
_ABSENT = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]


def _lacking(error):
    """Return the absent package that a test, or a backend that the test chose, has tried to import."""
    if not isinstance(error, ModuleNotFoundError) or error.name not in _ABSENT:
        return None
    ours = []  # the product's modules between a test's code and the import
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if Path(frame.f_code.co_filename).is_relative_to(_TESTS):
            ours.clear()  # the product has called back, as the virtual clock does
        elif module.startswith("layerswarm."):
            ours.append(module)
    return error.name if not ours or any(module.startswith(_MAY_ASK) for module in ours) else None


def _skip(report, path, name):
    report.outcome = "skipped"
    report.longrepr = (str(path), 0, f"Skipped: needs {name}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    name = report.failed and _lacking(report.call.excinfo.value.__cause__)
    if name:
        _skip(report, collector.path, name)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    name = report.failed and call.excinfo and _lacking(call.excinfo.value)
    if name:
        _skip(report, item.path, name)
    return report
