"""The linear modules of a layer under transformers' names, and the rows of the engine's matrices that each one has."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from layerswarm.model.layout import Part, Piece, layer_unit, parts_of
from layerswarm.model.spec import ModelSpec

_LAYER = re.compile(r"^\w+\.\d+\.")
_SUFFIX = re.compile(r"(\.weight|_blocks)$")


class Run(NamedTuple):
    """Some of a module's outputs, and where the engine has them."""

    role: str
    copies: int  # of the matrix
    copy: int
    first_row: int
    rows: int
    outputs: slice
    is_transposed: bool  # as the keys of latent attention are: the module's outputs are the matrix's columns


@dataclass
class Target:
    """A module, or a parameter that stacks all experts, to which an adapter can add an update."""

    inputs: int
    outputs: int
    experts: int  # 0 unless it stacks them
    runs: list[Run] = field(default_factory=list)


def module_name(name: str) -> str:
    """Return the one spelling of a name within a layer. transformers 5 renamed Mixtral's block."""
    return name.replace("block_sparse_moe.", "mlp.")


def targets_of(spec: ModelSpec, index: int) -> dict[str, Target]:
    """Return a layer's targets by their names within it, such as `self_attn.q_proj`."""
    targets: dict[str, Target] = {}
    for part in parts_of(replace(spec, gguf=None), layer_unit(index)):
        if part.kind == "matrix":
            _add_part(targets, part)
    return targets


def _add_part(targets: dict[str, Target], part: Part) -> None:
    for copy, pieces in enumerate(part.copies):
        first_row = 0
        for piece in pieces:
            for stored in filter(None, (piece, piece.otherwise)):
                name = module_name(_SUFFIX.sub("", _LAYER.sub("", stored.tensor)))
                targets.setdefault(name, _new_target(part, stored)).runs.extend(_runs(part, stored, copy, first_row))
            first_row += piece.rows


def _new_target(part: Part, piece: Piece) -> Target:
    if piece.transposed_rows:
        return Target(part.rows, piece.shape[0], 0)
    experts = 0 if piece.index is None else piece.shape[0]
    outputs = piece.shape[-1] if piece.transposed else piece.shape[1 if experts else 0]
    return Target(part.columns, outputs, experts)


def _runs(part: Part, piece: Piece, copy: int, first_row: int) -> Iterator[Run]:
    start = piece.first_row
    stop = start + (piece.transposed_rows or piece.rows)
    ways = 2 if piece.interleaved else 1
    rows = piece.rows // ways
    for way in range(ways):
        outputs = slice(start + way, stop, ways)
        yield Run(part.role, len(part.copies), copy, first_row + way * rows, rows, outputs, bool(piece.transposed_rows))
