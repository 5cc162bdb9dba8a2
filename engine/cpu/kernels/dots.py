"""Integer dot products. They are exact, so a CPU's own instructions and the portable form agree."""

from typing import Any

from layerswarm.engine.cpu.emit import I16, I32, Value, vector
from layerswarm.engine.cpu.jit import FEATURES


def _native(one: Value, other: Value, element: Any, avx512: str, avx2: str) -> Value | None:
    count = one.raw.type.count
    if "avx512bw" in FEATURES:
        return one.call(avx512, vector(element, count // 2), other)
    if "avx2" not in FEATURES:
        return None
    half_type = vector(element, count // 4)
    low_lanes = range(count // 2)
    high_lanes = range(count // 2, count)
    low = one.lanes(low_lanes).call(avx2, half_type, other.lanes(low_lanes))
    high = one.lanes(high_lanes).call(avx2, half_type, other.lanes(high_lanes))
    return low.lanes(range(count // 2), high)


def _add_neighbours(products: Value) -> Value:
    count = products.raw.type.count
    return products.lanes(range(0, count, 2)) + products.lanes(range(1, count, 2))


def dot_words(one: Value, other: Value) -> Value:
    """32 int16 times 32 int16, neighbours added: 16 int32."""
    native = _native(one, other, I32, "llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx2.pmadd.wd")
    return native or _add_neighbours(one.convert("sext", I32) * other.convert("sext", I32))


def dot_bytes(unsigned: Value, signed: Value) -> Value:
    """64 uint8 times 64 int8, neighbours added: 32 int16. The caller keeps them from overflowing."""
    native = _native(unsigned, signed, I16, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx2.pmadd.ub.sw")
    return native or _add_neighbours(unsigned.convert("zext", I16) * signed.convert("sext", I16))
