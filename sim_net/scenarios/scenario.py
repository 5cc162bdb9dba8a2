"""A scenario file, read and checked before any process starts. docs/simulator.md describes the format."""

import io
import sys
import tomllib
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.units import parse_duration, parse_range, parse_rate, parse_size, suggest
from layerswarm.protocol.messages import Precision
from layerswarm.sim_net.scenarios.errors import explain_invalid, explain_syntax, explain_value

CLIENTS = "clients"
MAX_NODES = 64
SHIPPED = ("lan", "internet", "churn", "mixed-hardware")
_MAX_FILE_BYTES = 1 << 20


class Seconds(float):
    """A time, which the file writes with a unit, such as "20ms"."""


class Rate(float):
    """Bytes per second, which the file writes with a unit, such as "20Mbit"."""


class Size(int):
    """Bytes, which the file writes with a unit, such as "8GB"."""


class Layers(tuple[int, ...]):
    """A range of layers, which the file writes as "0:10"."""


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
    """A `[[nodes]]` table: one node's machine, and its layers unless it chooses its own."""

    name: Annotated[str, Meta(pattern=r"\A\w[\w.-]{0,31}\Z")]
    layers: Layers | None = None
    memory: Size | None = None
    precision: Precision | None = None
    context: Tokens | None = None
    slowdown: Annotated[float, Meta(ge=1, le=1000)] = 1.0
    nat: bool = False


class LinkSpec(_Table, kw_only=True):
    """A `[[links]]` table: the delay and bandwidth of some links, in each direction."""

    between: Annotated[list[str], Meta(max_length=2)] = []  # none is every link, and one every link of that end
    delay: Seconds = Seconds(0)
    jitter: Seconds = Seconds(0)
    bandwidth: Rate = Rate("inf")


class Load(_Table, kw_only=True):
    """The `[load]` table: how many clients ask, how often, and at what length."""

    clients: Annotated[int, Meta(ge=1, le=64)] = 1
    arrivals_per_second: Annotated[float, Meta(gt=0, le=100)] | None = None  # None: each asks again when it is done
    prompt_tokens: Tokens | list[Tokens] = 32
    answer_tokens: Tokens | list[Tokens] = 32
    wait: Seconds = Seconds(30)


class Event(_Table, kw_only=True):
    """An `[[events]]` table: what happens to some nodes, and when."""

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
    """The `[expect]` table: what a run must reach to pass. What is None is not checked."""

    finished: Share = 1.0
    matches_reference: bool = True
    covered: Share | None = None
    tokens_per_second: Annotated[float, Meta(ge=0, le=sys.float_info.max)] | None = None
    first_token_p95: Seconds | None = None
    longest_pause: Seconds | None = None


class _Versioned(Struct):
    format: Literal[1] = 1


class Scenario(_Table, kw_only=True):
    """A whole scenario file: a swarm, its load, what befalls it, and what is expected of it."""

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


_TABLES: dict[str, type[Struct]] = {
    "": Scenario,
    "nodes": NodeSpec,
    "links": LinkSpec,
    "load": Load,
    "events": Event,
    "expect": Expectations,
}
_KEYS = {name: table.__struct_fields__ for name, table in _TABLES.items()}
_CHOICES = {"action": get_args(Action), "precision": get_args(Precision)}


def read_scenario(name: str) -> Scenario:
    shown = printable(name)
    path = Path(name)
    is_shipped = name in SHIPPED and not path.is_file()
    try:
        source = resources.files(__package__) / f"{name}.toml" if is_shipped else path
        with source.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
            if len(content) > _MAX_FILE_BYTES:
                raise LocalError("it is larger than 1 MiB.")
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
        scenario = _convert(tomllib.loads(text))
        _check(scenario)
    except OSError as error:
        raise LocalError(f"Cannot read the scenario {shown}: {error.strerror}. {suggest(name, SHIPPED)}") from None
    except UnicodeError:
        raise LocalError(f"{shown} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise LocalError(f"{shown} is not valid TOML: {explain_syntax(str(error), text)}") from None
    except (RecursionError, ValueError):
        raise LocalError(f"{shown} has lists that are nested too deeply, or a number with too many digits.") from None
    except LocalError as error:
        raise LocalError(f"{shown}: {error}") from None
    return scenario


def _convert(document: dict[str, Any]) -> Scenario:
    """A number or a boolean in quotes means the same as without them."""
    try:
        # The format comes first, since a later one may have keys that this release lacks.
        msgspec.convert(document, _Versioned, strict=False)
        return msgspec.convert(document, Scenario, strict=False, dec_hook=_read_unit)
    except msgspec.ValidationError as error:
        raise LocalError(explain_invalid(str(error), document, _KEYS, _CHOICES)) from None


def _read_unit(kind: type, value: Any) -> Any:
    try:
        return kind(_PARSERS[kind](str(value)))
    except LocalError as error:
        raise ValueError(str(error)) from None


def _check(scenario: Scenario) -> None:
    names = [node.name for node in scenario.nodes]
    if not 0 < scenario.duration <= 86_400:
        raise LocalError(f"duration: it must be above 0, and at most 24h, not {scenario.duration:g}s.")
    if scenario.model and not scenario.model.isprintable():  # TOML reads the \t of C:\temp as a tab
        raise LocalError(f"model: {explain_value('model', scenario.model)}")
    for number, name in enumerate(names, 1):
        if name == CLIENTS or name in names[: number - 1]:
            raise LocalError(f"nodes {number}, name: '{name}' is taken. Choose another.")
    for number, link in enumerate(scenario.links, 1):
        _check_link(f"links {number}", link, names)
    for number, event in enumerate(scenario.events, 1):
        _check_event(f"events {number}", event, names, scenario.duration)
    for key in ("prompt_tokens", "answer_tokens"):
        lengths = getattr(scenario.load, key)
        if isinstance(lengths, list) and (len(lengths) != 2 or lengths[0] > lengths[1]):
            raise LocalError(f"load, {key}: {explain_value(key, lengths)}")


def _check_link(place: str, link: LinkSpec, names: list[str]) -> None:
    _check_names(place, link.between, [*names, CLIENTS])
    if link.bandwidth < 1000:
        raise LocalError(f"{place}, bandwidth: give 8kbit or more, not {8 * link.bandwidth / 1000:g}kbit.")
    if link.delay + link.jitter > 0.4:
        raise LocalError(
            f"{place}: give at most 400ms of delay and jitter together, "
            f"not {1000 * link.delay:g}ms and {1000 * link.jitter:g}ms."
        )


def _check_event(place: str, event: Event, names: list[str], duration_s: float) -> None:
    _check_names(place, event.names, names)
    if event.at > duration_s:
        raise LocalError(
            f"{place}, at: that is after the end. Lower at, which is {event.at:g}s, "
            f"or raise duration, which is {duration_s:g}s."
        )
    if not event.names and event.action not in ("heal", "churn"):
        raise LocalError(f'{place}: {event.action} needs node = "NAME", or nodes = ["NAME", ...].')
    if event.action == "churn" and event.every is None:
        raise LocalError(f'{place}: every is missing, which churn needs. Add it, as in every = "10s".')
    if event.action != "churn" and event.every is not None:
        raise LocalError(f'{place}, every: only churn takes it, not {event.action}. Remove every = "{event.every:g}s".')
    if event.every is not None and event.every < 1:
        raise LocalError(f"{place}, every: give at least 1s, not {event.every:g}s.")
    if event.lasting is not None and event.action in ("join", "heal"):
        raise LocalError(f'{place}, lasting: {event.action} takes none. Remove lasting = "{event.lasting:g}s".')


def _check_names(place: str, given: list[str], known: list[str]) -> None:
    unknown = next((name for name in given if name not in known), None)
    if unknown is not None:
        raise LocalError(f"{place}: there is no node '{printable(unknown, 40)}'. {suggest(unknown, known)}")
