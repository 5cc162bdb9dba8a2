"""How kernels are compiled, and where the compiled code is kept."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core.registry import cpu_target

F = TypeVar("F", bound=Callable[..., Any])

TARGET = cpu_target.target_context.codegen().magic_tuple()  # triple, CPU name, features
FEATURES = frozenset(name[1:] for name in TARGET[2].split(",") if name.startswith("+"))


def _cache_folder() -> Path:
    # Numba notices a change only in a cached function's own file, so the folder's name covers all that it calls.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(repr((sources, TARGET, numba.__version__)).encode()).hexdigest()[:16]
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("layerswarm", appauthor=False)
    return Path(root) / f"kernels-{digest}"


CACHE_FOLDER = _cache_folder()


def kernel(function: F) -> F:
    """Compile a function that Python calls. It runs without the GIL, and is cached on disk."""
    others, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(CACHE_FOLDER)
    try:
        return cast(F, numba.njit(nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True)(function))
    finally:
        numba.config.CACHE_DIR = others


def routine(function: F) -> F:
    """Compile a function that only kernels call. It may not allocate."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(error_model="numpy", **options)(function))
