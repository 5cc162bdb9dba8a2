"""`layerswarm fingerprint`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from layerswarm.cli import options
from layerswarm.cli.console import track
from layerswarm.common.errors import LocalError
from layerswarm.model.cache import resolve_cache

log = logging.getLogger(__name__)


def fingerprint(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A model's folder.")], home: options.Home = None
) -> None:
    """Hash a folder's weights once and write a manifest there, so that nodes read only their own layers."""
    from layerswarm.model.checkpoint import open_checkpoint
    from layerswarm.model.sources.folder import Folder

    if not folder.is_dir():
        raise LocalError(f"{folder} is not a folder. Give one that holds a model; those on the hub need no manifest.")
    cache = resolve_cache(None, home)
    checkpoint = open_checkpoint(folder, cache)
    log.info("Wrote %s.", Folder(folder, cache).write_manifest(track))
    found = checkpoint.weights()[0]
    print(f"{found.config}/{found.weights}")
