"""The first part of a model's fingerprint: a hash of its spec and tokenizer, which is also its key in the DHT.

Peers find each other, and nodes their packed layers, only if every release hashes the same bytes for the same model.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import FieldInfo

from layerswarm.model.spec import ModelSpec


def config_key(spec: ModelSpec, tokenizer: Mapping[str, Any]) -> str:
    """Hash a spec with the parsed `tokenizer.json`, whose line ends, indentation and order of keys do not count."""
    canonical = msgspec.json.encode([canonical_form(spec), tokenizer], order="sorted")
    return hashlib.sha256(canonical).hexdigest()


def canonical_form(value: Any) -> Any:
    """Return a spec as dicts and lists, with each field under its declared `name`, and left out at its default."""
    if isinstance(value, tuple):
        return [canonical_form(item) for item in value]
    if not isinstance(value, msgspec.Struct):
        return value
    fields = _fields_of(type(value))
    values = {field.encode_name: getattr(value, field.name) for field in fields}
    form = {}
    for field in fields:
        name = field.encode_name
        if not _is_default(field, values[name]) or _is_hashed_at_its_default(name, values):
            form[name] = canonical_form(values[name])
    return form


@cache  # each call would resolve the annotations again, for every layer
def _fields_of(kind: type[msgspec.Struct]) -> tuple[FieldInfo, ...]:
    return msgspec.structs.fields(kind)


def _is_default(field: FieldInfo, value: object) -> bool:
    """msgspec's `omit_defaults` compares by identity, so it would keep a 0.0 that was read from a config."""
    if field.default_factory is not msgspec.NODEFAULT:
        return bool(value == field.default_factory())
    return bool(value == field.default)


def _is_hashed_at_its_default(name: str, values: Mapping[str, object]) -> bool:
    """Released fingerprints hold these two at any value. No other field belongs here."""
    if name == "factor":
        return values.get("kind") in ("linear", "llama3", "yarn", "longrope")
    if name == "logit_cap":
        return values.get("family") == "gemma3_text"
    return False
