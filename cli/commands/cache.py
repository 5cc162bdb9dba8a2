"""`layerswarm cache`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from layerswarm.cli import options
from layerswarm.cli.friends.member import remembered_cache
from layerswarm.common.errors import LocalError, printable
from layerswarm.common.units import format_ranges, format_size
from layerswarm.model.cache import list_cached, remove_cached, remove_spares, resolve_cache
from layerswarm.model.gguf.names import is_gguf_name, model_name

app = typer.Typer(no_args_is_help=True, help="Show and free the disk space that downloaded layers take.")


class _Stored(StrEnum):
    bf16 = "bf16"
    int8 = "int8"
    int4 = "int4"
    float32 = "float32"
    gguf = "gguf"


def _existing_cache(cache: Path | None, home: Path | None) -> Path:
    cache = cache or remembered_cache(home)
    if cache is not None and not cache.is_dir():
        raise LocalError(f"{cache} is not a folder. Give --cache what you gave the node.")
    return resolve_cache(cache, home)


def _is_named(label: str, model: str) -> bool:
    """A model goes by its label, or by what the node was given for it."""
    path = Path(model)
    if path.is_dir():
        return label in (model, path.resolve().name)
    if ":" in label and label.lower() == model.lower():
        return True
    return label == model or (is_gguf_name(model) and label == model_name(path.name))


@app.command("list")
def list_models(as_json: options.Json = False, home: options.Home = None, cache: options.Cache = None) -> None:
    """Show the layers on this machine's disk."""
    folder = _existing_cache(cache, home)
    models = list_cached(folder)
    if as_json:
        rows = [
            {
                "name": m.name,
                "precision": m.precision,
                "layers": m.layers,
                "bytes": m.size_bytes,
                "spare_bytes": m.spare_bytes,
            }
            for m in models
        ]
        print(json.dumps({"folder": str(folder), "models": rows}, indent=2))
        return
    for model in models:
        layers = format_ranges(*model.layers) or "none"
        if model.spare_bytes:
            layers += f" ({format_size(model.spare_bytes)} spare)"
        print(f"{format_size(model.size_bytes):>9}  {model.precision:7}  {printable(model.name)}  layers {layers}")
    print(f"{format_size(sum(model.size_bytes for model in models)):>9}  in all, in {folder}")


@app.command()
def remove(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="A name that `cache list` shows.")] = None,
    precision: Annotated[_Stored | None, typer.Option(help="Only this precision; gguf is a file's own values.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every model.")] = False,
    spare: Annotated[bool, typer.Option("--spare", help="Only what is kept for other members.")] = False,
    home: options.Home = None,
    cache: options.Cache = None,
) -> None:
    """Delete a model's layers. A node fetches them again when it needs them."""
    if (model is None) != everything:
        raise LocalError("Name one model to remove, or give --all. `layerswarm cache list` shows the names.")
    cached = list_cached(_existing_cache(cache, home))
    chosen = [m for m in cached if (not model or _is_named(m.name, model)) and precision in (None, m.precision)]
    if model and not chosen:
        wanted = printable(model) + (f" at {precision}" if precision else "")
        raise LocalError(f"The cache holds no {wanted}. `layerswarm cache list` shows what it holds.")
    for each in chosen:
        if spare:
            remove_spares(each)
        else:
            remove_cached(each)
    print(f"Freed {format_size(sum(each.spare_bytes if spare else each.size_bytes for each in chosen))}.")
