"""What a user installs, and the shape of its source."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from collections import Counter
from pathlib import Path

import grimp
import pytest

from layerswarm.client import Swarm
from layerswarm.common.errors import explain_missing_extra
from layerswarm.common.extras import format_advice
from layerswarm.protocol import codec, messages
from support.network.threaded import ThreadedSwarm
from support.swarms import error_of

ROOT = Path(__file__).parents[1]
FOLDERS = sorted(path.parent.name for path in ROOT.glob("*/py.typed"))
SOURCES = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))
BUILD_FILES = ("pyproject.toml", "setup.cfg", "MANIFEST.in", "README.md", "LICENSE")
MAX_MODULES = 15
WITHOUT = """
import os, sys
import asyncio, subprocess  # the standard library picks its own platform's modules
sys.modules.update(dict.fromkeys({modules}))
vars(os).pop("fork", None)
"""
UNIX_ONLY = ["fcntl", "grp", "pwd", "resource", "termios", "readline"]


def run_python(code, *arguments):
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def address(tiny, home):
    with ThreadedSwarm(tiny, home / "cache") as swarm:
        yield swarm.start((0, 6))


def test_no_folder_has_too_many_modules():
    counts = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert not {folder: count for folder, count in counts.items() if count > MAX_MODULES}


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph(*(f"layerswarm.{folder}" for folder in FOLDERS), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert any(imports.values())
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_every_public_class_has_a_docstring():
    lacking = []
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_") and not ast.get_docstring(node):
                lacking.append(f"{path.relative_to(ROOT)}: {node.name}")
    assert not lacking


@pytest.mark.slow
def test_the_wheel_and_the_sdist_hold_every_source_file_and_nothing_else(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, tmp_path)
    for name in ("tests/test_package.py", "build/lib/layerswarm/cli/left_by_an_earlier_install.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    command = [sys.executable, "-m", "build", "--sdist", "--wheel", "--no-isolation"]
    assert b"would be ignored" not in subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == {f"layerswarm/{n}" for n in expected}
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as sdist:
        names = {each.name.partition("/")[2] for each in sdist if each.isfile() and ".egg-info/" not in each.name}
        assert names == {*expected, *BUILD_FILES, "PKG-INFO"}


@pytest.mark.parametrize(
    ("origin", "wanted"),
    [
        ({"url": "file:///clone", "dir_info": {}}, '".[cpu,plot]"'),
        ({"url": "file:///a%20b/layerswarm-1%2B2.whl", "archive_info": {}}, '"./layerswarm-1+2.whl[cpu,plot]"'),
        (
            {"url": "https://example.org/r", "vcs_info": {"vcs": "git", "requested_revision": "v1"}},
            '"layerswarm[cpu,plot] @ git+https://example.org/r@v1"',
        ),
    ],
)
def test_a_missing_extra_is_added_from_where_layerswarm_came(origin, wanted):
    assert format_advice("pip install", ["cpu", "plot"], origin).endswith(f": pip install {wanted}")


@pytest.mark.parametrize(("mark", "tool"), [("uv-receipt.toml", "uv tool install"), ("pipx_metadata.json", "pipx")])
def test_a_tool_with_its_own_environment_is_told_the_extras_to_keep_too(mark, tool, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    for module in ("wgpu", "matplotlib", "torch"):
        monkeypatch.setitem(sys.modules, module, None)
    assert re.search(r'pip install ".*\[plot]', explain_missing_extra("Drawing", "plot"))
    (tmp_path / mark).touch()
    assert re.search(rf": {tool} .*\[cpu,plot]", explain_missing_extra("Drawing", "plot"))


def test_every_package_is_checked_by_mypy_and_import_linter():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    assert tools["mypy"]["packages"] == tools["importlinter"]["root_packages"] == [f"layerswarm.{f}" for f in FOLDERS]


@pytest.mark.slow
def test_the_client_and_help_work_without_the_engine_unix_modules_or_fork():
    start = WITHOUT.format(modules=[*UNIX_ONLY, "torch", "numba", "llvmlite"])
    result = run_python(f"{start}import layerswarm.client\nfrom layerswarm.cli.__main__ import main; main()", "--help")
    assert (result.returncode, "status" in result.stdout) == (0, True), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["sim", "--model"], ["node", "--listen", "127.0.0.1:0"]])
def test_a_command_that_needs_the_engine_says_so_in_one_line(tiny, arguments):
    start = WITHOUT.format(modules=["torch", "numba", "llvmlite"])
    result = run_python(f"{start}from layerswarm.cli.__main__ import main; main()", *arguments, tiny)
    assert result.stderr.strip() == error_of(result)
    assert "[cpu] extra" in result.stderr


@pytest.mark.slow
def test_a_client_at_work_loads_neither_torch_nor_numba(address, tiny):
    code = f"""
import sys
from layerswarm.client import Swarm
with Swarm({str(tiny)!r}, {address!r}) as swarm:
    print(len(list(swarm.generate("a", max_tokens=3, ignore_eos=True))), {{"torch", "numba"}} & set(sys.modules))
"""
    assert run_python(code).stdout == "3 set()\n"


def test_the_product_uses_nothing_that_windows_lacks():
    sources = "".join(path.read_text(encoding="utf-8") for path in SOURCES)
    assert not [word for word in ("fcntl", "os.fork", "add_signal_handler", "signal.SIGKILL") if word in sources]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "output"), [("chat.py", "(layers 0:6)"), ("many_at_once.py", "Honey is made by")])
def test_the_examples_run(address, tiny, name, output):
    command = [sys.executable, "-X", "utf8", ROOT / "examples" / name, tiny, address]
    assert output in subprocess.check_output(command, encoding="utf-8", timeout=120)


@pytest.mark.slow
def test_the_bare_client_gets_the_librarys_tokens(address, tiny):
    said = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "bare_client.py", address, "5", "6"], timeout=120
    )
    with Swarm(tiny, address) as swarm:
        tokens = swarm.generate([5, 6], max_tokens=8, temperature=0, ignore_eos=True)
        assert [int(each) for each in said.split()] == [token.id for token in tokens]


def test_the_manual_names_every_wire_tag_and_every_field():
    page = (ROOT / "docs" / "messages.md").read_text(encoding="utf-8")
    assert not [tag for tag in codec.MESSAGE_TYPES if f"| `{tag}` |" not in page]
    kinds = [kind for kind in vars(messages).values() if isinstance(kind, type) and issubclass(kind, messages.Message)]
    fields = {field for kind in kinds for field in kind.__struct_encode_fields__}
    assert not {field for field in fields if f"`{field}`" not in page}


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_with_too_few_arguments_says_how_to_run_it(example):
    result = subprocess.run([sys.executable, example, "--help"], capture_output=True, text=True, timeout=120)
    assert (result.returncode, f"python examples/{example.name} " in result.stderr.splitlines()[0]) == (1, True)
