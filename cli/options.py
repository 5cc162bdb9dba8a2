"""Options that several commands share. Each can also be set as LAYERSWARM_<OPTION>."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from layerswarm.cli.console import show_logs


def option(flag: str, help: str, metavar: str | None = None, **settings: Any) -> Any:
    variable = "LAYERSWARM_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, help=help, metavar=metavar, envvar=variable, show_envvar=False, **settings)


def expand_home(path: Path | None) -> Path | None:
    """A shell leaves `~` as it is after `=` and in a variable, and those of Windows do so everywhere."""
    return None if path is None else Path(os.path.expanduser(path))


# The library's defaults, which `--help` must show without importing it. A test compares them.
DEFAULT_AUDIT = 0.05
DEFAULT_MAX_STREAMS = 128


class PrecisionName(StrEnum):
    """The values of `--precision` and `--min-precision`."""

    bf16 = "bf16"
    int8 = "int8"
    int4 = "int4"
    float32 = "float32"


class WireName(StrEnum):
    """The values of `--wire`."""

    bf16 = "bf16"
    int8 = "int8"


Join = Annotated[
    list[str] | None,
    option("--join", "Any node (default: the saved swarm, or else this network). May be repeated.", "HOST:PORT"),
]
Model = Annotated[str | None, option("--model", "A hub name or a folder (default: the swarm's).", "MODEL")]
Home = Annotated[Path | None, option("--home", "The folder for the saved swarm, identities and layers.", "DIR")]
Cache = Annotated[
    Path | None, option("--cache", "The folder for downloaded layers, if not in --home.", "DIR", callback=expand_home)
]
SecretFile = Annotated[Path | None, option("--secret-file", "A private swarm's key, from `layerswarm secret`.", "FILE")]
Announce = Annotated[str | None, option("--announce", "The address that others dial, or a wss:// URL.", "HOST:PORT")]
Draft = Annotated[str, option("--draft", "What drafts tokens ahead: ngram, none, or a small model.", "MODEL")]
Wire = Annotated[WireName, option("--wire", "int8 halves what hops send, and changes results a little.")]
Wait = Annotated[float, option("--wait", "How long to wait for missing layers.", "SECONDS")]
MinPrecision = Annotated[PrecisionName | None, option("--min-precision", "Use no node below this.")]
Trust = Annotated[list[str] | None, option("--trust", "Use only this node. May be repeated.", "PEERID")]
Audit = Annotated[
    float,
    option("--audit", "The share of answers that other nodes check, and so see too. 1 checks every token.", "0..1"),
]
Verbose = Annotated[bool, option("--verbose", "Log in detail.", callback=lambda asked: asked and show_logs(True))]
Json = Annotated[bool, option("--json", "Print one JSON object.")]
Precision = Annotated[PrecisionName, option("--precision", "How weights are held. Lower is smaller and faster.")]
Threads = Annotated[
    int | None, option("--threads", "Threads that compute (default: one per performance core).", "N", min=1, max=512)
]
Temperature = Annotated[float, option("--temperature", "0 always takes the likeliest token.", "T")]
Seed = Annotated[int | None, option("--seed", "The same seed gives the same answer.", "N")]


def read_draft(draft: str) -> str | None:
    named = draft.strip().lower()
    if named in ("none", "off", ""):
        return None
    return "ngram" if named == "ngram" else draft


def default_threads() -> int:
    from layerswarm.common.resources import usable_cores

    return usable_cores()
