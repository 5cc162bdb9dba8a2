"""Putting llguidance's errors into words that say which field is at fault, and why."""

import re
from collections.abc import Callable

from layerswarm.common.errors import printable
from layerswarm.grammar.rules import MAX_NESTING
from layerswarm.grammar.subschemas import Schema, Subschema, children, walk

NO_TEXT_FITS = "no text fits it, as when a rule or a $ref only refers to itself"
JOINS_RECURSIVE = "it joins a recursive schema with another, by allOf or by keywords beside a $ref"
_TOO_COMPLEX = "it is too complex; use fewer or simpler alternatives, patterns and counted repeats"
_UNSATISFIABLE = "no value fits it"
_PLACE = re.compile(r"(?:at )?(?P<line>\d+)\((?P<column>\d+)\): (?:failed to compile JSON schema: )?")
_LISTING = re.compile(r"\n *\d+ \| |\n *while processing|\n<non-verbose/>")
_CAUSES = {
    r"(?s).*regex parse error:\n +([^\n]*)\n.*\nerror: ([^\n]*).*": r"the pattern \1 cannot be read: \2",
    r"lookarounds not supported yet.* in regex (.*)": r"the pattern \1 has a word boundary or an inner anchor",
    r"Unsatisfiable schema: Regex is empty.*": f"{_UNSATISFIABLE}: its pattern, format and lengths exclude each other",
    r"Unsatisfiable schema: anyOf is empty": f"{_UNSATISFIABLE}: it leaves no value to choose",
    r"Unsatisfiable schema: (.*)": rf"{_UNSATISFIABLE}: \1",
    r"Invalid type: (.*)": r"\1 is no type; JSON has string, number, integer, boolean, array, object and null",
    r"Pointer '(.*)' does not exist": r"its $ref points to #\1, which does not exist",
    r"Resource '(.*)' is not present in a registry.*": r"it refers to \1, and other documents are never fetched",
    r"circular references with sibling keys.*|Schema intersection stack level exceeded": JOINS_RECURSIVE,
    r"oneOf constraints are not supported.*": "the variants of its oneOf overlap; use anyOf",
    r"Unimplemented keys: \[(.*)\]": r"a %json rule cannot enforce \1",
    r".*recursion limit exceeded.*": f"its JSON is nested deeper than the limit of {MAX_NESTING} levels",
    r"NoExtension(Bias)?": NO_TEXT_FITS,
    r"(?si).*(too ?complex|too many|fuel|too big|too large|max is|exceeded).*": _TOO_COMPLEX,
}


def cause_of(error: str) -> str:
    """Return the cause that an error of llguidance's gives, without its place and its listing of the grammar."""
    place = _PLACE.match(error)
    text = _LISTING.split(error[place.end() if place else 0 :])[0].strip()
    for pattern, cause in _CAUSES.items():
        match = re.fullmatch(pattern, text)
        if match:
            return printable(match.expand(cause), 400)
    return printable(text.partition("\n")[0].rstrip("."))


def place_of(error: str) -> str:
    """Return where in a Lark grammar an error is, as the start of a clause."""
    place = _PLACE.match(error)
    return f"at line {place['line']}, column {place['column']}, " if place else ""


def locate(root: Schema, cause: str, find_cause: Callable[[Schema], str | None]) -> str:
    """Return a clause that names the innermost field which has the schema's fault on its own, and the fault."""
    shared: Schema = {keyword: root[keyword] for keyword in ("$defs", "definitions", "x-guidance") if keyword in root}
    if find_cause(shared) is None:
        part, cause = _descend(root, cause, lambda schema: find_cause(schema | shared))
    else:  # a reference to another document spoils every part, even from a definition that the part does not use
        foreign = (part for part in walk(root) if not str(part.schema.get("$ref", "#")).startswith("#"))
        part = next(foreign, Subschema(root))
    return f"in the field {printable(part.field, 100)}, {cause}" if part.field else cause


def _descend(root: Schema, cause: str, find_cause: Callable[[Schema], str | None]) -> tuple[Subschema, str]:
    seen = {id(root)}
    part = Subschema(root)
    candidates = children(root, part)
    while candidates:
        child = candidates.pop(0)
        if id(child.schema) in seen:
            continue
        seen.add(id(child.schema))
        own_cause = find_cause(child.schema)
        if own_cause is not None and _explains(own_cause, cause, child):
            part = child
            cause = own_cause
            candidates = children(root, part)
    return part, cause


def _explains(own_cause: str, cause: str, child: Subschema) -> bool:
    if cause.startswith(_UNSATISFIABLE):
        return own_cause.startswith(_UNSATISFIABLE) and not child.is_optional
    return own_cause == cause
