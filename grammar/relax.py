"""From a schema that llguidance refuses to the nearest one that it takes. The answer is checked against the first."""

import copy
from collections.abc import Callable

from layerswarm.grammar.subschemas import Schema, dict_at, list_at, referenced, walk

Accepts = Callable[[Schema], bool]

_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float64, which must then fit an int64
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SCALAR_KEYWORDS = {"number": (*_BOUNDS, "multipleOf"), "string": ("pattern", "minLength", "maxLength")}
_IN_PLACE_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_UUID_PATTERNS = {f"uuid{version}": _UUID.replace("VERSION", str(version)) for version in range(1, 9)}
_NAME_PATTERNS = _UUID_PATTERNS | {
    "uuid": _UUID.replace("VERSION", "[1-8]"),
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}


def relax(schema: Schema, can_enforce: Accepts, can_check: Accepts) -> Schema:
    """Keep what can be enforced, in other words if need be.

    In lenient mode llguidance passes over the keywords and formats that it lacks.
    A keyword that can be neither enforced nor checked stays, so that the schema is refused for it.
    """
    root = copy.deepcopy(schema)
    root.pop("$schema", None)
    root["x-guidance"] = dict_at(root, "x-guidance") | {"lenient": True}
    for part in walk(root):
        _require_tag(root, part.schema)
        _close_properties(part.schema)
        _enforce_property_names(root, part.schema, can_enforce)
        _drop_property_counts(part.schema)
        _enforce_uuid_version(part.schema)
        _clamp_integer_bounds(part.schema, can_enforce)
        _drop_unenforceable(part.schema, can_enforce, can_check)
    _widen_unions(root)
    return root


def separate_references(schema: Schema) -> Schema:
    """Drop what stands beside a `$ref` or a union of them, which llguidance cannot join with a recursive schema."""
    root = copy.deepcopy(schema)
    for part in walk(root):
        refers = any(isinstance(variant, dict) and "$ref" in variant for variant in list_at(part.schema, "anyOf"))
        if "$ref" in part.schema or refers:
            kept = {"$ref" if "$ref" in part.schema else "anyOf", "$id", "$defs", "definitions", "x-guidance"}
            for keyword in part.schema.keys() - kept:
                del part.schema[keyword]
    return root


def _widen_unions(root: Schema) -> None:
    """Write `oneOf` as `anyOf`. llguidance would first try to tell the variants apart, which fails if they recurse."""
    schemas = [part.schema for part in walk(root)]
    for schema in schemas:
        if "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
        schema.pop("discriminator", None)  # llguidance would join it with each variant, to no purpose
    for schema in schemas:
        if isinstance(schema.get("$ref"), str) and referenced(root, schema) is None:
            schema["$ref"] = schema["$ref"].replace("/oneOf/", "/anyOf/")


def _variants(root: Schema, union: Schema) -> list[Schema]:
    """Return the objects of a union, through its references and the unions inside it."""
    variants = []
    pending = [union]
    seen = {id(union)}
    while pending:
        schema = pending.pop()
        if "properties" in schema and schema is not union:
            variants.append(schema)
            continue
        for inner in (referenced(root, schema), *list_at(schema, "oneOf"), *list_at(schema, "anyOf")):
            if isinstance(inner, dict) and id(inner) not in seen:
                seen.add(id(inner))
                pending.append(inner)
    return variants


def _require_tag(root: Schema, schema: Schema) -> None:
    """A tag that has a default is optional, but an answer without it would fit several variants of its union."""
    if "oneOf" not in schema:
        return
    variants = _variants(root, schema)
    discriminator = dict_at(schema, "discriminator").get("propertyName")
    for name in dict_at(variants[0], "properties") if variants else ():
        fields = [dict_at(dict_at(variant, "properties"), name) for variant in variants]
        if name == discriminator or all("const" in field or "enum" in field for field in fields):
            for variant in variants:
                required = list_at(variant, "required")
                if name not in required:
                    variant["required"] = [*required, name]


def _close_properties(schema: Schema) -> None:
    """Where no other subschema applies to the same object, `unevaluatedProperties` is `additionalProperties`."""
    if "unevaluatedProperties" in schema and not any(keyword in schema for keyword in _IN_PLACE_KEYWORDS):
        schema.setdefault("additionalProperties", schema["unevaluatedProperties"])


def _enforce_property_names(root: Schema, schema: Schema, can_enforce: Accepts) -> None:
    names = dict_at(schema, "propertyNames")
    names = referenced(root, names) or names
    values = schema.get("additionalProperties", True)
    if not names or values is False or schema.get("properties") or schema.get("patternProperties"):
        return
    listed = [names["const"]] if "const" in names else list_at(names, "enum")
    pattern = _name_pattern(names)
    if listed:
        schema["properties"] = {name: values for name in listed if isinstance(name, str)}
        schema["additionalProperties"] = False
    elif pattern is not None and can_enforce({"type": "string", "pattern": pattern}):
        schema["patternProperties"] = {pattern: values}
        schema["additionalProperties"] = False


def _name_pattern(names: Schema) -> str | None:
    if "pattern" in names:
        return str(names["pattern"])
    if str(names.get("format")) in _NAME_PATTERNS:
        return _NAME_PATTERNS[names["format"]]
    if "minLength" in names or "maxLength" in names:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _drop_property_counts(schema: Schema) -> None:
    """Beside optional properties, llguidance would count only the others, and so force the model to invent some."""
    if any(name not in list_at(schema, "required") for name in dict_at(schema, "properties")):
        schema.pop("minProperties", None)
        schema.pop("maxProperties", None)


def _enforce_uuid_version(schema: Schema) -> None:
    """Pydantic's formats for one version of UUID are known to neither llguidance nor the validator."""
    if str(schema.get("format")) in _UUID_PATTERNS:
        schema.setdefault("pattern", _UUID_PATTERNS[schema["format"]])


def _clamp_integer_bounds(schema: Schema, can_enforce: Accepts) -> None:
    bounds = {keyword: schema[keyword] for keyword in _BOUNDS if type(schema.get(keyword)) in (int, float)}
    is_integer = "integer" in (schema.get("type"), *list_at(schema, "type"))
    if not bounds or not is_integer or can_enforce({"type": "integer", **bounds}):
        return
    widest = {"minimum": -_LARGEST_BOUND, "maximum": _LARGEST_BOUND}
    clamped = {keyword: max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND)) for keyword, bound in bounds.items()}
    if can_enforce({"type": "integer", **widest, **clamped}):
        schema.update(widest | clamped)


def _drop_unenforceable(schema: Schema, can_enforce: Accepts, can_check: Accepts) -> None:
    for kind, keywords in _SCALAR_KEYWORDS.items():
        present = {keyword: schema[keyword] for keyword in keywords if keyword in schema}
        if not present or can_enforce({"type": schema.get("type", kind), **present}):
            continue
        for keyword, value in present.items():
            alone = {"type": schema.get("type", kind), keyword: value}
            if not can_enforce(alone) and can_check(alone):
                del schema[keyword]
    if "patternProperties" in schema:
        alone = {"type": "object", "patternProperties": dict.fromkeys(dict_at(schema, "patternProperties"), True)}
        if not can_enforce(alone) and can_check(alone):
            del schema["patternProperties"]
            schema.pop("additionalProperties", None)  # it would now apply to the names that the patterns matched
