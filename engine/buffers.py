"""Memory that is page-aligned, starts as zeros, and goes back to the system when it is dropped."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray


def allocate(size_bytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY), np.uint8)


def address_of(array: NDArray[Any] | None) -> int:
    return 0 if array is None else int(array.ctypes.data)
