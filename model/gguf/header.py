"""The header of a GGUF file: its metadata, and which bytes hold which tensor."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from layerswarm.common.errors import LocalError, printable
from layerswarm.model.block_types import TYPES_BY_ID
from layerswarm.model.sources.safetensors import DamagedFileError, Span, refuse_lfs_pointer

# The largest real headers have 16 MB, 100 keys, 2,000 tensors and 520,000 items in an array.
MAX_HEADER_BYTES = 64_000_000
MAX_KEYS = 2048
MAX_TENSORS = 65_536
MAX_ITEMS = 1_500_000
MAX_NAME_BYTES = 1024
MAX_LIST_ITEMS = 1024  # a longer array stays a `LongArray`, as do all of the tokenizer's

_MAX_DIMENSIONS = 4
_MIN_READ_BYTES = 4 << 10
_GROWTH = 1.05  # later tokens and merges are longer than earlier ones
_MIN_TENSOR_BYTES = 40  # of an entry with one dimension and a short name
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class LongArray(Sequence[Any]):
    """An array, such as a vocabulary, that stays as the file's bytes until its items are asked for."""

    item_type: int
    length: int
    content: bytes = field(repr=False)

    @property
    def has_strings(self) -> bool:
        return self.item_type == _STRING

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        """Decode the items without keeping them."""
        if self.has_strings:
            return _decode_strings(self.content)
        numbers: list[Any] = np.frombuffer(self.content, "<" + _NUMBERS[self.item_type]).tolist()
        return iter(numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    @cached_property
    def _items(self) -> list[Any]:
        return list(self)


def _decode_strings(content: bytes) -> Iterator[str]:
    unpack = _LENGTH.unpack_from
    size = len(content)
    end = 0
    while end < size:
        begin = end + 8
        end = begin + unpack(content, end)[0]
        yield content[begin:end].decode("utf-8", "replace")


@dataclass(frozen=True)
class Header:
    """What a GGUF file says before its weights. That of a split model has the tensors of all its files."""

    metadata: dict[str, Any]  # each a number, a bool, a string, a list of these, or a `LongArray`
    tensors: dict[str, Span]  # with ggml's name for the type, and the shape in NumPy's order
    length: int  # in bytes


def read_header(file: str, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Parse a header. `read(begin, end)` gives bytes of the file, which is `size` bytes long.

    A header does not state its length. It is read in order, in a few calls, which go a little past its end.
    """
    cursor = _Cursor(file, size, read)
    _check_signature(cursor)
    tensor_count = cursor.count("tensors", MAX_TENSORS)
    key_count = cursor.count("keys", MAX_KEYS)
    cursor.trailing_bytes = tensor_count * _MIN_TENSOR_BYTES
    metadata = {}
    for _ in range(key_count):
        key = cursor.name()
        if key in metadata:
            raise DamagedFileError(file, f"it has the key {printable(key, 80)} twice")
        value = _read_value(cursor, cursor.number("I"))
        is_short = isinstance(value, LongArray) and len(value) <= MAX_LIST_ITEMS and not key.startswith("tokenizer.")
        metadata[key] = list(value) if is_short else value
    spans = {}
    for index in range(tensor_count):
        cursor.trailing_bytes = (tensor_count - index - 1) * _MIN_TENSOR_BYTES
        name = cursor.name()
        if name in spans:
            raise DamagedFileError(file, f"it has the tensor {printable(name, 80)} twice")
        spans[name] = _read_span(cursor, name)
    return Header(metadata, _place(cursor, spans, metadata.get("general.alignment", 32)), cursor.position)


def read_kept_header(file: str, size: int, content: bytes) -> Header:
    """Parse a header from its own bytes alone. The parser reads past their end, and looks at nothing there."""
    return read_header(file, size, lambda begin, end: content[begin:end].ljust(end - begin, b"\0"))


class _Cursor:
    """Reads a header's fields in order, and fetches its bytes ahead of them."""

    def __init__(self, file: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.file = file
        self.size = size
        self.position = 0
        self.trailing_bytes = 0  # that are known to follow the field being read
        self._read = read
        self._held = bytearray()

    def _hold(self, end: int, likely_end: int = 0) -> None:
        held = len(self._held)
        if end <= held:
            return
        if end > self.size:
            raise DamagedFileError(self.file, "it ends inside its header")
        if end > MAX_HEADER_BYTES:
            raise DamagedFileError(self.file, f"its header claims more than {MAX_HEADER_BYTES:,} bytes")
        wanted = max(end, likely_end) + self.trailing_bytes + _MIN_READ_BYTES
        self._held += self._read(held, min(wanted, self.size, MAX_HEADER_BYTES))

    def take(self, length: int) -> bytes:
        begin = self.position
        self._hold(begin + length)
        self.position += length
        with memoryview(self._held) as view:
            return view[begin : self.position].tobytes()

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise DamagedFileError(self.file, f"its header claims {count:,} {what}, and {limit:,} is the most")
        return count

    def name(self) -> str:
        return self.take(self.count("bytes in a name", MAX_NAME_BYTES)).decode(errors="replace")

    def take_strings(self, count: int) -> bytes:
        """Take strings with their lengths. Those seen so far tell how much to fetch for the rest."""
        held = self._held
        unpack = _LENGTH.unpack_from
        end = self.position
        for seen in range(count):
            try:
                end += unpack(held, end)[0] + 8
            except (struct.error, OverflowError):  # quicker than looking ahead for each string
                is_sampled = seen > count / 8  # Gemma's first merges are its longest
                mean_bytes = min((end - self.position) / seen, 32) if is_sampled else 8
                self._hold(end + 8, end + int((count - seen) * mean_bytes * _GROWTH))
                end += unpack(held, end)[0] + 8
        return self.take(end - self.position)


def _check_signature(cursor: _Cursor) -> None:
    file = cursor.file
    start = cursor.take(min(cursor.size, 8))
    refuse_lfs_pointer(file, start)
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise LocalError(f"{file} is in the GGML format that came before GGUF. Download a GGUF file of the model.")
    if start and not b"GGUF".startswith(start[:4]):
        raise LocalError(f"{file} is not a GGUF file: it begins with {start!r}. Copy or download it again.")
    if len(start) < 8:
        raise DamagedFileError(file, f"it has {len(start)} bytes, too few for a GGUF header")
    version = int.from_bytes(start[4:], "little")
    if int.from_bytes(start[4:], "big") in (1, 2, 3):
        raise LocalError(f"{file} is a big-endian GGUF file. Use the ordinary, little-endian one.")
    if version not in (2, 3):
        advice = "Download a newer file of the model." if version < 2 else "Upgrade layerswarm."
        raise LocalError(f"{file} has GGUF version {version}, and layerswarm reads versions 2 and 3. {advice}")


def _read_value(cursor: _Cursor, value_type: int) -> Any:
    if value_type in _NUMBERS:
        return cursor.number(_NUMBERS[value_type])
    if value_type == _STRING:
        return cursor.take(cursor.number("Q")).decode(errors="replace")
    if value_type != _ARRAY:
        raise DamagedFileError(cursor.file, f"its header has a value of the unknown type {value_type}")
    item_type = cursor.number("I")
    count = cursor.count("items in an array", MAX_ITEMS)
    if item_type == _STRING:
        content = cursor.take_strings(count)
    elif item_type in _NUMBERS:
        content = cursor.take(count * struct.calcsize("<" + _NUMBERS[item_type]))
    else:
        raise DamagedFileError(cursor.file, f"its header has an array of type {item_type}, not of numbers or strings")
    return LongArray(item_type, count, content)


def _read_span(cursor: _Cursor, name: str) -> Span:
    """The span counts from the start of the weights, which is not known yet."""
    rank = cursor.count("dimensions of a tensor", _MAX_DIMENSIONS, "I")
    shape = struct.unpack(f"<{rank}Q", cursor.take(8 * rank))[::-1] or (1,)
    type_id = cursor.number("I")
    begin = cursor.number("Q")
    block = TYPES_BY_ID.get(type_id)
    if block is None:
        raise LocalError(
            f"{cursor.file} stores {printable(name, 80)} in ggml type {type_id}, which layerswarm does not know. "
            "Forks of llama.cpp have types of their own. Use another quantization, such as Q4_K_M."
        )
    if 0 in shape or shape[-1] % block.values:
        raise DamagedFileError(cursor.file, f"the rows of {printable(name, 80)} are not whole blocks of {block.name}")
    return Span(cursor.file, block.name, shape, begin, begin + math.prod(shape) // block.values * block.bytes)


def _place(cursor: _Cursor, spans: dict[str, Span], alignment: object) -> dict[str, Span]:
    """Count the spans from the start of the file, and check that it holds each one apart from the others."""
    file = cursor.file
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise DamagedFileError(file, "its general.alignment is not a power of two")
    start = -(-cursor.position // alignment) * alignment  # rounded up
    placed = {}
    covered = 0
    for name, span in sorted(spans.items(), key=lambda item: item[1].begin):
        if span.begin < covered or span.begin % alignment:
            raise DamagedFileError(file, f"the bytes of {printable(name, 80)} are not where a tensor can lie")
        placed[name] = Span(file, span.dtype, span.shape, start + span.begin, start + span.end)
        covered = span.end
    if spans and start + covered > cursor.size:
        raise DamagedFileError(file, f"it has {cursor.size:,} bytes, but its header describes {start + covered:,}")
    return placed
