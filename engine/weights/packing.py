"""Matrices into and out of the formats that the kernels read. docs/engine.md describes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerswarm.engine.cpu.kernels.quantize import quantize_int4
from layerswarm.model.formats import BLOCK, LANES, SLICE_BYTES, Format, round_up
from layerswarm.protocol.tensors import Floats, from_bf16, to_bf16

Bytes = NDArray[np.uint8]

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# By format: a row's bytes in one group, how many of them lie together, and whether two bytes of scale follow.
GROUPS = {"bf16": (128, 4, False), "int8": (64, 2, True), "int4": (16, 4, True), "mxfp4": (16, 4, True)}


@dataclass(frozen=True)
class Matrix:
    """A weight matrix in a packed format. With experts, it has one copy for each."""

    format: Format
    rows: int  # outputs
    columns: int  # inputs
    packed: Bytes  # [copies, bytes]

    def unpack(self, rows: NDArray[np.intp] | slice = slice(None), copy: int = 0) -> Floats:
        """Return some rows, or all, as the float32 values that the packed ones stand for."""
        padded = round_up(self.columns, BLOCK)
        if self.format == "float32":
            plain: Floats = self.packed[copy].view(np.float32).reshape(-1, padded)[: self.rows, : self.columns]
            return plain[rows]
        indices = np.arange(*rows.indices(self.rows)) if isinstance(rows, slice) else rows
        panel, lane = np.divmod(indices, LANES)
        size, run, scaled = GROUPS[self.format]
        groups = self.packed[copy].reshape(-1, padded // BLOCK * SLICE_BYTES[self.format])
        group_bytes = size + 2 if scaled else size
        groups = groups.reshape(len(groups), -1, LANES * group_bytes)  # [panels, groups, bytes]
        runs = groups[..., : LANES * size].view(f"<u{run}").reshape(*groups.shape[:2], -1, LANES)
        codes = np.ascontiguousarray(runs[panel, :, :, lane]).view(np.uint8)  # [rows, groups, size]
        if self.format == "bf16":
            values = from_bf16(codes.view("<u2"))
        else:
            headers = groups[..., LANES * size :].view("<u2")[panel, :, lane][..., None]
            values = _decode(self.format, codes, headers)
        return values.reshape(len(panel), padded)[:, : self.columns]


def _decode(format: Format, codes: Bytes, headers: NDArray[np.uint16]) -> Floats:
    if format == "int8":
        return codes.view(np.int8) * from_bf16(headers)
    if format == "mxfp4":
        return FP4[np.stack([codes & 15, codes >> 4], -1)].reshape(*codes.shape[:2], 32) * from_bf16(headers)
    words = codes.reshape(*codes.shape[:2], 4, 1, 4)
    levels = np.concatenate([words & 15, words >> 4], -2).reshape(*codes.shape[:2], 32)
    scales = (((headers.astype(np.uint32) & 0xFFC0) << 12) + (103 << 23)).view(np.float32)
    values: Floats = (levels - (headers & 63).astype(np.float32) * np.float32(0.25)) * scales
    return values


def pack(rows: NDArray[Any], format: Format, importance: Floats | None = None) -> Bytes:
    """Pack rows, padded with zeros to whole blocks. `importance` says how much an error in each column costs."""
    if format == "mxfp4":  # [rows, groups, 17]
        rows = np.pad(rows, ((0, -len(rows) % BLOCK), (0, rows.shape[1] % 2), (0, 0)))
        return _interleave(format, rows[..., :16], rows[..., 16].astype(np.uint16) << 7)
    rows = np.ascontiguousarray(np.pad(rows, [(0, -size % BLOCK) for size in rows.shape]))
    if format == "float32":
        return rows.view(np.uint8).ravel()
    groups = rows.reshape(len(rows), -1, BLOCK)
    if format == "bf16":
        return _interleave(format, to_bf16(groups).view(np.uint8), None)
    if format == "int8":
        exact = np.maximum(np.abs(groups).max(-1), np.float32(1e-30)) / np.float32(127)
        scales = ((exact.view(np.uint32) + 0xFFFF) >> 16).astype(np.uint16)  # rounded up, so that nothing clips
        codes = np.rint(groups / from_bf16(scales)[..., None]).astype(np.int8)
        return _interleave(format, codes.view(np.uint8), scales)
    costs = np.ones(rows.shape[1], np.float32)
    if importance is not None:
        costs = np.pad(importance, (0, len(costs) - len(importance)), constant_values=1e-6)
    return np.concatenate([_pack_int4(rows[first : first + BLOCK], costs) for first in range(0, len(rows), BLOCK)])


def _pack_int4(block: Floats, importance: Floats) -> Bytes:
    groups = np.ascontiguousarray(block.T).reshape(-1, 32, BLOCK)
    levels = np.empty(groups.shape, np.uint8)
    headers = np.empty((len(groups), BLOCK), np.uint16)
    quantize_int4(groups, importance.reshape(-1, 32), levels, headers)
    halves = levels.reshape(-1, 4, 2, 4, BLOCK)
    codes = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(-1, 16, BLOCK)
    return _interleave("int4", codes.transpose(2, 0, 1), headers.T)


def _interleave(format: Format, codes: NDArray[Any], headers: NDArray[Any] | None) -> Bytes:
    """Lay `codes` [rows, groups, bytes] and `headers` [rows, groups] out in panels."""
    panels = len(codes) // LANES
    groups = codes.shape[1]
    runs = np.ascontiguousarray(codes).view(f"<u{GROUPS[format][1]}").reshape(panels, LANES, groups, -1)
    fields: list[NDArray[Any]] = [runs.transpose(0, 2, 3, 1)]
    if headers is not None:
        fields.append(headers.reshape(panels, LANES, groups).transpose(0, 2, 1))
    laid = [np.ascontiguousarray(field).view(np.uint8).reshape(panels, groups, -1) for field in fields]
    return np.concatenate(laid, -1).ravel()
