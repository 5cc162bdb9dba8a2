"""The release's source, taken from git, and child processes that run it or today's."""

import io
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

COMMIT = "ec8cd4655500602a0ca14dc947812ae4dd0895eb"
PACKAGES = ("cli", "client", "dht", "engine", "gateway", "model", "node", "protocol", "routing", "sim_net")
TESTS = Path(__file__).parents[2]
INPUTS = TESTS / "compatibility" / "inputs"
GOLDEN = TESTS / "compatibility" / "golden" / COMMIT[:7]


class NoHistoryError(Exception):
    """This copy of the project has no git history that reaches the release."""


@dataclass(frozen=True)
class Source:
    """One copy of layerswarm for child processes to run."""

    package: Path  # the folder that its modules must come from
    environment: dict[str, str]

    def launcher(self, module):
        """Return what follows `python -m`, to run a module once the child has checked whose code it imports."""
        return ["support.release.launch", str(self.package), module]

    def command(self, module, *arguments):
        return [sys.executable, "-P", "-m", *self.launcher(module), *map(str, arguments)]

    def run(self, module, *arguments):
        """Return the output of a module that must succeed."""
        result = subprocess.run(
            self.command(module, *arguments),
            env=os.environ | self.environment,
            capture_output=True,
            encoding="utf-8",
            timeout=280,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout


def _environment(*import_paths):
    return {"PYTHONPATH": os.pathsep.join(map(str, import_paths)), "PYTHONUTF8": "1"}


def today():
    """Return the copy that this process imports."""
    import layerswarm.protocol

    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return Source(Path(layerswarm.protocol.__file__).parents[1], _environment(*inherited, TESTS))


def release(parent):
    """Return the release, unpacked under `parent` unless it is there already. Its compiled kernels go there too."""
    _check_history()
    folder = parent / COMMIT[:7]
    package = folder / "layerswarm"
    # A regular package hides the namespace package of the same name, to which an installed copy would add modules.
    marker = package / "__init__.py"
    with FileLock(folder.with_suffix(".lock")):
        if not marker.exists():
            with tarfile.open(fileobj=io.BytesIO(_git("archive", COMMIT, *PACKAGES))) as archive:
                archive.extractall(package, filter="data")
            marker.touch()
    return Source(package, _environment(folder, TESTS) | {"NUMBA_CACHE_DIR": str(folder / "kernels")})


def released_file(path):
    return _git("show", f"{COMMIT}:{path}")


def _git(*arguments):
    command = ["git", "-c", "core.autocrlf=false", *arguments]
    return subprocess.run(command, cwd=TESTS.parent, capture_output=True, check=True).stdout


def _check_history():
    try:
        _git("cat-file", "-e", COMMIT + "^{commit}")
    except FileNotFoundError:
        raise NoHistoryError("The release's source comes from git, which is not installed.") from None
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()
        raise NoHistoryError(
            f"The release's source is commit {COMMIT[:7]}, which git does not find here ({said}). "
            "Use a whole clone, or run `git fetch --unshallow`."
        ) from None
