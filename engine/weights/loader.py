"""From a checkpoint to weights in memory: fetch what is missing, pack it once, keep it on disk, and map it."""

import copy
import logging
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from layerswarm.common.errors import LocalError, explaining_os_errors, printable
from layerswarm.common.home import replacing
from layerswarm.common.progress import Advance, Track, track_silently
from layerswarm.common.stopping import check_stop, run_together
from layerswarm.common.units import Range, format_size
from layerswarm.engine.buffers import release
from layerswarm.engine.cpu.jit import CACHE_FOLDER, IS_CACHING
from layerswarm.engine.cpu.precompile import ensure_compiled
from layerswarm.engine.weights.packing import Bytes
from layerswarm.engine.weights.unit_file import check_unit, map_unit, pack_unit
from layerswarm.engine.weights.units import Unit, Weights
from layerswarm.model.bundle.source import is_bundled
from layerswarm.model.cache import OTHER_CACHE, folder_bytes, packed_folder
from layerswarm.model.checkpoint import Checkpoint
from layerswarm.model.formats import Format, format_for, unit_bytes
from layerswarm.model.gguf.own_values import CACHE_LABEL, as_served, has_own_values
from layerswarm.model.layout import Part, constants_of, layer_unit, parts_of, stored_units_for, table_units, units_for
from layerswarm.model.sources.backoff import stopped_by
from layerswarm.model.sources.lookup import find_tensors
from layerswarm.model.sources.safetensors import DamagedFileError
from layerswarm.model.sources.tensors import Tensors
from layerswarm.protocol.messages import Precision

log = logging.getLogger(__name__)

_KERNELS_BYTES = 5_000_000
_UNITS_AT_ONCE = 2  # one is fetched while the other is packed


class MissingUnitsError(LocalError):
    """Units are not in the cache, and this machine has no weights to make them from."""


def _check_room_for_kernels() -> None:
    nearest = next(each for each in (CACHE_FOLDER, *CACHE_FOLDER.absolute().parents) if os.path.exists(each))
    if shutil.disk_usage(nearest).free < _KERNELS_BYTES and not any(CACHE_FOLDER.glob("done-*")):
        raise LocalError(
            f"The disk is too full for the compiled kernels in {CACHE_FOLDER}. "
            f"Free {format_size(_KERNELS_BYTES)} there, or set NUMBA_CACHE_DIR to a folder on another disk."
        )


@dataclass
class Loader:
    """Loads ranges of a checkpoint's layers at one precision, through the cache of packed units.

    Without a precision, a GGUF file keeps its own values, and any other checkpoint is held at `bf16`.
    Several processes may load into one cache at once. Setting `stop` ends a load soon, and loses nothing fetched.
    """

    checkpoint: Checkpoint
    precision: Precision | None
    cache: Path
    track: Track = track_silently
    stop: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        spec, precision = as_served(self.checkpoint.spec, self.precision)
        self._spec = spec
        self._precision: Precision = precision or "bf16"
        with stopped_by(self.stop), explaining_os_errors(OTHER_CACHE):
            self.fingerprint, self.files = self.checkpoint.weights(self._track_until_stopped)

    def at(self, precision: Precision, stop: threading.Event) -> "Loader":
        """Return a loader of the same weights, without working out their fingerprint again. Own values stay so."""
        other = copy.copy(self)
        other._precision = precision
        other.stop = stop
        return other

    @property
    def _folder(self) -> Path:
        label = CACHE_LABEL if has_own_values(self._spec) else self._precision
        return packed_folder(self.cache, self.checkpoint.source.name, self.fingerprint, label)

    @contextmanager
    def _track_until_stopped(self, title: str, total_bytes: int) -> Iterator[Advance]:
        with self.track(title, total_bytes) as advance:

            def checked(size_bytes: int) -> None:
                check_stop(self.stop)
                advance(size_bytes)

            yield checked

    @explaining_os_errors(OTHER_CACHE)
    def load(self, layers: Range, *, for_gpu: bool = False) -> Weights:
        """For a GPU, each unit leaves the host's memory again once it is checked."""
        names = units_for(self._spec, layers)
        lacking_shards = [name for name in table_units(self._spec, layers) if not self._is_intact(name)]
        packed = {name: self._map(name, for_gpu) for name in names}
        self._build([name for name in names if packed[name] is None] + lacking_shards)
        units = {}
        for name, content in packed.items():
            if content is None:
                content = self._map(name, for_gpu)
            if content is None:
                raise LocalError(f"{self._path(name)} did not stay as it was written. Check the disk.")
            units[name] = Unit.over(content, self._spec, name, self._precision)
        files = {name: self._path(name) for name in stored_units_for(self._spec, layers)}
        return Weights(self._spec, layers, self._precision, units, files).with_tables()

    @explaining_os_errors(OTHER_CACHE)
    def prepare(self, layers: Range) -> None:
        """Put the layers on disk without bringing them into memory."""
        self.prepare_units(stored_units_for(self._spec, layers))

    @explaining_os_errors(OTHER_CACHE)
    def prepare_units(self, units: Sequence[str], log_level: int = logging.INFO) -> None:
        self._build([name for name in units if not self._path(name).exists()], log_level)

    def missing_units(self, layers: Range) -> list[str]:
        return [name for name in stored_units_for(self._spec, layers) if not os.path.exists(self._path(name))]

    def _path(self, unit: str, suffix: str = ".packed") -> Path:
        return self._folder / (unit + suffix)

    def _map(self, unit: str, for_gpu: bool) -> Bytes | None:
        with self._checking(unit):
            content = map_unit(self._path(unit), unit_bytes(self._spec, unit, self._precision))
            if for_gpu:
                release(content)
            return content
        return None

    def _is_intact(self, unit: str) -> bool:
        with self._checking(unit):
            check_unit(self._path(unit), unit_bytes(self._spec, unit, self._precision))
            return True
        return False

    @contextmanager
    def _checking(self, unit: str) -> Iterator[None]:
        """Leave the block if the unit is missing or damaged. A damaged one is removed."""
        check_stop(self.stop)
        try:
            yield
        except FileNotFoundError:
            pass
        except DamagedFileError as error:
            log.warning("%s is damaged: %s. Making it again.", self._path(unit), error.problem)
            self._path(unit).unlink(missing_ok=True)
        except OSError as error:
            raise LocalError(f"Cannot read {self._path(unit)}: {error.strerror}.") from None

    def _compile(self) -> None:
        if IS_CACHING:
            _check_room_for_kernels()
        ensure_compiled(self.stop, self._formats(), self._spec)
        check_stop(self.stop)

    def _formats(self) -> set[Format]:
        """Return the formats of the whole model, since a node may move to other layers."""
        spec = self._spec
        count = spec.layer_count
        examples = {layer: layer_unit(index) for index, layer in enumerate(spec.layers)}
        units = [*units_for(spec, (0, 0)), *examples.values(), *units_for(spec, (count, count))]
        return {format_for(part, self._precision) for unit in units for part in parts_of(spec, unit)}

    def _build(self, units: Sequence[str], log_level: int = logging.INFO) -> None:
        if not units:
            self._compile()
            return
        if is_bundled(self.checkpoint.source):
            raise MissingUnitsError(
                f"This machine lacks {units[0]} of {printable(self.checkpoint.source.name, 100)}, whose weights only "
                "the members of its swarm have. Run `layerswarm join`."
            )
        parts = {unit: parts_of(self._spec, unit) for unit in units}
        wanted = [part for each in parts.values() for part in each]
        with stopped_by(self.stop):
            tensors = self._find(units, wanted)
        fetched = {unit: sum(fetch.end - fetch.begin for fetch in tensors.fetches(parts[unit])) for unit in units}
        self._check_disk(fetched, log_level)
        self._compile()
        # Progress counts the bytes downloaded or, if there are none, the bytes packed.
        downloading = any(fetched.values())
        if downloading:
            title = "Downloading"
            shares = fetched
        else:
            title = "Packing" if has_own_values(self._spec) else f"Packing as {self._precision}"
            shares = {unit: unit_bytes(self._spec, unit, self._precision) for unit in units}
        with self.track(title, sum(shares.values())) as advance:
            jobs = [partial(self._build_unit, unit, tensors, advance, shares[unit], downloading) for unit in units]
            run_together(jobs, _UNITS_AT_ONCE, self.stop)

    def _find(self, units: Sequence[str], parts: Sequence[Part]) -> Tensors:
        header = self.checkpoint.header
        if header is not None:  # its spec was checked against it
            return Tensors(self.files, header.tensors, {}, self.stop)
        constants = constants_of(self._spec, units)
        return find_tensors(
            self.checkpoint.source, self.files, parts, self.stop, tied_head=self._spec.tied_head, constants=constants
        )

    def _check_disk(self, fetched: dict[str, int], log_level: int) -> None:
        kept = sum(folder_bytes(self._path(unit, ".fetched")) for unit in fetched)
        passing = max(0, sum(sorted(fetched.values())[-_UNITS_AT_ONCE:]) - kept)
        needed = passing + sum(unit_bytes(self._spec, unit, self._precision) for unit in fetched)
        download = sum(fetched.values())
        free = shutil.disk_usage(self._folder).free
        disk = f"{format_size(needed)} of disk in {self.cache}, where {format_size(free)} is free"
        if needed > free:
            raise LocalError(
                f"The disk is too full: these layers need {disk}. "
                "Free some with `layerswarm cache remove`, or choose another disk with --cache."
            )
        news = f"Downloading {format_size(download)}" if download else "Nothing to download"
        if kept:
            news += f", of which {format_size(kept)} is here already"
        log.log(log_level, "%s. It needs %s.", news, disk)

    def _build_unit(self, unit: str, tensors: Tensors, advance: Advance, share: int, downloading: bool) -> None:
        lock = FileLock(self._path(unit, ".lock"))
        parts = parts_of(self._spec, unit)
        while not lock.is_locked:
            check_stop(self.stop)
            with suppress(Timeout):
                lock.acquire(timeout=0.2)
        try:
            if self._path(unit).exists():  # another node made it meanwhile
                advance(share)
                return
            for draft in self._folder.glob(f".{unit}.packed.*"):  # left by a node that was killed
                draft.unlink()
            reader = tensors.fetch(parts, self._path(unit, ".fetched"), advance)
            with replacing(self._path(unit)) as file:
                for content in pack_unit(parts, reader, self._precision):
                    check_stop(self.stop)
                    file.write(content)
                    advance(0 if downloading else len(content))
            shutil.rmtree(self._path(unit, ".fetched"), ignore_errors=True)
        finally:
            lock.release()
