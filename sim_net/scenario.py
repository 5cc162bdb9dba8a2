"""A scenario file, read and checked before any process starts. docs/simulator.md describes the format."""

import re
import tomllib
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from layerswarm.protocol.errors import LocalError, printable
from layerswarm.protocol.messages import Precision
from layerswarm.protocol.units import parse_duration, parse_range, parse_rate, parse_size, suggest

CLIENTS = "clients"
MAX_NODES = 64
SHIPPED = ("lan", "internet", "churn", "mixed-hardware")
_MAX_FILE_BYTES = 1 << 20


class Seconds(float):
    pass


class Rate(float):
    pass


class Size(int):
    pass


class Layers(tuple[int, ...]):
    pass


_PARSERS: dict[type, Callable[[str], Any]] = {
    Seconds: parse_duration,
    Rate: parse_rate,
    Size: parse_size,
    Layers: parse_range,
}
Action = Literal["join", "leave", "kill", "freeze", "partition", "heal", "churn"]
# A range of these is a list: msgspec 0.x crashes on a union of a bounded int and a fixed tuple.
Tokens = Annotated[int, Meta(ge=1, le=1 << 19)]
Share = Annotated[float, Meta(ge=0, le=1)]


class _Table(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class NodeSpec(_Table, kw_only=True):
    name: Annotated[str, Meta(pattern=r"\A\w[\w.-]{0,31}\Z")]
    layers: Layers | None = None
    memory: Size | None = None
    precision: Precision | None = None
    context: Tokens | None = None
    slowdown: Annotated[float, Meta(ge=1, le=1000)] = 1.0
    nat: bool = False


class LinkSpec(_Table, kw_only=True):
    between: Annotated[list[str], Meta(max_length=2)] = []  # none is every link, and one every link of that end
    delay: Seconds = Seconds(0)
    jitter: Seconds = Seconds(0)
    bandwidth: Rate = Rate("inf")


class Load(_Table, kw_only=True):
    clients: Annotated[int, Meta(ge=1, le=64)] = 1
    arrivals_per_second: Annotated[float, Meta(gt=0, le=100)] | None = None  # None: each asks again when it is done
    prompt_tokens: Tokens | list[Tokens] = 32
    answer_tokens: Tokens | list[Tokens] = 32
    wait: Seconds = Seconds(30)


class Event(_Table, kw_only=True):
    at: Seconds
    action: Action
    node: str | None = None
    nodes: list[str] = []
    lasting: Seconds | None = None
    every: Seconds | None = None

    @property
    def names(self) -> list[str]:
        return self.nodes if self.node is None else [self.node, *self.nodes]


class Expectations(_Table, kw_only=True):
    finished: Share = 1.0
    matches_reference: bool = True
    covered: Share | None = None
    tokens_per_second: Annotated[float, Meta(ge=0)] | None = None
    first_token_p95: Seconds | None = None
    longest_pause: Seconds | None = None


class Scenario(_Table, kw_only=True):
    format: Literal[1] = 1
    model: str | None = None
    precision: Precision | None = None
    seed: int = 0
    duration: Seconds = Seconds(30)
    nodes: Annotated[list[NodeSpec], Meta(min_length=1, max_length=MAX_NODES)]
    links: list[LinkSpec] = []
    load: Load = msgspec.field(default_factory=Load)
    events: list[Event] = []
    expect: Expectations = msgspec.field(default_factory=Expectations)

    def is_late(self, name: str) -> bool:
        """A node whose first event is a `join` is not there at the start."""
        own = sorted((event for event in self.events if name in event.names), key=lambda event: event.at)
        return bool(own) and own[0].action == "join"


_TABLES: dict[str, type[Struct]] = {"": Scenario, "nodes": NodeSpec, "links": LinkSpec, "load": Load}
_TABLES |= {"events": Event, "expect": Expectations}
_EXAMPLES = {
    "nodes": '[[nodes]] for a table, or nodes = ["a", "b"] in an event',
    "links": "[[links]]",
    "events": "[[events]]",
    "load": "[load]",
    "expect": "[expect]",
    "name": 'name = "my-laptop", with no spaces',
    "between": 'between = ["a", "b"]',
    "at": 'at = "10s"',
    "action": 'action = "kill"',
    "node": 'node = "a"',
    **{key: f"{key} = 0.95" for key in ("covered", "finished", "arrivals_per_second")},
    **{key: f"{key} = 2" for key in ("slowdown", "clients", "seed", "tokens_per_second")},
    **{key: f"{key} = 64" for key in ("context", "prompt_tokens", "answer_tokens")},
    **{key: f"{key} = true" for key in ("nat", "matches_reference")},
}
_CHOICES = {"action": get_args(Action), "precision": get_args(Precision)}


def read_scenario(name: str) -> Scenario:
    shown, path = printable(name), Path(name)
    is_shipped = name in SHIPPED and not path.is_file()
    try:
        with (resources.files(__package__) / "scenarios" / f"{name}.toml" if is_shipped else path).open("rb") as file:
            if len(content := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
                raise LocalError("it is larger than 1 MiB.")
        scenario = msgspec.convert(tomllib.loads(content.decode("utf-8-sig")), Scenario, dec_hook=_read_unit)
        _check(scenario)
    except OSError as error:
        raise LocalError(f"Cannot read the scenario {shown}: {error.strerror}. {suggest(name, SHIPPED)}") from None
    except UnicodeError:
        raise LocalError(f"{shown} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LocalError(
            f'{shown} is not valid TOML: {error}. Text needs straight quotes, as in "20ms", and paths need /.'
        ) from None
    except msgspec.ValidationError as error:
        raise LocalError(f"{shown}: {_explain(str(error))}") from None
    except LocalError as error:
        raise LocalError(f"{shown}: {error}") from None
    return scenario


def _read_unit(kind: type, value: Any) -> Any:
    try:
        return kind(_PARSERS[kind](str(value)))
    except LocalError as error:
        raise ValueError(str(error)) from None


def _explain(message: str) -> str:
    """Put the place first, counting tables from 1, and add the likely fix."""
    problem, _, path = message.partition(" - at `$.")
    path = path.removesuffix("`")
    place = re.sub(r"\[(\d+)\]", lambda match: f" {int(match[1]) + 1}", path).replace(".", ", ")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
        key, known = unknown[1], _TABLES[path.partition("[")[0]].__struct_fields__
        problem = f"there is no key '{printable(key, 40)}'. {suggest(key, known)}"
    elif (value := re.fullmatch(r"Invalid enum value '(.*)'", problem)) and (
        key := path.rpartition(".")[2]
    ) in _CHOICES:
        problem = f"there is no {key} '{printable(value[1], 40)}'. {suggest(value[1], _CHOICES[key])}"
    elif missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        problem = f"{missing[1]} is missing. Add it, as in {_EXAMPLES[missing[1]]}."
    elif path == "format":
        problem = "this release reads format 1."
    elif problem.startswith("Expected") and (key := re.sub(r"\[\d+\]", "", path).rpartition(".")[2]) in _EXAMPLES:
        bound = f"{problem}. " if re.search("[<>]=? ", problem) else ""
        problem = f"{bound}Write it as in {_EXAMPLES[key]}."
    return f"{place}: {printable(problem)}" if place else printable(problem)


def _check(scenario: Scenario) -> None:
    names = [node.name for node in scenario.nodes]
    if not 0 < scenario.duration <= 86_400:
        raise LocalError("duration: it must be above 0, and at most 24h.")
    for number, name in enumerate(names, 1):
        if name == CLIENTS or name in names[: number - 1]:
            raise LocalError(f"nodes {number}, name: '{name}' is taken. Choose another.")
    for number, link in enumerate(scenario.links, 1):
        _check_names(f"links {number}", link.between, [*names, CLIENTS])
        if link.bandwidth < 1000 or link.delay + link.jitter > 0.4:
            raise LocalError(
                f"links {number}: give a bandwidth of 8kbit or more, and at most 400ms of delay and jitter."
            )
    for number, event in enumerate(scenario.events, 1):
        place = f"events {number}"
        _check_names(place, event.names, names)
        if event.at > scenario.duration:
            raise LocalError(f"{place}, at: that is after the end. Raise duration, which is {scenario.duration:g}s.")
        if not event.names and event.action not in ("heal", "churn"):
            raise LocalError(f'{place}: {event.action} needs node = "NAME", or nodes = ["NAME", ...].')
        if (event.action == "churn") != (event.every is not None) or (event.every is not None and event.every < 1):
            raise LocalError(f'{place}: churn, and only churn, takes a time of at least 1s, such as every = "10s".')
        if event.lasting is not None and event.action in ("join", "heal"):
            raise LocalError(f"{place}, lasting: {event.action} takes none.")
    for key in ("prompt_tokens", "answer_tokens"):
        if isinstance(lengths := getattr(scenario.load, key), list) and (len(lengths) != 2 or lengths[0] > lengths[1]):
            raise LocalError(f"load, {key}: write one length, or the shortest and the longest, such as [16, 64].")


def _check_names(place: str, given: list[str], known: list[str]) -> None:
    if (unknown := next((name for name in given if name not in known), None)) is not None:
        raise LocalError(f"{place}: there is no node '{printable(unknown, 40)}'. {suggest(unknown, known)}")
