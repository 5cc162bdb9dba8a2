"""Checking a finished answer against the whole of its schema."""

import copy
import json
from decimal import Decimal

import jsonschema_rs
from jsonschema_rs import ValidationError, Validator
from llguidance import regex_to_lark

from layerswarm.common.errors import printable
from layerswarm.grammar.subschemas import Schema, dict_at, field_name, walk

# People leave out `$schema`, or name another draft than the one that they write.
_DRAFTS = (
    "https://json-schema.org/draft/2020-12/schema",
    "http://json-schema.org/draft-07/schema#",
    "http://json-schema.org/draft-04/schema#",
)
_PATTERNS = jsonschema_rs.FancyRegexOptions(syntax="engine")  # Rust's, as llguidance reads it, with look-around


def _build(schema: Schema) -> Validator:
    """Offline, no `$ref` can make it fetch a URL or read a file."""
    return jsonschema_rs.validator_for(schema, validate_formats=True, pattern_options=_PATTERNS, offline=True)


def _as_llguidance_reads(schema: Schema) -> Schema:
    """Return a copy whose patterns mean to the validator what they mean to llguidance, such as [\\w-.]."""
    root = copy.deepcopy(schema)
    for part in walk(root):
        if isinstance(part.schema.get("pattern"), str):
            part.schema["pattern"] = regex_to_lark(part.schema["pattern"], "dw")
        patterns = dict_at(part.schema, "patternProperties")
        if patterns:
            part.schema["patternProperties"] = {regex_to_lark(key, "dw"): value for key, value in patterns.items()}
    return root


def _can_build(schema: Schema) -> bool:
    try:
        _build(schema)
    except ValueError:
        return False
    return True


def can_check(schema: Schema) -> bool:
    return _can_build(_as_llguidance_reads(schema))


def build_validator(schema: Schema) -> Validator:
    """Call it only for a schema that llguidance has taken, relaxed or not. Raises ValidationError if it is invalid."""
    root = _as_llguidance_reads(schema)
    for part in walk(root):
        # llguidance enforces some patterns that are too large for the validator.
        if "pattern" in part.schema and not _can_build({"pattern": part.schema["pattern"]}):
            del part.schema["pattern"]
    errors = []
    for draft in _DRAFTS:
        try:
            return _build(root | {"$schema": draft})
        except ValidationError as error:
            errors.append(error)
    raise next((error for error in errors if error.instance_path), errors[0])


def find_violation(validator: Validator, answer: bytes) -> str | None:
    """Say where and how some JSON breaks the schema, if it does."""
    try:
        validator.validate(json.loads(answer, parse_float=_read_fraction))
    except ValidationError as error:
        field = printable(field_name(error.instance_path), 100)
        cause = printable(error.message) if len(error.message) < 300 else f"it fails {error.schema_path[-1]}"
        return f"in the field {field}, {cause}" if field else cause
    except (ValueError, RecursionError) as error:
        return f"it cannot be read ({printable(str(error), 100)})"
    return None


def _read_fraction(text: str) -> float | Decimal:
    """A number too large for a float is still a number, and compares as the largest one does."""
    value = float(text)
    return value if abs(value) != float("inf") else Decimal("1e309").copy_sign(Decimal(value))
