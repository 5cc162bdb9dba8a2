"""The folder in which a peer keeps its state, and safe ways to write there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from layerswarm.protocol.errors import LocalError, explain_os_error


def resolve_home(home: str | os.PathLike[str] | None) -> Path:
    """Return the state folder, created if need be."""
    chosen = home or os.environ.get("LAYERSWARM_HOME") or platformdirs.user_data_dir("layerswarm", appauthor=False)
    path = Path(os.path.expanduser(chosen))
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LocalError(f"Cannot use {path} for state: {error.strerror}. Choose another with --home.") from None
    return path


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that only its owner can read, and that appears whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with open(descriptor, "wb") as file:
                yield file
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise LocalError(f"Cannot write {path}: {explain_os_error(error)}") from None
