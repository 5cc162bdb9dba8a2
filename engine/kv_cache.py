"""A stream's keys and values, in pages of `PAGE_TOKENS` tokens. Nothing outside the engine looks inside."""

from typing import Any, NamedTuple

import numpy as np

from layerswarm.common.units import Range
from layerswarm.engine.buffers import address_of, allocate
from layerswarm.model.formats import PAGE_TOKENS


class KvCache:
    """It does not know its own length: whoever writes at a position drops all from there on."""

    def __init__(self, layers: Range, layer_token_bytes: int) -> None:
        self.layers = layers
        self.token_bytes = (layers[1] - layers[0]) * layer_token_bytes
        self.pages: list[Any] = []  # of bytes, in the memory and the order that the backend wants
        self.page_addresses = np.zeros(0, np.int64)
        self._borrowed = 0  # this many leading pages belong to another cache too

    def borrow(self, lender: "KvCache", tokens: int) -> None:
        """Begin with the first tokens of a cache that is no longer written."""
        self.pages = lender.pages[: -(-tokens // PAGE_TOKENS)]
        self._borrowed = len(self.pages)

    def open_for_writing(self, position: int, count: int) -> None:
        first, needed = position // PAGE_TOKENS, -(-(position + count) // PAGE_TOKENS)
        if needed == len(self.pages) and first >= self._borrowed:
            return
        pages = self.pages[: first + 1 if position % PAGE_TOKENS else first]
        if first < min(len(pages), self._borrowed):
            pages[first] = self._allocate(PAGE_TOKENS * self.token_bytes)
            pages[first][:] = self.pages[first]
        pages += [self._allocate(PAGE_TOKENS * self.token_bytes) for _ in range(needed - len(pages))]
        self._note_pages(pages)
        self.pages, self._borrowed = pages, min(self._borrowed, first)

    def _allocate(self, size_bytes: int) -> Any:
        return allocate(size_bytes)

    def _note_pages(self, pages: list[Any]) -> None:
        self.page_addresses = np.array([address_of(page) for page in pages], np.int64)


class Extension(NamedTuple):
    """Consecutive tokens that a pass adds to one stream."""

    cache: KvCache
    position: int
    tokens: int
