"""The header of a safetensors file: which bytes hold which tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from layerswarm.common.errors import LocalError, printable
from layerswarm.protocol.messages import Count

MAX_HEADER_BYTES = 25_000_000
# The types that weights and their scales may have.
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1}


class DamagedFileError(LocalError):
    """A weight file is cut short, or its header does not describe it."""

    def __init__(self, file: object, problem: str) -> None:
        super().__init__(f"{file} is damaged: {problem}. Copy or download it again.")
        self.problem = problem


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


@dataclass(frozen=True, slots=True)
class Span:
    """Where one tensor's bytes lie, and how to read them."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    begin: int  # counted from the start of the file
    end: int


def refuse_lfs_pointer(file: str, start: bytes) -> None:
    """`start` is a weight file's first eight bytes."""
    if start == b"version ":
        raise LocalError(f"{file} is only a Git LFS pointer. Run `git lfs pull` in its folder.")


def read_header(file: str, size: int, read: Callable[[int, int], bytes]) -> dict[str, Span]:
    """Return each tensor's span. `read(begin, end)` gives bytes of the file, which is `size` bytes long."""
    start = read(0, min(size, 8))
    data_begin = 8 + int.from_bytes(start, "little")
    refuse_lfs_pointer(file, start)
    if not 8 < data_begin <= min(size, MAX_HEADER_BYTES):
        raise DamagedFileError(file, "it does not begin with a safetensors header")
    try:
        entries = msgspec.json.decode(read(8, data_begin), type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        parsed = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in entries.items()}
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise DamagedFileError(file, "its header is not valid") from None
    spans = {}
    covered = data_begin
    for name, entry in sorted(parsed.items(), key=lambda item: item[1].data_offsets):
        begin = data_begin + entry.data_offsets[0]
        end = data_begin + entry.data_offsets[1]
        expected = math.prod(entry.shape) * ITEM_BYTES[entry.dtype] if entry.dtype in ITEM_BYTES else end - begin
        if begin != covered or end < begin or end - begin != expected:
            raise DamagedFileError(file, f"the bytes of {printable(name)} do not fit its shape")
        spans[name] = Span(file, entry.dtype, entry.shape, begin, end)
        covered = end
    if covered != size:
        raise DamagedFileError(file, f"it has {size:,} bytes, but its header describes {covered:,}")
    return spans
