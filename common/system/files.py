"""Who can read a file, replacing one that is open, and the paths that Windows does not take."""

import errno
import os
import secrets
import sys
import time
from pathlib import Path
from typing import IO, Any

from layerswarm.common.system import windows

_MAX_PATH = 259
_ROOM = 130  # for what layerswarm keeps below one folder
_VERBATIM = "\\\\?\\"
_REPLACE_PAUSES_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5) if sys.platform == "win32" else ()


def is_device_name(path: str | os.PathLike[str]) -> bool:
    """Windows takes names such as `NUL` and `COM1` for devices, in any folder."""
    return sys.platform == "win32" and os.path.abspath(path).startswith("\\\\.\\")


def create_private(path: Path) -> int:
    """Return a descriptor for writing a new file that only this user can read, whoever can read its folder."""
    if is_device_name(path):
        raise OSError(errno.EINVAL, "That is the name of a device", str(path))
    if sys.platform == "win32":
        return windows.create_private_file(str(path))
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def create_draft(path: Path, *, is_private: bool = True) -> tuple[int, Path]:
    """Create a hidden file beside this one. On Windows, `tempfile` would try for hours in a read-only folder."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    if is_private:
        return create_private(draft), draft
    return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), draft


def flush_to_disk(file: IO[Any]) -> None:
    """Some file systems, such as a virtual machine's shared folders, have no way to do that."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def replace_file(draft: Path, path: Path) -> None:
    """Windows refuses while either file is open elsewhere, as it is for a moment in a reader or a virus scanner."""
    for pause_s in _REPLACE_PAUSES_S:
        try:
            os.replace(draft, path)
            return
        except PermissionError:
            time.sleep(pause_s)
    os.replace(draft, path)


def verbatim(absolute: str) -> str:
    """Return a Windows path in the form that has no limit on its length."""
    if absolute.startswith(_VERBATIM):
        return absolute
    return f"{_VERBATIM}UNC{absolute[1:]}" if absolute.startswith("\\\\") else _VERBATIM + absolute


def with_room(folder: Path) -> Path:
    """Return the same folder, named so that the paths below it may be longer than Windows' usual 260 characters."""
    if sys.platform == "win32" and len(os.path.abspath(folder)) + _ROOM > _MAX_PATH:
        return Path(verbatim(os.path.abspath(folder)))
    return folder
