"""`layerswarm secret`."""

import logging
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

log = logging.getLogger(__name__)


def secret(file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to create.")]) -> None:
    """Make the key of a private swarm. Only those who hold a copy of the file can join."""
    from layerswarm.protocol.identity.secret import write_new_secret

    write_new_secret(Path(os.path.expanduser(file)))
    log.info(
        "Wrote %s. Send a copy to each member, privately, and add this to every command: --secret-file %s",
        file,
        shlex.quote(str(file)),
    )
