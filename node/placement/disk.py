"""Keeping a node away from a layer whose n-gram table its disk cannot hold."""

import shutil
from collections.abc import Collection
from pathlib import Path

from msgspec import structs

from layerswarm.model.cache import list_cached
from layerswarm.model.formats import table_bytes, weight_bytes
from layerswarm.model.spec import ModelSpec
from layerswarm.node.placement.budget import layer_sizes
from layerswarm.protocol.messages import Footprint, Precision
from layerswarm.routing.holding import NEVER_FITS_BYTES


def disk_room(spec: ModelSpec, cache: Path, name: str) -> int | None:
    """Return what is free, and what this model has there already. It matters only for a model with a table."""
    if not any(layer.ngrams for layer in spec.layers):
        return None
    nearest = next(each for each in (cache, *cache.absolute().parents) if each.exists())
    return shutil.disk_usage(nearest).free + sum(each.size_bytes for each in list_cached(cache) if each.name == name)


def layers_beyond_disk(spec: ModelSpec, precision: Precision, memory_bytes: int, disk_bytes: int) -> list[int]:
    """Return those whose table does not fit beside as many weights as the node's memory holds."""
    room_bytes = disk_bytes - min(memory_bytes, weight_bytes(spec, (0, spec.layer_count), precision))
    with_tables = (index for index, layer in enumerate(spec.layers) if layer.ngrams)
    return [index for index in with_tables if table_bytes(spec, (index, index + 1), precision) > room_bytes]


def without_layers(sizes: Footprint, indices: Collection[int]) -> Footprint:
    """Placement knows only memory, so these layers get a size that fits none."""
    by_layer = sizes.by_layer
    if by_layer is None or not indices:
        return sizes
    own = [NEVER_FITS_BYTES if n in indices else by_layer.sizes_bytes[kind] for n, kind in enumerate(by_layer.kinds)]
    return structs.replace(sizes, by_layer=layer_sizes(by_layer.base_bytes, own))
