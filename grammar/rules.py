"""A grammar's text, and the rules in it that stand for JSON schemas."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from layerswarm.common.errors import LocalError

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_NESTING = 127  # of a schema's JSON text, which is as deep as llguidance reads
MAX_REFERENCE_DEPTH = 512  # of a schema's parts, counted along its references

# Left free, a small model can fill its whole answer with white space.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SCHEMA_RULE = re.compile(r'^(?P<head>\w+\[capture="(?P<label>[\w .-]+)"\]: )%json (?P<schema>\{.*\})$', re.MULTILINE)


class GrammarError(LocalError):
    """A schema or grammar is invalid, is past a limit, or can be neither enforced nor checked."""


class WorkerLostError(GrammarError):
    """A worker ended in the middle of a request: the grammar crashed it, or something else killed it."""


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the part of a Lark grammar that stands for JSON of this schema."""
    try:
        return "%json " + json.dumps({"x-guidance": _JSON_STYLE, **schema}, allow_nan=False)
    except RecursionError:
        raise GrammarError(f"The schema holds itself, or is nested deeper than {MAX_NESTING} levels.") from None
    except (TypeError, ValueError):
        raise GrammarError(
            "json_schema must be a dict that JSON can hold, such as Model.model_json_schema()."
        ) from None


def schema_rule(name: str, schema: Mapping[str, Any], label: str = "the schema") -> str:
    """Return a Lark rule for JSON of this schema. What llguidance cannot enforce of it is checked on the answer.

    Messages call it by `label`, which holds only letters, digits, spaces, `_`, `.` and `-`.
    """
    return f'{name}[capture="{label}"]: {json_rule(schema)}'


def grammar_text(json_schema: Mapping[str, Any] | None, grammar: object) -> str | None:
    """Return the Lark grammar for a caller's options, if they ask for one."""
    if json_schema is None and grammar is None:
        return None
    if json_schema is not None and grammar is not None:
        raise GrammarError("Give json_schema or grammar, not both.")
    text = grammar if json_schema is None else f"start: answer\n{schema_rule('answer', json_schema)}"
    if not isinstance(text, str):
        raise GrammarError(f"A grammar is text, not {type(text).__name__}.")
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(
            f"The schema or grammar has {len(text):,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}."
        )
    try:
        text.encode()
    except UnicodeError:
        raise GrammarError("The grammar is not valid Unicode text.") from None
    return text


def levels_of(value: object) -> Iterator[list[object]]:
    """Yield a JSON value, then the values directly inside it, then those inside them, and so on."""
    level = [value]
    while level:
        yield level
        containers = (each for each in level if isinstance(each, dict | list))
        level = [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]
