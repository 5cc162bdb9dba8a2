"""Weights for a model from a seed, so that a check needs no download."""

import math
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from layerswarm.engine.weights.block_formats import BLOCK_FORMATS, SUPER_BLOCK, BlockFormat, Blocks, pack_blocks
from layerswarm.engine.weights.packing import Bytes, Matrix, pack
from layerswarm.engine.weights.units import Unit, Weights
from layerswarm.model.formats import BLOCK, Format, format_for, round_up
from layerswarm.model.layout import Part, parts_of, units_for
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import Precision
from layerswarm.protocol.tensors import Floats


def generate_weights(spec: ModelSpec, precision: Precision, formats: Sequence[Format] = ()) -> Weights:
    """Return a whole model. Its layers' matrices take these block formats in turn, if any are given."""
    rng = np.random.default_rng(0)
    layers = (0, spec.layer_count)
    turns = cycle(formats)
    units = {}
    for name in units_for(spec, layers):
        unit = Unit({}, {})
        for part in parts_of(spec, name):
            if part.kind == "vector":
                unit.vectors[part.role] = generate_vector(rng, part)
                continue
            format = next(turns) if formats and name.startswith("layer") else format_for(part, precision)
            packed = np.stack([generate_matrix(rng, part.rows, part.columns, format) for _ in part.copies])
            unit.matrices[part.role] = Matrix(format, part.rows, part.columns, packed)
        units[name] = unit
    return Weights(spec, layers, precision, units)


def generate_vector(rng: np.random.Generator, part: Part) -> Floats:
    """Gains lie near 1, and biases near 0. A recurrent state decays slowly, so that it matters."""
    values = rng.uniform(0.7, 1.3, (len(part.copies), round_up(part.rows, BLOCK)))
    if part.role.endswith("bias"):
        values -= 1
    elif part.role == "decay_rate":
        values *= -0.05
    return values.astype(np.float32)[:, : part.rows]


def generate_matrix(rng: np.random.Generator, rows: int, columns: int, format: Format) -> Bytes:
    spread = 1 / math.sqrt(columns)
    if format in BLOCK_FORMATS:
        return pack_blocks(_blocks(rng, rows, columns, BLOCK_FORMATS[format], spread), BLOCK_FORMATS[format])
    if format == "mxfp4":
        groups = rng.integers(0, 256, (rows, columns // 32, 17), np.uint8)
        groups[..., 16] = 127 + round(math.log2(spread / 3))
        return pack(groups, format)
    return pack(rng.standard_normal((rows, columns), np.float32) * np.float32(spread), format)


def _blocks(rng: np.random.Generator, rows: int, columns: int, layout: BlockFormat, spread: float) -> Blocks:
    levels = np.array(layout.levels, np.float64)
    codes = rng.integers(0, len(levels), (rows, columns), np.uint8)
    steps = rng.integers(8, 16, (rows, columns // layout.group), np.uint8)
    unit = spread / (12 * levels.std() * layout.factor)
    factors = [unit, -unit * levels.mean()] if layout.has_minimum else [unit]  # the minimum centres the weights
    if layout.is_nested:
        fields = [steps * np.uint8(0x11)] if layout.header == "nibbles" else [steps] * layout.fields
        return Blocks(codes, fields, [np.full((rows, columns // SUPER_BLOCK), each, np.float16) for each in factors])
    if layout.header == "bf16":
        return Blocks(codes, [((steps * unit).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)])
    return Blocks(codes, [(steps * each).astype(np.float16) for each in factors])
