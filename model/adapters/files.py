"""A PEFT adapter's two files, in a folder or on the hub."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from layerswarm.common.errors import LocalError, explaining_os_errors, printable
from layerswarm.common.home import replacing
from layerswarm.model.adapters.config import check_base, read_config
from layerswarm.model.adapters.lora import Lora, Tensors
from layerswarm.model.sources.folder import Folder, read_range
from layerswarm.model.sources.hub_names import HubName, explain_web_address
from layerswarm.model.sources.safetensors import read_header
from layerswarm.model.sources.source import ADAPTER_FILE, read_json
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.tensors import Floats, from_bf16

WEIGHTS_FILE = "adapter_model.safetensors"
MAX_FILE_BYTES = 4 << 30
_PICKLED_FILE = "adapter_model.bin"
_STORED_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@explaining_os_errors()
def open_adapter(adapter: str | os.PathLike[str], spec: ModelSpec, model: str) -> Lora:
    """Read an adapter for the model with this spec and name, or refuse it."""
    name = printable(os.fspath(adapter))
    folder = _find_folder(os.fspath(adapter))
    values = read_json(Folder(folder, folder), ADAPTER_FILE)
    if values is None:
        raise LocalError(f"{name} has no {ADAPTER_FILE}, so it is no PEFT adapter.")
    config = read_config(values, name)
    if not (folder / WEIGHTS_FILE).is_file():
        why = " Its pickled weights can run code, and are never loaded." if (folder / _PICKLED_FILE).exists() else ""
        raise LocalError(f"The adapter {name} has no {WEIGHTS_FILE}.{why}")
    if (folder / WEIGHTS_FILE).stat().st_size > MAX_FILE_BYTES:
        raise LocalError(f"The adapter {name} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
    lora = Lora(name, config, read_tensors(folder / WEIGHTS_FILE), spec)
    check_base(config, name, model)
    return lora


def _find_folder(adapter: str) -> Path:
    """A path that exists comes before a name on the hub."""
    path = os.path.expanduser(adapter)
    if os.path.isdir(path):
        return Path(path)
    if os.path.isfile(path):
        raise LocalError(f"{printable(adapter)} is a file. Give the folder that holds {ADAPTER_FILE}.")
    name = HubName.parse(adapter)
    if name is None or name.quantization or "/" not in name.repository:
        advice = explain_web_address(adapter)
        raise LocalError(advice or f"The adapter '{printable(adapter)}' is neither a folder nor a name on the hub.")
    from layerswarm.model.adapters.hub import fetch_adapter  # slow to import

    return fetch_adapter(name, WEIGHTS_FILE, MAX_FILE_BYTES)


def read_tensors(path: Path) -> dict[str, Floats]:
    """Read a whole safetensors file as float32."""
    tensors = {}
    for name, span in read_header(str(path), path.stat().st_size, partial(read_range, path)).items():
        if span.dtype not in _STORED_TYPES:
            raise LocalError(f"{path} stores {printable(name, 200)} as {printable(span.dtype)}, not as floats.")
        stored = np.frombuffer(read_range(path, span.begin, span.end), _STORED_TYPES[span.dtype]).reshape(span.shape)
        tensors[name] = from_bf16(stored) if span.dtype == "BF16" else stored.astype(np.float32)
        if not np.isfinite(tensors[name]).all():
            raise LocalError(f"{path} is damaged: {printable(name, 200)} holds NaN or infinity.")
    return tensors


@contextmanager
def publish(path: Path, *, is_durable: bool = False) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all, and that whoever may read its folder can read."""
    with replacing(path, is_durable=is_durable) as file:
        yield file
    with suppress(OSError):
        path.chmod(path.parent.stat().st_mode & 0o666)


def save_adapter(folder: Path, config: Mapping[str, Any], tensors: Tensors) -> None:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, values in tensors.items():
        entries[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [end, end + values.nbytes]}
        end += values.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with publish(folder / WEIGHTS_FILE, is_durable=True) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for values in tensors.values():
            file.write(values.tobytes())
    with publish(folder / ADAPTER_FILE, is_durable=True) as file:
        file.write(json.dumps(config, indent=2).encode() + b"\n")
