"""A node's weights in memory."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from layerswarm.common.units import Range
from layerswarm.engine.operations import RoutedExperts
from layerswarm.engine.weights.packing import Bytes, Matrix
from layerswarm.engine.weights.tables import Table
from layerswarm.model.formats import format_for, part_bytes, unit_bytes
from layerswarm.model.layout import layer_unit, parts_of, table_units
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import Precision
from layerswarm.protocol.tensors import Floats


@dataclass(frozen=True)
class Unit:
    """The weights of one layer, or of the embedding, the positions or the head, as views of their packed bytes."""

    matrices: dict[str, Matrix]  # by role
    vectors: dict[str, Floats]  # [copies, size]; in memory, each copy is padded to a whole block
    host_experts: RoutedExperts | None = None  # takes the place of the routed experts' weights
    table: Table | None = None  # of a layer with n-grams; it stays on disk

    @classmethod
    def over(cls, packed: Bytes, spec: ModelSpec, name: str, precision: Precision) -> "Unit":
        """Lay a unit's parts over its bytes, where they follow each other without gaps."""
        unit = cls({}, {})
        begin = 0
        for part in parts_of(spec, name):
            copies = packed[begin : begin + part_bytes(part, precision)].reshape(len(part.copies), -1)
            begin += copies.size
            if part.kind == "vector":
                unit.vectors[part.role] = copies.view(np.float32)[:, : part.rows]
            else:
                unit.matrices[part.role] = Matrix(format_for(part, precision), part.rows, part.columns, copies)
        return unit


@dataclass(frozen=True)
class Weights:
    """The units that a range of layers needs, by name, at one precision."""

    spec: ModelSpec
    layers: Range
    precision: Precision
    units: dict[str, Unit]
    files: Mapping[str, Path] = field(default_factory=dict)  # of the stored units, for another process to map

    def with_tables(self) -> "Weights":
        """Open the n-gram table of each layer that has one, from its shards among `files`."""
        units = dict(self.units)
        for index in range(*self.layers):
            shards = table_units(self.spec, (index, index + 1))
            if shards:
                (first,) = parts_of(self.spec, shards[0])
                table = Table([self.files[name].open("rb", buffering=0) for name in shards], first, self.precision)
                units[layer_unit(index)] = dataclasses.replace(units[layer_unit(index)], table=table)
        return dataclasses.replace(self, units=units)


def made_up_layer(spec: ModelSpec, precision: Precision, index: int | None = None) -> Weights:
    """Return a layer, by default of the commonest kind, without the head. Its bytes are small numbers in every format.

    It has only as many experts as a token chooses, since all of them could take more memory than the machine has.
    """
    kinds = [(layer.state_kind, layer.experts) for layer in spec.layers]
    counts = Counter(kinds)
    if index is None:
        index = max(range(spec.layer_count), key=lambda each: (counts[kinds[each]], each))
    layer = replace(spec.layers[index], ngrams=None)
    if layer.indexer:  # with the choice of its own that a range begins with
        layer = replace(layer, indexer=replace(layer.indexer, is_shared=False))
    if layer.experts:
        layer = replace(layer, experts=replace(layer.experts, count=layer.experts.chosen, groups=1, chosen_groups=1))
    spec = replace(spec, layers=(*spec.layers[:index], *[layer] * (spec.layer_count - index)))
    packed = np.full(unit_bytes(spec, layer_unit(index), precision), 0x30, np.uint8)
    unit = Unit.over(packed, spec, layer_unit(index), precision)
    return Weights(spec, (index, index + 1), precision, {layer_unit(index): unit})
