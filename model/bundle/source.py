"""A stored bundle as a model that can be opened. It lists the weights, and has none of them."""

from contextlib import suppress
from pathlib import Path

from layerswarm.common.errors import LocalError
from layerswarm.common.home import replacing
from layerswarm.common.progress import Track
from layerswarm.model.bundle.contents import Bundle, bundle_path, decode_bundle, recall_bundle
from layerswarm.model.gguf.header import Header, read_kept_header
from layerswarm.model.gguf.source import GgufSource
from layerswarm.model.sources.source import SMALL_FILES, Source, WeightFile

_NAME_FILE = "layerswarm-bundle-name.txt"


def bundle_folder(cache: Path, files_hash: str) -> Path:
    return bundle_path(cache, files_hash).with_suffix("")


def is_bundle_folder(folder: Path) -> bool:
    return (folder / _NAME_FILE).is_file()


def make_bundle_folder(cache: Path, files_hash: str, name: str) -> Path:
    """Return the folder that stands for a stored bundle wherever a model is named."""
    folder = bundle_folder(cache, files_hash)
    _write_if_changed(folder / _NAME_FILE, name.encode(errors="replace"))
    return folder


def open_bundle(folder: Path, cache: Path) -> Source:
    """The bundle is checked against its hash, and the small files against the bundle."""
    content = recall_bundle(folder.parent.parent, folder.name)
    if content is None:
        raise LocalError(f"The model's files in {folder} are damaged. `layerswarm join` fetches them again.")
    bundle = decode_bundle(content, f"The bundle of {folder}")
    if bundle.is_gguf:
        return GgufSource(_BundledGguf(folder, bundle), cache)
    return _BundledFolder(folder, bundle)


def is_bundled(source: Source) -> bool:
    return isinstance(source.files if isinstance(source, GgufSource) else source, _Bundled)


def _write_if_changed(path: Path, content: bytes) -> None:
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    with replacing(path) as file:
        file.write(content)


class _Bundled:
    def __init__(self, folder: Path, bundle: Bundle) -> None:
        self.name = (folder / _NAME_FILE).read_text(encoding="utf-8", errors="replace")
        self.location = "The swarm's model"
        self._outlines = {f"weights-{number}": outline for number, outline in enumerate(bundle.weights, 1)}

    def weight_files(self, track: Track) -> list[WeightFile]:
        return [WeightFile(name, outline.size, outline.sha256) for name, outline in self._outlines.items()]


class _BundledFolder(_Bundled):
    def __init__(self, folder: Path, bundle: Bundle) -> None:
        super().__init__(folder, bundle)
        # No other name in a bundle is ever written.
        self._paths = {name: folder / name for name in SMALL_FILES if name in bundle.files}
        for name, path in self._paths.items():
            _write_if_changed(path, bundle.files[name])

    def small_file(self, name: str) -> Path | None:
        return self._paths.get(name)

    def refetch(self, name: str) -> bool:
        return False

    def file_names(self) -> list[str]:
        return list(self._paths)


class _BundledGguf(_Bundled):
    def __init__(self, folder: Path, bundle: Bundle) -> None:
        super().__init__(folder, bundle)
        self.names = list(self._outlines)

    def header(self, name: str) -> Header:
        outline = self._outlines[name]
        return read_kept_header(name, outline.size, outline.excerpts.get(0, b""))

    def read(self, name: str, begin: int, end: int) -> bytes:
        excerpt = self._outlines[name].excerpts.get(begin, b"")
        if len(excerpt) != end - begin:
            raise LocalError(f"{self.location} lacks a part of its config. Its creator may need to upgrade layerswarm.")
        return excerpt
