"""A GGUF file may hold a delta net's value heads in another order than the model on which an adapter was trained."""

import numpy as np
from numpy.typing import NDArray

from layerswarm.model.spec import DeltaNet
from layerswarm.protocol.tensors import Floats


def _tiled(net: DeltaNet, head_size: int) -> NDArray[np.intp]:
    """Return where each of the file's values stands in transformers, which groups the value heads by key head."""
    return np.arange(net.value_heads * head_size).reshape(net.key_heads, -1, head_size).swapaxes(0, 1).ravel()


def reorder(
    net: DeltaNet | None, role: str, first_row: int, down: Floats, up: Floats, *, back: bool = False
) -> tuple[Floats, Floats]:
    """Take a patch's factors from transformers' order to the engine's, or `back`."""
    if net is None or not net.tiled_heads or not role.startswith("delta_"):
        return down, up
    order = _tiled(net, 1 if role == "delta_gates" else net.value_dim)
    if back:
        order = np.argsort(order)
    if role == "delta_out":
        return down.take(order, axis=2), up
    keys = 2 * net.key_heads * net.key_dim if role == "delta_in" else 0  # with the queries; two runs of heads follow
    rows = np.concatenate([np.arange(keys), keys + order, keys + len(order) + order])
    return down, up.take(rows[first_row : first_row + up.shape[1]] - first_row, axis=1)
