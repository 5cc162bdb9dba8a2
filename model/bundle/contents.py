"""What a bundle holds: all that is needed to open a model with its fingerprint, and no weights."""

import io
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.home import replacing
from layerswarm.common.progress import track_silently
from layerswarm.common.units import format_size
from layerswarm.model.gguf.source import MAX_SMALL_TENSOR_BYTES, GgufSource
from layerswarm.model.sources.source import SMALL_FILES, Source, WeightFile
from layerswarm.protocol.blocks import hash_blocks, root_of
from layerswarm.protocol.messages import ITEM_KEY_DIGITS, Count, Digest

MAX_BUNDLE_BYTES = 128_000_000


class Outline(msgspec.Struct, frozen=True):
    """What is known of a weight file without having it."""

    size: Count
    sha256: Digest
    excerpts: dict[Count, bytes] = {}  # by offset; of a GGUF file, its header and the tensors that belong to the config


class Bundle(msgspec.Struct, frozen=True):
    """It has no name of the model or of a weight file, so that every copy of a model gives the same bytes."""

    format: Literal[1]
    is_gguf: bool
    files: dict[str, bytes]
    weights: Annotated[list[Outline], Meta(min_length=1, max_length=10_000)]


def encode_bundle(source: Source) -> bytes:
    weight_files = source.weight_files(track_silently)
    if isinstance(source, GgufSource):
        by_name = {file.name: file for file in weight_files}
        bundle = Bundle(1, True, {}, [_outline_gguf(source, by_name[name]) for name in source.files.names])
    else:
        paths = {name: source.small_file(name) for name in SMALL_FILES}
        files = {name: path.read_bytes() for name, path in paths.items() if path is not None}
        by_hash = sorted(weight_files, key=lambda file: file.sha256)
        bundle = Bundle(1, False, files, [Outline(file.size, file.sha256) for file in by_hash])
    content = msgspec.msgpack.encode(bundle)
    if len(content) > MAX_BUNDLE_BYTES:
        raise LocalError(
            f"{source.location} has {format_size(len(content))} of config and tokenizer, "
            f"and members pass on at most {format_size(MAX_BUNDLE_BYTES)}."
        )
    return content


def _outline_gguf(source: GgufSource, file: WeightFile) -> Outline:
    header = source.files.header(file.name)
    excerpts = {0: source.files.read(file.name, 0, header.length)}
    for name, span in sorted(header.tensors.items()):
        if name.startswith("rope_") and span.end - span.begin <= MAX_SMALL_TENSOR_BYTES:
            excerpts[span.begin] = source.files.read(file.name, span.begin, span.end)
    return Outline(file.size, file.sha256, excerpts)


def decode_bundle(content: bytes, location: str) -> Bundle:
    try:
        return msgspec.msgpack.decode(content, type=Bundle)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise LocalError(
            f"{location} cannot be read ({printable(str(error), 200)}). It may need a later release of layerswarm."
        ) from None


def hash_bundle(content: bytes) -> str:
    """Return what an invite calls `files_hash`: the start of the hash under which the bundle is transferred."""
    return root_of(hash_blocks(io.BytesIO(content))).hex()[:ITEM_KEY_DIGITS]


def bundle_path(cache: Path, files_hash: str) -> Path:
    return cache / "bundles" / f"{files_hash}.bundle"


def store_bundle(content: bytes, cache: Path) -> str:
    """Return its hash. From here a node serves it, whatever becomes of the model's own files."""
    files_hash = hash_bundle(content)
    if recall_bundle(cache, files_hash) is None:
        with replacing(bundle_path(cache, files_hash)) as file:
            file.write(content)
    return files_hash


def recall_bundle(cache: Path, files_hash: str) -> bytes | None:
    """Return the bundle with this hash, if the cache has it undamaged."""
    try:
        content = bundle_path(cache, files_hash).read_bytes()
    except OSError:
        return None
    return content if hash_bundle(content) == files_hash else None
