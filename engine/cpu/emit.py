"""A small language for writing LLVM code, for what Numba's Python cannot say: vectors, FMA, atomics, raw memory."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

F32 = ir.FloatType()
F64 = ir.DoubleType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)


def vector(element: Any, count: int = 16) -> Any:
    return ir.VectorType(element, count)


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _binary(on_floats: str | None, on_integers: str | None) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operation = on_floats if self.is_float else on_integers
        emit = getattr(self.builder, str(operation))
        return Value(self.builder, emit(self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar or vector. Each operator is one instruction, so floats round exactly where the source says."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw

    __add__ = _binary("fadd", "add")
    __sub__ = _binary("fsub", "sub")
    __mul__ = _binary("fmul", "mul")
    __truediv__ = _binary("fdiv", None)
    __floordiv__ = _binary(None, "sdiv")
    __and__ = _binary(None, "and_")
    __or__ = _binary(None, "or_")
    __xor__ = _binary(None, "xor")
    __lshift__ = _binary(None, "shl")
    __rshift__ = _binary(None, "lshr")

    def __lt__(self, other: Any) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, compare("<", self.raw, self.like(other).raw))

    def __gt__(self, other: Any) -> "Value":
        return self.like(other) < self

    @property
    def is_float(self) -> bool:
        return _element(self.raw.type) in (F32, F64)

    def constant(self, kind: Any, number: float) -> "Value":
        return Value(self.builder, kind([number] * kind.count if isinstance(kind, ir.VectorType) else number))

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else self.constant(self.raw.type, other)

    def _with(self, element: Any) -> Any:
        return vector(element, self.raw.type.count) if isinstance(self.raw.type, ir.VectorType) else element

    def convert(self, operation: str, element: Any) -> "Value":
        """Apply a cast such as `sext`, `sitofp` or `bitcast` to every lane."""
        return Value(self.builder, getattr(self.builder, operation)(self.raw, self._with(element)))

    def reinterpret(self, kind: Any) -> "Value":
        return Value(self.builder, self.builder.bitcast(self.raw, kind))

    def choose(self, if_true: "Value", if_false: Any) -> "Value":
        return Value(self.builder, self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def splat(self, count: int = 16) -> "Value":
        one = self.builder.insert_element(vector(self.raw.type, 1)(None), self.raw, I32(0))
        return Value(self.builder, one).lanes([0] * count)

    def lanes(self, indices: Sequence[int], followed_by: "Value | None" = None) -> "Value":
        mask = vector(I32, len(indices))(list(indices))
        return Value(self.builder, self.builder.shuffle_vector(self.raw, (followed_by or self).raw, mask))

    def call(self, name: str, result: Any, *others: "Value") -> "Value":
        arguments = [self.raw, *(other.raw for other in others)]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self.builder, self.builder.call(function, arguments))

    def fma(self, factor: Any, addend: Any) -> "Value":
        """Return `self * factor + addend`, rounded once."""
        kind = self.raw.type
        suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        return self.call(f"llvm.fma.{suffix}", kind, self.like(factor), self.like(addend))

    # An address is an int64.

    def pointer(self, kind: Any) -> Any:
        return self.builder.inttoptr(self.raw, kind.as_pointer())

    def load(self, kind: Any) -> "Value":
        return Value(self.builder, self.builder.load(self.pointer(kind), align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self.pointer(value.raw.type), align=1)

    def prefetch(self) -> None:
        """Fetch into the second-level cache. The first is too small to hold the next panels beside the present ones."""
        read = self.constant(I32, 0)
        second_level = self.constant(I32, 2)
        is_data = self.constant(I32, 1)
        Value(self.builder, self.pointer(I8)).call("llvm.prefetch.p0", ir.VoidType(), read, second_level, is_data)


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(self._builder, initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


@contextmanager
def loop(count: Value) -> Iterator[Value]:
    """Repeat the block `count` times. LLVM may not unroll it: it would run out of registers."""
    builder = count.builder
    module = count.builder.module
    with cgutils.for_range(builder, count.raw) as state:
        yield Value(builder, state.index)
        last = builder.block
    mark = module.add_metadata([module.get_unique_name("loop")])
    mark.operands = (mark, module.add_metadata(["llvm.loop.unroll.disable"]))  # a loop's mark must name itself first
    last.terminator.set_metadata("llvm.loop", mark)


def cases(selector: Value, options: Sequence[int]) -> Iterator[int]:
    """Emit the body of a `for` over this once per option; the one that equals `selector` runs."""
    builder = selector.builder
    after = builder.append_basic_block()
    switch = builder.switch(selector.raw, after)
    for option in options:
        block = builder.append_basic_block()
        switch.add_case(selector.raw.type(option), block)
        builder.position_at_end(block)
        yield option
        builder.branch(after)
    builder.position_at_end(after)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function from `Value`s to a `Value` into one that kernels can call, with these Numba types."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(*(Value(builder, argument) for argument in arguments))
            return context.get_dummy_value() if result is types.void else value.raw

        def resolve(*_: Any) -> Any:
            return result(*parameters), generate

        own = inspect.signature(emit)
        typing_context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        resolve.__signature__ = own.replace(parameters=[typing_context, *own.parameters.values()])  # type: ignore[attr-defined]
        resolve.__name__ = emit.__name__
        resolve.__qualname__ = emit.__name__
        compiled: Callable[..., Any] = intrinsic(resolve)
        return compiled

    return decorate
