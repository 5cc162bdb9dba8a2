"""Turns what tomllib and msgspec say of a scenario file into a message with the key, the value and the fix."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from layerswarm.common.errors import printable
from layerswarm.common.units import suggest

_LONGEST_VALUE = 80


class _Form(NamedTuple):
    """How a key is written."""

    example: str
    takes: str


def _time(example: str) -> _Form:
    return _Form(example, "a number with a unit, in quotes")


def _lengths(key: str) -> _Form:
    return _Form(f"{key} = 64", "a whole number from 1 to 524288, or the shortest and the longest, such as [16, 64]")


_FORMS = {
    "format": _Form("format = 1", "the number of the file's format, and this release reads format 1"),
    "model": _Form('model = "models/smol"', "a hub name or a folder, in quotes, with / between folders"),
    "precision": _Form('precision = "int8"', "a precision's name, in quotes"),
    "seed": _Form("seed = 2", "a whole number"),
    "duration": _time('duration = "30s"'),
    "nodes": _Form('nodes = [{ name = "a" }]', "a list of 1 to 64 tables, or a [[nodes]] header above each"),
    "name": _Form('name = "my-laptop"', "up to 32 letters, digits, _, . and -, in quotes, with no . or - in front"),
    "layers": _Form('layers = "0:10"', "the first layer and the one after the last, in quotes"),
    "memory": _Form('memory = "8GB"', "a number with a unit, in quotes"),
    "context": _Form("context = 4096", "a whole number from 1 to 524288"),
    "slowdown": _Form("slowdown = 1.5", "a number from 1 to 1000"),
    "nat": _Form("nat = true", "true or false"),
    "links": _Form('links = [{ delay = "20ms" }]', "a list of tables, or a [[links]] header above each"),
    "between": _Form('between = ["a", "b"]', "a list of one or two names"),
    "delay": _time('delay = "20ms"'),
    "jitter": _time('jitter = "5ms"'),
    "bandwidth": _Form('bandwidth = "20Mbit"', "a number with a unit, in quotes"),
    "load": _Form("[load]", "one table"),
    "clients": _Form("clients = 2", "a whole number from 1 to 64"),
    "arrivals_per_second": _Form("arrivals_per_second = 0.5", "a number above 0, up to 100"),
    "prompt_tokens": _lengths("prompt_tokens"),
    "answer_tokens": _lengths("answer_tokens"),
    "wait": _time('wait = "30s"'),
    "events": _Form("[[events]]", "a list of tables, each with at and action"),
    "at": _time('at = "10s"'),
    "action": _Form('action = "kill"', "an action's name, in quotes"),
    "node": _Form('node = "a"', 'one name, in quotes; for several, write nodes = ["a", "b"]'),
    "events.nodes": _Form('nodes = ["a", "b"]', "a list of names"),
    "lasting": _time('lasting = "5s"'),
    "every": _time('every = "10s"'),
    "expect": _Form("[expect]", "one table"),
    "finished": _Form("finished = 0.95", "a share from 0 to 1, where 0.95 is 95 %"),
    "matches_reference": _Form("matches_reference = true", "true or false"),
    "covered": _Form("covered = 0.95", "a share from 0 to 1, where 0.95 is 95 %"),
    "tokens_per_second": _Form("tokens_per_second = 2.5", "a number, 0 or more"),
    "first_token_p95": _time('first_token_p95 = "5s"'),
    "longest_pause": _time('longest_pause = "5s"'),
}
_SYNONYMS = {"version": "format", "ram": "memory", "latency": "delay", "time": "at", "type": "action", "for": "lasting"}
# The first of these that a line with a syntax error matches is the likely mistake.
_SLIPS = (
    (r"[\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb]", 'Text needs straight quotes, as in "20ms".'),
    (r"[^\S \t]|[\u200b\ufeff]", "It has a space that is not a plain one. Type it again."),
    (r"\\", "Paths need / in place of \\."),
    (r"^\s*```", "Remove the lines with ``` around the scenario."),
    (r"^\s*(//|;)", "A comment begins with #."),
    (r"(^|[{,])\s*[\w-]+\s*:", "Put = between a key and its value, not a colon."),
    (r"=\s*(True|False|TRUE|FALSE)\b", "Write true and false in lower case."),
    (r"=\s*\d+,\d", "Write a number with a decimal point, and without commas."),
    (r'\{[^}]*$|,\s*\}|\{.*"\s+\w+\s*=', "Keep each { ... } on one line, with commas only between its keys."),
)


def explain_syntax(message: str, text: str) -> str:
    """Add the line that tomllib's message points at, and the likely fix."""
    position = re.search(r"\(at line (\d+), column (\d+)\)$", message)
    lines = text.rstrip().split("\n")
    line = lines[min(int(position[1]), len(lines)) - 1] if position else lines[-1]
    column = int(position[2]) if position else len(line)
    fix = _likely_fix(message, line[:1000], column)
    return f"{printable(message)}. {fix} That line is: {printable(line.strip(), 2 * _LONGEST_VALUE)}"


def _likely_fix(message: str, line: str, column: int) -> str:
    if re.match("Cannot (overwrite|declare|mutate|redefine)|Duplicate", message):
        return "Give each key once in its table. Each node, link and event has a [[...]] header of its own."
    if message.startswith(("Unclosed array", "Invalid value")) and "=" not in line[:column]:
        return "A list needs a comma after each entry, and a ] at its end."
    advice = [fix for pattern, fix in _SLIPS if re.search(pattern, line)][:1]
    keys = [key for key in re.findall(r"\b(\w+)\s*[=:]", line[:column]) if key in _FORMS]
    if keys:
        advice.append(f"Write it as in {_FORMS[keys[-1]].example}.")
    return " ".join(advice) or "A line holds key = value, a [header] or a # comment."


def explain_invalid(
    message: str,
    document: Mapping[str, Any],
    keys: Mapping[str, Sequence[str]],
    choices: Mapping[str, Sequence[str]],
) -> str:
    """Put the place first, counting tables from 1. `keys` are those of each table, and "" is the top of the file."""
    located = re.fullmatch(r"(.*) - at `\$\.([\w.\[\]]+)`", message, re.DOTALL)
    problem = located[1] if located else message
    path = located[2] if located else ""
    table = re.split(r"[.\[]", path)[0]
    if "." in path:
        path = re.sub(r"\[\d+\]$", "", path)  # a key's list is shown whole
    key = re.sub(r"\[\d+\]", "", path).rpartition(".")[2]
    unknown = re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL)
    missing = re.fullmatch(r"Object missing required field `(\w+)`", problem)
    if unknown:
        problem = _explain_unknown(unknown[1], table if table in keys else "", keys)
    elif missing:
        problem = f"{missing[1]} is missing. Add it, as in {_FORMS[missing[1]].example}."
    elif problem.startswith("'"):  # from a parser of units, which names the value and the fix
        problem = printable(problem, 500)
    else:
        value = _value_at(document, path if "." in path else key)
        problem = explain_value(key, value, table)
        if key in choices and isinstance(value, str):
            problem = f"there is no {key} '{printable(value, 40)}'. {suggest(value, choices[key])}"
    place = re.sub(r"\[(\d+)\]", lambda match: f" {int(match[1]) + 1}", path).replace(".", ", ")
    return f"{place}: {problem}" if place else problem


def explain_value(key: str, value: object, table: str = "") -> str:
    """Say how a key is written, beside how it was."""
    form = _FORMS.get(f"{table}.{key}") or _FORMS[key]
    typed = _as_toml(value)
    shown = printable(typed, _LONGEST_VALUE) + ("..." if len(typed) > _LONGEST_VALUE else "")
    return f"Write it as in {form.example}, not {key} = {shown}. It takes {form.takes}."


def _explain_unknown(key: str, table: str, keys: Mapping[str, Sequence[str]]) -> str:
    homes = [_header(name) for name, known in keys.items() if key in known]
    meant = _SYNONYMS.get(key.lower())
    advice = suggest(meant if meant and meant in keys[table] else key, keys[table])
    if homes and not {f"{key}s", key.removesuffix("s")} & set(keys[table]):
        return f"there is no key '{key}' here. It belongs {' or '.join(homes)}."
    return f"there is no key '{printable(key, 40)}'. {advice}"


def _header(table: str) -> str:
    if not table:
        return "at the top of the file, above the first [header]"
    return f"under [{table}]" if table in ("load", "expect") else f"under [[{table}]]"


def _value_at(document: Mapping[str, Any], path: str) -> object:
    value: Any = document
    for step in re.findall(r"\w+", path):
        value = value[int(step) if step.isdigit() else step]
    return value


def _as_toml(value: object, depth: int = 0) -> str:
    if isinstance(value, list | dict) and depth > 2:
        return "..."
    if isinstance(value, list):
        return f"[{', '.join(_as_toml(each, depth + 1) for each in value)}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_as_toml(each, depth + 1)}' for key, each in value.items())} }}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)
