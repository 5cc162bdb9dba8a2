"""A checkpoint's tensors, wherever they lie: found, checked, fetched if need be, and read."""

import logging
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.progress import Advance
from layerswarm.common.stopping import check_stop, run_together
from layerswarm.model.layout import Part, Piece
from layerswarm.model.sources.folder import read_range
from layerswarm.model.sources.safetensors import ITEM_BYTES, DamagedFileError, Span, read_header
from layerswarm.model.sources.source import INDEX_FILE, Source, WeightFile, explain_missing, read_json
from layerswarm.protocol.tensors import from_bf16

log = logging.getLogger(__name__)

PARALLEL_FETCHES = 4
MAX_FETCH_BYTES = 32 << 20
MIN_FETCH_BYTES = 1 << 20
_HEAD = "lm_head.weight"
_PREFIX = re.compile(r"^(?:model\.|language_model\.|transformer\.)+")


@dataclass(frozen=True, slots=True)
class Fetch:
    """A byte range of a weight file, which is downloaded in one request."""

    file: str
    begin: int
    end: int


def plan_fetches(spans: Iterable[Span]) -> list[Fetch]:
    """Merge neighbouring spans, then cut the runs so that several can be fetched at once."""
    runs: list[Fetch] = []
    for span in sorted(set(spans), key=lambda each: (each.file, each.begin)):
        if runs and (runs[-1].file, runs[-1].end) == (span.file, span.begin):
            runs[-1] = replace(runs[-1], end=span.end)
        else:
            runs.append(Fetch(span.file, span.begin, span.end))
    total = sum(run.end - run.begin for run in runs)
    share = -(-total // PARALLEL_FETCHES)  # rounded up
    step = min(MAX_FETCH_BYTES, max(MIN_FETCH_BYTES, share))
    fetches = []
    for run in runs:
        for begin in range(run.begin, run.end, step):
            fetches.append(Fetch(run.file, begin, min(run.end, begin + step)))
    return fetches


class Tensors:
    """Reads only the headers of the files that hold `parts`, and refuses tensors that the config did not promise."""

    def __init__(
        self,
        source: Source,
        files: Iterable[WeightFile],
        parts: Sequence[Part],
        stop: threading.Event,
        *,
        tied_head: bool,
    ) -> None:
        self._source = source
        self._stop = stop
        self._files = {file.name: file for file in files}
        pieces = [piece for part in parts for copy in part.copies for piece in copy]
        names = {name for piece in pieces for name in (piece.tensor, piece.scales) if name}
        tied = next((part for part in parts if tied_head and part.role == "embedding"), None)
        holders = set(self._files)
        index = read_json(source, INDEX_FILE) if len(holders) > 1 else None
        if index is not None:
            if tied:
                names.add(_HEAD)
            holders = {file for name, file in index["weight_map"].items() if _PREFIX.sub("", name) in names}
        headers: dict[str, dict[str, Span]] = {name: {} for name in sorted(holders)}

        def read(name: str) -> None:
            headers[name] = self._header(name)

        run_together([partial(read, name) for name in headers], PARALLEL_FETCHES, stop)
        self._spans = {_PREFIX.sub("", name): span for header in headers.values() for name, span in header.items()}
        for piece in pieces:
            self._check(piece.tensor, piece.shape, ["U8"] if piece.scales else ["BF16", "F16", "F32"])
            if piece.scales:
                self._check(piece.scales, piece.shape[:-1], ["U8"])
        if tied is not None:
            self._check_tied(tied)

    def _header(self, name: str) -> dict[str, Span]:
        file = self._files[name]
        if file.path is not None:
            try:
                header = read_header(str(file.path), file.path.stat().st_size, partial(read_range, file.path))
                return {tensor: replace(span, file=name) for tensor, span in header.items()}
            except DamagedFileError as error:
                if file.url is None:
                    raise
                log.warning("%s is damaged: %s. Fetching what is needed of it again.", file.path, error.problem)
                file = replace(file, path=None)
                self._files[name] = file
        if file.url is None:
            raise LocalError(explain_missing(self._source, name))
        return read_header(name, file.size, partial(self._read, name))

    def _read(self, name: str, begin: int, end: int) -> bytes:
        file = self._files[name]
        if file.path is not None:
            return read_range(file.path, begin, end)
        from layerswarm.model.sources.download import fetch_bytes

        return fetch_bytes(file, self._stop, begin, end)

    def _check_tied(self, embedding: Part) -> None:
        """Refuse a checkpoint that is said to use its embedding as its head, but has another head."""
        own = self._spans[embedding.copies[0][0].tensor]
        head = self._spans.get(_HEAD)
        if head is not None and (head.dtype, head.shape) == (own.dtype, own.shape):
            first, second = (self._read(s.file, s.begin, min(s.end, s.begin + 8192)) for s in (own, head))
            if first != second:
                raise LocalError(
                    f"{self._source.location} has an {_HEAD} of its own, but its config.json ties the head to the "
                    "embedding. Set tie_word_embeddings to false there."
                )

    def _check(self, name: str, shape: tuple[int, ...], dtypes: list[str]) -> None:
        where = self._source.location
        span = self._spans.get(name)
        if span is None:
            raise LocalError(f"{where} has no tensor {name}, which its config.json calls for.")
        if span.dtype not in dtypes:
            raise LocalError(f"{where} stores {name} as {printable(span.dtype)}. Use the unquantized model.")
        if span.shape != shape:
            raise LocalError(f"{where} has {name} in shape {list(span.shape)}, but config.json implies {list(shape)}.")

    def spans(self, parts: Iterable[Part]) -> set[Span]:
        pieces = (piece for part in parts for copy in part.copies for piece in copy)
        return {self._spans[name] for piece in pieces for name in (piece.tensor, piece.scales) if name}

    def fetches(self, parts: Iterable[Part]) -> list[Fetch]:
        return plan_fetches(span for span in self.spans(parts) if self._files[span.file].path is None)

    def fetch(self, parts: Iterable[Part], folder: Path, advance: Advance) -> "Reader":
        """Bring to `folder` what this machine lacks of the parts, going on from what already lies there."""
        places = {f: folder / f"{f.file}.{f.begin}-{f.end}" for f in self.fetches(parts)}
        if places:
            from layerswarm.model.sources.download import fetch_into

            jobs = [
                partial(fetch_into, path, self._files[f.file], f.begin, f.end, advance, self._stop)
                for f, path in places.items()
            ]
            run_together(jobs, PARALLEL_FETCHES, self._stop)
        check_stop(self._stop)
        local = {Fetch(f.name, 0, f.size): f.path for f in self._files.values() if f.path is not None}
        return Reader(self._spans, places | local)


class Reader:
    """Reads tensors whose bytes are all on this machine, in whole files or in fetched ranges."""

    def __init__(self, spans: dict[str, Span], places: dict[Fetch, Path]) -> None:
        self._spans = spans
        self._places = sorted(places.items(), key=lambda place: place[0].begin)

    def slabs(self, piece: Piece, slab_rows: int) -> Iterator[NDArray[Any]]:
        """Yield a piece's rows, a few at a time: float32 values, or for MXFP4 [rows, groups, 17] bytes, scale last."""
        whole = piece.transposed or piece.interleaved
        for first in range(0, piece.rows, piece.rows if whole else slab_rows):
            if piece.transposed:
                rows = self._rows(piece.tensor, piece.index, 0, piece.shape[-2]).T
            else:
                last = piece.rows if whole else min(piece.rows, first + slab_rows)
                rows = self._rows(piece.tensor, piece.index, first, last)
                if piece.scales:
                    rows = np.concatenate([rows, self._rows(piece.scales, piece.index, first, last)[..., None]], -1)
            halves = (rows[0::2], rows[1::2]) if piece.interleaved else (rows,)
            for half in halves:
                for row in range(0, len(half), slab_rows):
                    yield _widen(half[row : row + slab_rows])

    def _rows(self, name: str, index: int | None, first: int, last: int) -> NDArray[Any]:
        span = self._spans[name]
        count, *row_shape = span.shape if index is None else span.shape[1:]
        row_bytes = int(np.prod(row_shape)) * ITEM_BYTES[span.dtype]
        begin = span.begin + ((index or 0) * count + first) * row_bytes
        end = begin + (last - first) * row_bytes
        content = b"".join(
            read_range(path, max(begin, held.begin) - held.begin, min(end, held.end) - held.begin)
            for held, path in self._places
            if held.file == span.file and held.begin < end and begin < held.end
        )
        stored = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1"}[span.dtype]
        return np.frombuffer(content, stored).reshape(last - first, *row_shape)


def _widen(stored: NDArray[Any]) -> NDArray[Any]:
    if stored.dtype == np.uint8:
        return stored
    return from_bf16(stored) if stored.dtype == np.uint16 else stored.astype(np.float32, copy=False)
