"""What both torch backends need of a device: its memory, cache pages on it, and weights brought there in pieces."""

import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from layerswarm.common.units import Range
from layerswarm.engine.buffers import release
from layerswarm.engine.devices.selection import CardMemoryError
from layerswarm.engine.kv_cache import KvCache, new_states
from layerswarm.engine.layer_state import Page
from layerswarm.engine.weights.packing import GROUPS, Matrix
from layerswarm.engine.weights.units import Weights
from layerswarm.model.formats import BLOCK, LANES, round_up
from layerswarm.model.layout import layer_unit

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module="layerswarm")  # weights are only read


def can_expand_segments(system: str, release: str) -> bool:
    """Without that setting, pages of a few megabytes each waste up to half of a card. Under WSL it crashes CUDA."""
    return system == "linux" and "microsoft" not in release.lower()


if can_expand_segments(sys.platform, platform.release()) and "PYTORCH_ALLOC_CONF" not in os.environ:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

M = TypeVar("M")
_SLAB_VALUES = 1 << 23
_FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def has_cuda() -> bool:
    return bool(torch.version.cuda)


def free_bytes(device: str) -> int | None:
    """Return a card's free memory, or None if it shares the machine's."""
    if not device.startswith("cuda"):
        return None
    return int(torch.cuda.mem_get_info(device)[0])


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Running out of its memory raises `CardMemoryError`, and out of main memory a plain `MemoryError`."""
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):
            raise MemoryError("main memory is full") from None
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        raise CardMemoryError(f"{device} is out of memory") from None


def is_spoilt(device: str) -> bool:
    """After some faults, such as an illegal address, every CUDA call fails until the process ends."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return not isinstance(error, torch.OutOfMemoryError)
    return False


def give_back_memory(device: str) -> None:
    kind = device.partition(":")[0]
    if kind in ("cuda", "mps"):
        with suppress(RuntimeError):  # a card that has faulted
            getattr(torch, kind).empty_cache()


class DeviceMemory:
    """Pages and page tables on a device. A page is [layers, keys and values, tokens, KV heads, padded head size]."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, size_bytes: int) -> Page:
        with computing_on(self._device):
            return torch.zeros(size_bytes, dtype=torch.uint8, device=self._device)

    def page_table(self, pages: Sequence[Page | None]) -> tuple[object, int]:
        addresses = [0 if page is None else page.data_ptr() for page in pages]
        with computing_on(self._device):
            table = torch.tensor(addresses, dtype=torch.int64, device=self._device)
        return table, table.data_ptr()


class DeviceCache(KvCache):
    """A stream's cache in `DeviceMemory`."""

    def __init__(self, weights: Weights, layers: Range, device: torch.device) -> None:
        super().__init__(layers, new_states(weights.spec, layers, weights.precision, DeviceMemory(device)))


def panel_slabs(matrix: Matrix, device: torch.device) -> Iterator[tuple[int, slice, Tensor]]:
    """Yield the copy, the rows, and their packed bytes on the device."""
    rows = round_up(matrix.rows, BLOCK)
    columns = round_up(matrix.columns, BLOCK)
    step = max(1, _SLAB_VALUES // columns // BLOCK) * BLOCK
    for copy, packed in enumerate(matrix.packed):
        for first in range(0, rows, step):
            end = min(rows, first + step)
            panel_bytes = len(packed) // (rows // LANES)
            panels = packed[first // LANES * panel_bytes : end // LANES * panel_bytes]
            yield copy, slice(first, end), torch.from_numpy(panels).to(device)
            release(packed)


def slabs(matrix: Matrix, device: torch.device) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """Yield the copy, the rows, and their codes and int16 headers [rows, groups], row by row and on the device.

    With four bits, byte j of each 64 columns holds column j in its low half and column j + 32 in its high half.
    """
    for copy, rows, slab in panel_slabs(matrix, device):
        yield copy, rows, *by_rows(slab, matrix, rows.stop - rows.start)


def by_rows(slab: Tensor, matrix: Matrix, rows: int) -> tuple[Tensor, Tensor]:
    if matrix.format == "float32":
        return slab.view(torch.float32).view(rows, -1), slab.new_zeros(rows, 0, dtype=torch.int16)
    size, run, scaled = GROUPS[matrix.format]
    groups = slab.view(rows // LANES, -1, LANES * (size + 2 * scaled))  # [panels, groups, bytes]
    runs = torch.unflatten(groups[..., : LANES * size], -1, (-1, LANES, run))
    codes = runs.permute(0, 3, 1, 2, 4).reshape(rows, -1, size)
    if matrix.format in _FLOAT_TYPES:
        return codes.flatten(1).view(_FLOAT_TYPES[matrix.format]), slab.new_zeros(rows, 0, dtype=torch.int16)
    headers = groups[..., LANES * size :].contiguous().view(torch.int16).transpose(1, 2).reshape(rows, -1)
    if matrix.format == "int8":
        return codes.flatten(1).view(torch.int8), headers
    words = codes.reshape(rows, -1, 4 if matrix.format == "int4" else 1)
    levels = torch.stack([words & 15, words >> 4], 2).reshape(rows, -1, 2, 32)
    return (levels[:, :, 0] | levels[:, :, 1] << 4).flatten(1), headers


def gather(
    matrix: Matrix, device: torch.device, arrange: Callable[[Tensor], Tensor] = lambda rows: rows
) -> tuple[Tensor, Tensor]:
    """Return all codes and headers, as [copies, rows, ...]. `arrange` may reorder within a slab."""
    arranged = (
        (copy, rows, [arrange(piece) if piece.numel() else piece for piece in pieces])
        for copy, rows, *pieces in slabs(matrix, device)
    )
    codes, headers = join_slabs(matrix, arranged)
    return codes, headers


def join_slabs(matrix: Matrix, parts: Iterable[tuple[int, slice, Sequence[Tensor]]]) -> list[Tensor]:
    """Put each slab's tensors into their places in tensors [copies, rows, ...] of the whole matrix."""
    shape = len(matrix.packed), round_up(matrix.rows, BLOCK)
    whole: list[Tensor] = []
    for copy, rows, pieces in parts:
        count = rows.stop - rows.start
        whole = whole or [piece.new_empty(*shape, piece.numel() // count) for piece in pieces]
        for target, piece in zip(whole, pieces, strict=True):
            target[copy, rows] = piece.reshape(count, target.shape[2])
    return whole


class Resident(Generic[M]):
    """A node's weights on a device. The embedding stays on disk, unless it is the head too."""

    def __init__(
        self, weights: Weights, device: torch.device, bring: Callable[[Matrix], M], *, has_low_bits: bool = False
    ) -> None:
        self.has_low_bits = has_low_bits  # torch's own narrow products and attention are in use
        self.device = device  # which keeps every `id` below in use
        self._weights = weights
        self._vectors: dict[int, tuple[NDArray[Any], Tensor]] = {}
        units = [layer_unit(index) for index in range(*weights.layers)]
        if "head" in weights.units:
            units += ["head", "embedding"] if weights.spec.tied_head else ["head"]
        self._matrices = {id(each): bring(each) for unit in units for each in weights.units[unit].matrices.values()}

    def matrix(self, matrix: Matrix) -> M:
        return self._matrices[id(matrix)]

    def vector(self, values: NDArray[Any]) -> Tensor:
        if id(values) not in self._vectors:
            self._vectors[id(values)] = values, torch.from_numpy(values.copy()).to(self.device)
        return self._vectors[id(values)][1]
