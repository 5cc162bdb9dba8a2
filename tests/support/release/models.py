"""Tiny checkpoints from committed configs. Their weights depend on no library's version, and on no machine."""

import hashlib
import json
import math
import shutil

import numpy as np

from layerswarm.model.families import read_spec
from layerswarm.model.layout import parts_of, units_for
from support.release.source import INPUTS

NAMES = sorted(path.stem for path in (INPUTS / "configs").glob("*.json"))
PRECISIONS = ("int4", "int8", "bf16", "float32")


def _noise(name, shape):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.uint8).reshape(shape)


def weights_of(name, shape):
    """Return a tensor's values, which lie within ±0.25 and are exact in bfloat16."""
    return (_noise(name, shape).astype(np.float32) - 128) / 512


def _tensors(spec):
    tensors = {}
    parts = (part for unit in units_for(spec, (0, spec.layer_count)) for part in parts_of(spec, unit))
    for piece in (piece for part in parts for copy in part.copies for piece in copy):
        if piece.scales:
            tensors[piece.tensor] = _noise(piece.tensor, piece.shape)
            tensors[piece.scales] = 120 + _noise(piece.scales, piece.shape[:-1]) % 4
        else:
            tensors[piece.tensor] = weights_of(piece.tensor, piece.shape)
    return dict(sorted(tensors.items()))


def _write_safetensors(path, tensors):
    header = {}
    content = b""
    for name, tensor in tensors.items():
        offsets = [len(content), len(content) + tensor.nbytes]
        dtype = "U8" if tensor.dtype == np.uint8 else "F32"
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
        content += tensor.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + content)


def save(name, parent, *, weights=True):
    folder = parent / name
    folder.mkdir(parents=True)
    shutil.copyfile(INPUTS / "configs" / f"{name}.json", folder / "config.json")
    shutil.copyfile(INPUTS / "tokenizer.json", folder / "tokenizer.json")
    if weights:
        spec, _ = read_spec(json.loads((folder / "config.json").read_bytes()))
        _write_safetensors(folder / "model.safetensors", _tensors(spec))
    return folder


def save_in_two_files(name, parent):
    folder = save(name, parent, weights=False)
    spec, _ = read_spec(json.loads((folder / "config.json").read_bytes()))
    tensors = _tensors(spec)
    weight_map = {tensor: f"model-{number % 2}.safetensors" for number, tensor in enumerate(tensors)}
    for file in set(weight_map.values()):
        _write_safetensors(folder / file, {each: tensors[each] for each in tensors if weight_map[each] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
