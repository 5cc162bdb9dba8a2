"""Folders, variables and standard streams as users' machines have them. Each works, or is named in one error."""

import json
import os
import subprocess
import sys

import pytest

from layerswarm.client import LocalError, Swarm
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.cache import list_cached
from layerswarm.model.checkpoint import open_checkpoint
from support import checkpoints
from support.network.threaded import ThreadedSwarm
from support.swarms import COMMAND, call_command, error_of, run_command
from support.systems import needs_linux, needs_unix

LINKS = needs_unix("symbolic links")
NAMES = needs_linux("file names of any bytes")
SHELL = needs_unix("shell")


@pytest.fixture(scope="module")
def address(tiny, home):
    with ThreadedSwarm(tiny, home / "cache") as swarm:
        yield swarm.start((0, 6))


def run_in_shell(script, *arguments, **options):
    command = ["sh", "-c", script, "sh", *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=240, **options)


def run_python(code, **settings):
    command = [sys.executable, "-P", "-c", code]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | settings, timeout=240)


@pytest.mark.slow
def test_a_node_serves_despite_numba_settings_that_are_meant_for_other_programs(tiny, local):
    settings = {"NUMBA_DISABLE_JIT": "1", "NUMBA_NUM_THREADS": "0", "NUMBA_DEBUG_CACHE": "1"}
    with Swarm(tiny, local.start((0, 6), settings).address) as swarm:
        assert len(list(swarm.generate("a", max_tokens=2, ignore_eos=True))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("NUMBA_DISABLE_JIT", "1"), ("NUMBA_NUM_THREADS", "0")])
def test_the_library_names_a_numba_setting_that_it_cannot_work_with(name, value):
    last_line = run_python("import layerswarm.client.decoding.draft_model", **{name: value}).stderr.splitlines()[-1]
    assert last_line.startswith("layerswarm.common.errors.LocalError")
    assert name in last_line


@pytest.mark.slow
def test_kernels_run_without_a_folder_to_keep_them_in(tmp_path):
    (tmp_path / "file").touch()
    code = "import numpy; from layerswarm.engine.weights.packing import pack; pack(numpy.ones((1, 1), 'f'), 'int4')"
    result = run_python(code, NUMBA_CACHE_DIR=str(tmp_path / "file"), NUMBA_CACHE_LOCATOR_CLASSES="Unknown")
    assert result.returncode == 0
    assert "Set NUMBA_CACHE_DIR to a folder that can be written" in result.stderr


@pytest.mark.parametrize("option", ["home", "cache"])
@pytest.mark.parametrize(
    "name",
    ["file", "file/below", pytest.param("loop", marks=LINKS), "x" * 300, "nul\0", pytest.param("a\ud800", marks=NAMES)],
    ids=len,
)
def test_a_folder_that_cannot_be_made_is_named_with_its_option(tiny, address, tmp_path, option, name):
    (tmp_path / "file").touch()
    if name == "loop":
        (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(LocalError, match=f"Cannot use .* with --{option} or LAYERSWARM_{option.upper()}"):
        Swarm(tiny, address, **{option: tmp_path / name})


@LINKS
@pytest.mark.parametrize(("name", "option"), [("cache", "--cache"), ("identities/client.lock", "--home")])
def test_a_loop_of_links_inside_the_state_folder_is_named(tiny, address, tmp_path, name, option):
    (tmp_path / "identities").mkdir()
    (tmp_path / name).symlink_to(tmp_path / name)
    with pytest.raises(LocalError, match=f"{name}.* {option}"):
        Swarm(tiny, address, home=tmp_path)


@needs_linux("XDG folders")
@pytest.mark.parametrize("name", ["XDG_DATA_HOME", "HOME"])
def test_a_usual_folder_that_cannot_be_made_is_traced_to_its_variable(tiny, address, tmp_path, monkeypatch, name):
    (tmp_path / "file").touch()
    monkeypatch.delenv("LAYERSWARM_HOME")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv(name, str(tmp_path / "file"))
    with pytest.raises(LocalError, match=f"Mend {name},"):
        Swarm(tiny, address)


@needs_unix("list of users")
def test_a_user_without_a_home_folder_is_told_so(tiny, address, tmp_path, monkeypatch):
    for name in ("LAYERSWARM_HOME", "XDG_DATA_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LocalError, match="no home folder"):
        Swarm(tiny, address)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@needs_unix("working directory, which can be deleted")
def test_a_deleted_working_directory_matters_only_to_relative_paths(tiny, address, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    Swarm(tiny, address).close()
    with pytest.raises(LocalError, match="The working directory has been deleted"):
        Swarm(tiny, address, home="state")
    assert "The working directory has been deleted" in error_of(run_command("fingerprint", "."))


@NAMES
def test_folders_whose_names_are_not_utf_8_hold_a_model_and_its_layers(tiny, tmp_path):
    folder = checkpoints.copy_of(tiny, tmp_path / os.fsdecode(b"caf\xe9"))
    cache = tmp_path / os.fsdecode(b"Zo\xeb")
    Loader(open_checkpoint(folder, cache), "bf16", cache).prepare((1, 2))
    (cached,) = list_cached(cache)
    assert (cached.name[:3], cached.layers) == ("caf", [(1, 2)])


def test_a_cache_that_cannot_hold_layers_is_named_by_the_loader(tiny, tmp_path):
    (tmp_path / "hashes").touch()
    with pytest.raises(LocalError, match=r"hashes.* --cache"):
        Loader(open_checkpoint(tiny, tmp_path), "bf16", tmp_path)


@pytest.mark.slow
@SHELL
def test_a_command_works_with_all_its_standard_streams_closed(tiny, address):
    assert run_in_shell('"$@" <&- >&- 2>&-', "chat", "--model", tiny, "--join", address).returncode == 0


@pytest.mark.slow
@SHELL
@pytest.mark.parametrize("redirection", ["2>&-", pytest.param("2>/dev/full", marks=needs_linux("/dev/full"))])
def test_a_log_that_cannot_be_written_neither_ends_a_command_nor_reaches_its_output(address, redirection):
    result = run_in_shell(f'"$@" {redirection}', "--verbose", "status", "--json", "--join", address)
    assert result.returncode == 0
    assert json.loads(result.stdout)["models"]


@pytest.mark.slow
@SHELL
def test_input_that_is_not_text_is_refused(tiny, address):
    script = r"""printf 'caf\351\n' | PYTHONIOENCODING=utf-8:strict "$@" """
    assert "not valid Unicode" in error_of(run_in_shell(script, "chat", "--model", tiny, "--join", address))


@pytest.mark.parametrize(
    ("name", "value"), [("LAYERSWARM_SEED", "x"), ("LAYERSWARM_AUDIT", "5"), ("LAYERSWARM_SECRET_FILE", "old.key")]
)
def test_a_bad_value_is_traced_to_its_variable(tiny, address, name, value):
    result = call_command("chat", "Hi", "--model", tiny, "--join", address, env={name: value})
    assert error_of(result)
    assert name in result.stderr


def test_a_variable_that_a_flag_overrides_is_not_blamed():
    assert "'--seed'" in error_of(call_command("chat", "--seed=x", env={"LAYERSWARM_SEED": "1"}))


@pytest.mark.slow
def test_a_command_works_although_the_tls_key_log_cannot_be_written(address, tmp_path):
    result = run_command("status", "--join", address, env={"SSLKEYLOGFILE": str(tmp_path)})
    assert result.returncode == 0
    assert "SSLKEYLOGFILE is ignored" in result.stderr
