"""Raw memory for kernels, which pass addresses as plain integers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types

from layerswarm.engine.cpu.emit import F32, I16, I32, I64, Value, instruction


def _view(element: Any, kind: Any) -> Callable[..., Any]:
    @instruction(types.CPointer(element), types.int64)
    def view(address: Value) -> Value:
        return Value(address.builder, address.pointer(kind))

    return view


floats = _view(types.float32, F32)
int16s = _view(types.int16, I16)
int64s = _view(types.int64, I64)


@instruction(types.int64, types.int64)
def count_up(address: Value) -> Value:
    """Add one to a counter that threads share, and return its value before."""
    return Value(address.builder, address.builder.atomic_rmw("add", address.pointer(I64), I64(1), "acq_rel"))


@instruction(types.int64, types.int64)
def read_counter(address: Value) -> Value:
    return Value(address.builder, address.builder.load_atomic(address.pointer(I64), "acquire", 8))


@instruction(types.void, types.int64)
def call_function(address: Value) -> None:
    """Call a C function that takes nothing."""
    address.builder.call(address.pointer(ir.FunctionType(I32, [])), [])
