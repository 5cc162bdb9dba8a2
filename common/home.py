"""The folder in which a peer keeps its state, and safe ways to write there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from layerswarm.common.errors import LocalError, explain_os_error, printable
from layerswarm.common.system.files import create_draft, flush_to_disk, replace_file, with_room


def resolve_home(home: str | os.PathLike[str] | None) -> Path:
    """Return the state folder, created if need be."""
    chosen = home or os.environ.get("LAYERSWARM_HOME")
    if chosen:
        return make_folder(chosen, "state", "Choose another with --home or LAYERSWARM_HOME.")
    origin = "XDG_DATA_HOME" if os.environ.get("XDG_DATA_HOME") else "HOME"
    try:
        usual = platformdirs.user_data_dir("layerswarm", appauthor=False)
    except (RuntimeError, OSError):
        usual = "~"
    if usual.startswith("~"):
        raise LocalError("This user has no home folder. Set HOME, or choose a folder for state with --home.")
    return make_folder(usual, "state", f"Mend {origin}, or choose another folder with --home.")


def make_folder(chosen: str | os.PathLike[str], purpose: str, advice: str) -> Path:
    """Return a folder that the user named, created if need be. Its path holds if the working directory changes."""
    if not isinstance(chosen, str | os.PathLike):
        raise LocalError(f"The folder for {purpose} must be a path, not {type(chosen).__name__}.")
    path = Path(os.path.expanduser(chosen))
    try:
        path = with_room(path.absolute())
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        reason = "It is not a folder."
    except OSError as error:
        reason = explain_os_error(error)
    except ValueError:
        reason = "No path may have such characters here."
    else:
        return path
    raise LocalError(f"Cannot use {printable(str(path))} for {purpose}: {reason} {advice}")


@contextmanager
def replacing(path: Path, *, is_private: bool = True, is_durable: bool = False) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all. Only its owner can read a private one.

    With `is_durable`, not even a power cut leaves half of it. That waits for the disk, so it is for the files that
    cannot be made again.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = create_draft(path, is_private=is_private)
        try:
            with open(descriptor, "wb") as file:
                yield file
                if is_durable:
                    flush_to_disk(file)
            replace_file(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise LocalError(f"Cannot write {path}: {explain_os_error(error)}") from None
