"""The parts of a JSON schema that llguidance compiles, each with the name of the field that it describes."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]


@dataclass(frozen=True)
class Subschema:
    """One part of a schema, and its place."""

    schema: Schema
    field: str = ""  # such as pets[].kind; empty for the whole value
    depth: int = 0
    is_optional: bool = False  # the part above it can be satisfied without it


def field_name(path: Iterable[str | int]) -> str:
    """Write the way to a value as pets[0].kind."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def referenced(root: Schema, schema: Schema) -> Schema | None:
    """Return what the `$ref` of a part points to, if that is a JSON pointer into `root`."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for escaped in reference.split("/")[1:]:
        step = unquote(escaped).replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(step)] if isinstance(target, list) else target[step]
        except (LookupError, TypeError, ValueError):
            return None
    return target if isinstance(target, dict) else None


def dict_at(schema: Schema, keyword: str) -> dict[str, Any]:
    """Return a keyword's value, or an empty one if it is missing or of another type."""
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def list_at(schema: Schema, keyword: str) -> list[Any]:
    """Return a keyword's value, or an empty one if it is missing or of another type."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def children(root: Schema, parent: Subschema) -> list[Subschema]:
    schema = parent.schema
    found: list[tuple[object, str, bool]] = []  # each with its step from the parent, and whether it is optional
    for name, child in dict_at(schema, "properties").items():
        found.append((child, f".{name}", name not in list_at(schema, "required")))
    for child in (schema.get("additionalProperties"), *dict_at(schema, "patternProperties").values()):
        found.append((child, ".*", True))
    for child in (schema.get("items"), schema.get("additionalItems")):
        found.append((child, "[]", not schema.get("minItems")))
    for index, child in enumerate(list_at(schema, "prefixItems") or list_at(schema, "items")):
        found.append((child, f"[{index}]", not schema.get("minItems")))
    for child in (*list_at(schema, "anyOf"), *list_at(schema, "oneOf")):
        found.append((child, "", True))
    for child in (*list_at(schema, "allOf"), referenced(root, schema)):
        found.append((child, "", False))
    return [
        Subschema(child, (parent.field + step).removeprefix("."), parent.depth + bool(step), is_optional)
        for child, step, is_optional in found
        if isinstance(child, dict)
    ]


def walk(root: Schema) -> Iterator[Subschema]:
    """Yield each part once, the shallowest first. A part may be changed before its children are taken."""
    queue = deque([Subschema(root)])
    seen = {id(root): root}  # holds the parts too, so that no id is used again
    while queue:
        part = queue.popleft()
        yield part
        for child in children(root, part):
            if id(child.schema) not in seen:
                seen[id(child.schema)] = child.schema
                queue.append(child)
