"""The records that Python hands to the kernels. Addresses and strides count bytes."""

import enum

import numpy as np

from layerswarm.model.formats import MAX_BATCH_TOKENS

MAX_ROWS = MAX_BATCH_TOKENS  # tokens in one run of a program


class Op(enum.IntEnum):
    """Which kernel an instruction runs."""

    NORM = enum.auto()
    ADD = enum.auto()
    SETTLE = enum.auto()
    ROTATE = enum.auto()
    ACTIVATE = enum.auto()
    PREPARE = enum.auto()
    MULTIPLY = enum.auto()
    REMEMBER = enum.auto()
    ATTEND = enum.auto()
    CHOOSE = enum.auto()
    SPREAD = enum.auto()
    MIX = enum.auto()


class Curve(enum.IntEnum):
    """The function that `Op.ACTIVATE` applies."""

    SILU = 0
    GELU_TANH = 1
    CLAMPED_SWIGLU = 2
    SOFT_CAP = 3


_INSTRUCTION_FIELDS = (
    *("op", "variant"),  # the variant is a weight format, a curve or a flag
    *("x", "x_stride", "y", "y_stride", "out", "out_stride"),  # two operands and the result, a row for each token
    "width",  # values in a row of the result
    "depth",  # values in a row of the input, or rotated values in a head
    "fanout",  # rows for each token: 1, or the number of chosen experts
    *("weight", "bias"),  # 0 where there is none
    *("heads", "kv_heads", "head_dim", "window"),
    *("state", "layer"),  # which of the node's kinds of state the layer has, and its rank among the layers of that kind
    *("experts", "choices"),  # the number of experts, and the address of a `CHOOSE` result
)
INSTRUCTION = np.dtype([*((name, np.int64) for name in _INSTRUCTION_FIELDS), ("scalar", np.float32)], align=True)

# One token of a run: its position, and the address of its stream's `KvCache.page_table` for each kind of state.
TOKEN = np.dtype([("position", np.int64), ("states", np.int64)])
