"""The memory in which one layer keeps every stream's cache. WGSL has no pointers, so all of it is bound at once."""

import bisect
from contextlib import suppress

from layerswarm.engine.devices.heap_sizes import grown_bytes
from layerswarm.engine.devices.selection import CardMemoryError
from layerswarm.engine.webgpu.gpu import Gpu
from layerswarm.engine.webgpu.values import Buffer
from layerswarm.model.formats import round_up

CELL_BYTES = 16  # what the kernels' addresses count
_OTHER_BINDINGS = 6  # the most that a kernel has beside the heap
_MAX_BYTES = CELL_BYTES << 31


class FreeList:
    """Hands out the lowest addresses that fit. No block lies across two segments."""

    def __init__(self, segment_bytes: int) -> None:
        self.end = 0  # of the last block
        self._segment_bytes = segment_bytes
        self._gaps: list[tuple[int, int]] = []  # in order, and none touches another or the end

    def take(self, size: int) -> int:
        for index, (start, stop) in enumerate(self._gaps):
            at = self._within_a_segment(start, size)
            if at + size <= stop:
                self._gaps[index : index + 1] = [gap for gap in ((start, at), (at + size, stop)) if gap[0] < gap[1]]
                return at
        at = self._within_a_segment(self.end, size)
        if at > self.end:
            self._gaps.append((self.end, at))
        self.end = at + size
        return at

    def give_back(self, at: int, size: int) -> None:
        start = at
        stop = at + size
        index = bisect.bisect(self._gaps, (start, stop))
        if index < len(self._gaps) and self._gaps[index][0] == stop:
            stop = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        if stop == self.end:
            self.end = start
        else:
            self._gaps.insert(index, (start, stop))

    def _within_a_segment(self, at: int, size: int) -> int:
        return at if at % self._segment_bytes + size <= self._segment_bytes else round_up(at, self._segment_bytes)


class Heap:
    """Blocks of bytes in buffers that each fit a binding. The last buffer grows and shrinks with the blocks."""

    def __init__(self, gpu: Gpu) -> None:
        self.segments: list[Buffer] = []
        self.segment_bytes = gpu.binding_bytes // CELL_BYTES * CELL_BYTES
        self.resizes = 0  # each leaves what was recorded before it with a buffer that is gone
        self._gpu = gpu
        self._free = FreeList(self.segment_bytes)
        self._most_bytes = min(_MAX_BYTES, self.segment_bytes * (gpu.max_bindings - _OTHER_BINDINGS))

    @property
    def size_bytes(self) -> int:
        return sum(segment.size for segment in self.segments)

    def take(self, size: int) -> int:
        """Return a block's address in bytes. It holds whatever it held before."""
        at = self._free.take(size)
        try:
            if size > self.segment_bytes or self._free.end > self._most_bytes:
                raise CardMemoryError("A layer's cache is more than this device binds at once.")
            if self._free.end > self.size_bytes:
                self._resize(self._wanted_bytes())
        except MemoryError:
            self._free.give_back(at, size)
            raise
        return at

    def give_back(self, at: int, size: int) -> None:
        self._free.give_back(at, size)

    def trim(self) -> None:
        """Free the end once a quarter of the memory lies after the last block."""
        wanted = self._wanted_bytes()
        if 4 * wanted <= 3 * self.size_bytes:
            with suppress(MemoryError):  # the smaller buffer stands beside the old one for a moment
                self._resize(wanted)

    def locate(self, address: int) -> tuple[Buffer, int]:
        segment, offset = divmod(address, self.segment_bytes)
        return self.segments[segment], offset

    def _wanted_bytes(self) -> int:
        end = self._free.end
        in_use = round_up(max(end, 1), self.segment_bytes)
        return min(grown_bytes(end), in_use)

    def _resize(self, size_bytes: int) -> None:
        self.resizes += 1
        sizes = [min(self.segment_bytes, size_bytes - at) for at in range(0, size_bytes, self.segment_bytes)]
        while len(self.segments) > len(sizes):
            self.segments.pop().destroy()
        for index, size in enumerate(sizes):
            if index == len(self.segments):
                self.segments.append(self._gpu.allocate(size))
            elif self.segments[index].size != size:
                resized = self._gpu.allocate(size)
                self._gpu.move(self.segments[index], resized)
                self.segments[index] = resized
