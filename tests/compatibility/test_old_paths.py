"""Every module of the release still imports, with every name that it defined."""

import ast
import importlib
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

from layerswarm.common.moved import MOVED
from layerswarm.node.p2p import limiter

ROOT = Path(__file__).parents[2]
LINES = (Path(__file__).parent / "released_names.txt").read_text().splitlines()
RELEASED = {module: names.split() for module, _, names in (line.partition(":") for line in LINES)}


def run_python(code):
    return subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=120)


@pytest.fixture(autouse=True)
def old_paths_are_wanted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def test_every_released_name_imports_from_its_released_module():
    lost = []
    for module, names in RELEASED.items():
        if module.startswith("engine.cuda.") and importlib.util.find_spec("triton") is None:
            continue
        imported = importlib.import_module(f"layerswarm.{module}")
        lost += [f"{module}:{name}" for name in names if not hasattr(imported, name)]
    assert not lost


def test_the_table_lists_only_what_was_released():
    for old in MOVED:
        module, _, name = old.partition(":")
        assert not name or name in RELEASED[module]
        assert module in RELEASED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("node.warden import Warden", "node.p2p.limiter import Limiter", "node.warden is now layerswarm.node.p2p.lim"),
        ("protocol.identity import Identity", "protocol.identity.keys import Identity", "identity.Identity is now"),
    ],
)
def test_an_old_import_gives_the_same_object_and_warns_at_the_callers_line(old, new, said):
    result = run_python(f"from layerswarm.{old} as old\nfrom layerswarm.{new} as new\nassert old is new")
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith("<string>:1: DeprecationWarning: ")
    assert said in result.stderr


def test_setting_a_name_by_its_old_path_changes_the_new_module():
    before = limiter.Limiter
    with mock.patch("layerswarm.node.warden.Warden", "replaced"):
        assert limiter.Limiter == "replaced"
    assert limiter.Limiter is before


@pytest.mark.parametrize(("module", "name"), [("node.warden", "Warden"), ("protocol.identity", "Identity")])
def test_a_star_import_gives_the_old_names(module, name):
    names = {}
    exec(f"from layerswarm.{module} import *", names)
    assert isinstance(names[name], type)


def test_a_moved_module_is_still_an_attribute_of_its_package():
    result = run_python("import layerswarm.client; print(layerswarm.client.connection.Connection.__module__)")
    assert result.stderr.startswith("<string>:1: DeprecationWarning: layerswarm.client.connection is now ")
    assert result.stdout == "layerswarm.client.discovery.connection\n"


def test_what_never_existed_is_still_an_import_error():
    for statement in ("import layerswarm.node.nothing", "from layerswarm.node.warden import Nothing"):
        with pytest.raises(ImportError):
            exec(statement)


def test_the_source_uses_no_old_path():
    used = set()
    for package in (marker.parent for marker in ROOT.glob("*/py.typed")):
        for path in package.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom):
                    module = node.module.removeprefix("layerswarm.")
                    used |= {module, *(f"{module}{sign}{each.name}" for each in node.names for sign in ".:")}
    assert not used & MOVED.keys()
