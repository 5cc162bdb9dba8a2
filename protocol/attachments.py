"""What a client uploads to a node beside a session or a task, and what a task gives back.

An attachment is one of these in msgpack, and its key is the SHA-256 of those bytes. docs/messages.md lists the fields.
"""

import math
from typing import Annotated, Self

import numpy as np
from msgspec import Meta, Struct

from layerswarm.common.errors import PeerError, printable
from layerswarm.protocol.messages import MAX_CONTEXT, Count, Dtype, Fault, Layer, Position, Text, TokenId
from layerswarm.protocol.tensors import VALUE_BYTES, Floats, from_bf16, to_bf16

MAX_RANK = 512
MAX_PATCHES = 32  # of one layer
MAX_LOGITS_ROWS = 64  # in one task
NO_TARGET = -1


class FaultError(PeerError):
    """A node cannot take an attachment or do a task. The node raises it, and then the client that is told."""

    def __init__(self, fault: Fault, reason: str) -> None:
        self.fault = fault
        self.reason = printable(reason)[:512]
        super().__init__(self.reason)


class Array(Struct, frozen=True):
    """Values of any shape, little-endian and row by row."""

    dtype: Dtype
    shape: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=3)]
    values: bytes

    def __post_init__(self) -> None:
        if not self.values or len(self.values) != math.prod(self.shape) * VALUE_BYTES[self.dtype]:
            raise ValueError("the array is empty, or its shape disagrees with its bytes")

    @classmethod
    def of(cls, values: Floats, dtype: Dtype = "float32") -> Self:
        stored = to_bf16(values) if dtype == "bf16" else values
        return cls(dtype, values.shape, stored.tobytes())

    @classmethod
    def exactly(cls, values: Floats) -> Self:
        """Take bfloat16 where that loses nothing."""
        is_narrow = not (np.ascontiguousarray(values).view(np.uint32) & 0xFFFF).any()
        return cls.of(values, "bf16" if is_narrow else "float32")

    def floats(self) -> Floats:
        """The result may be read-only."""
        if self.dtype == "bf16":
            return from_bf16(np.frombuffer(self.values, "<u2")).reshape(self.shape)
        return np.frombuffer(self.values, "<f4").reshape(self.shape)


class Patch(Struct, frozen=True):
    """A low-rank update of a matrix: `up @ down` is added to its rows from `first_row` on.

    Like the matrix, it has a copy for each expert or head.
    """

    role: Text
    first_row: Count
    down: Array  # [copies, rank, columns]
    up: Array  # [copies, rows, rank]


class LayerAdapter(Struct, frozen=True, tag="adapter"):
    """One layer's part of an adapter, or the gradients of that part."""

    layer: Layer
    patches: Annotated[tuple[Patch, ...], Meta(min_length=1, max_length=MAX_PATCHES)]


class Embeddings(Struct, frozen=True, tag="embeddings"):
    """Rows that stand in for the embeddings of a stream's first tokens."""

    rows: Array  # [tokens, hidden]


class TaskInput(Struct, frozen=True, omit_defaults=True, tag="input"):
    """The sequences of a task, one after another. They come as ids or as rows, and for n-grams as both."""

    lengths: Annotated[tuple[Position, ...], Meta(min_length=1, max_length=MAX_CONTEXT)]
    ids: Annotated[tuple[TokenId, ...], Meta(max_length=MAX_CONTEXT)] = ()
    rows: Array | None = None  # [tokens, hidden]: embeddings for layer 0, and otherwise activations
    gradient: Array | None = None  # [tokens, hidden], at the output of the task's layers
    # For each position, the token that should follow, or `NO_TARGET`. The last hop then applies the head and the loss.
    targets: Annotated[tuple[Annotated[int, Meta(ge=NO_TARGET, lt=2**31)], ...], Meta(max_length=MAX_CONTEXT)] = ()


class TaskOutput(Struct, frozen=True, omit_defaults=True):
    """What a task gives."""

    rows: Array | None = None  # a row for each token; of a backward pass, the gradient at the input
    loss: float = 0.0  # the cross-entropy, summed over the targets
    adapter: tuple[LayerAdapter, ...] = ()  # gradients, in the order and the shapes of the task's adapter


Attachment = LayerAdapter | Embeddings | TaskInput
