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
    folder: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model's folder or GGUF file.", callback=options.expand_home)
    ],
    home: options.Home = None,
) -> None:
    """Hash a model's weights once and write a manifest beside them, so that nodes read only their own layers."""
    from layerswarm.model.checkpoint import open_checkpoint
    from layerswarm.model.gguf.source import GgufSource
    from layerswarm.model.sources.folder import Folder

    if not folder.exists():
        raise LocalError(
            f"{folder} is not a folder or a GGUF file. Give one that holds a model; those on the hub need no manifest."
        )
    checkpoint = open_checkpoint(folder, resolve_cache(None, home))
    on_disk = checkpoint.source.files if isinstance(checkpoint.source, GgufSource) else checkpoint.source
    assert isinstance(on_disk, Folder)
    log.info("Wrote %s.", on_disk.write_manifest(track))
    found = checkpoint.weights()[0]
    print(f"{found.config}/{found.weights}")
