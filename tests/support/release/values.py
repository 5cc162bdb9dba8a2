"""Values as plain JSON, in which every field is spelled out, so that a changed default shows."""

import json
import math

import msgspec


def spelled_out(value):
    match value:
        case msgspec.Struct():
            return {name: spelled_out(getattr(value, name)) for name in value.__struct_fields__}
        case dict():
            return {key: spelled_out(item) for key, item in value.items()}
        case tuple() | list():
            return [spelled_out(item) for item in value]
        case bytes():
            return value.hex()
        case float() if not math.isfinite(value):
            return str(value)
    return value


def as_released(value, released):
    """Spell a value out with only the fields that the release had, since a later one may add more."""
    match value:
        case msgspec.Struct() if isinstance(released, dict):
            return {name: as_released(getattr(value, name), each) for name, each in released.items()}
        case dict() if isinstance(released, dict):
            return {key: as_released(item, released.get(key)) for key, item in value.items()}
        case tuple() | list() if isinstance(released, list) and len(value) == len(released):
            return [as_released(item, each) for item, each in zip(value, released, strict=True)]
    return spelled_out(value)


def write_table(path, table):
    """Write a JSON object with one entry on each line."""
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in table.items()]
    path.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_table(path):
    return json.loads(path.read_bytes())
