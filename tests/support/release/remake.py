"""Replaces the golden files with what the release's own code writes. `git status` then shows any difference.

From `tests`: python -m support.release.remake
"""

import shutil
import sys
import tempfile
from pathlib import Path

from support.release.source import GOLDEN, NoHistoryError, release


def main():
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, "written")
        release(Path(scratch)).run("support.release.write", written)
        shutil.rmtree(GOLDEN, ignore_errors=True)
        shutil.copytree(written, GOLDEN)


if __name__ == "__main__":
    try:
        main()
    except NoHistoryError as error:
        sys.exit(str(error))
