"""What programs can rely on in the layerswarm that this imports: its public library, commands, bodies and metrics.

Each subject has facts that must stay true, and the arguments that it needs, which must not grow.
"""

import asyncio
import enum
import inspect
import re
from types import SimpleNamespace

import aiohttp
import msgspec
import typer

import layerswarm.client
from layerswarm.cli.app import app
from layerswarm.client.options import Options
from layerswarm.gateway import bodies
from layerswarm.node.metrics import serve_metrics
from layerswarm.protocol.address import Address
from layerswarm.protocol.messages import Description
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.processes import LocalSwarm, NodeProcess
from layerswarm.sim_net.shaping import Shape, ShapedSwarm
from layerswarm.sim_net.virtual import VirtualNode, VirtualSwarm
from support.release.messages import LEAST_OFFER

CLASSES = [getattr(layerswarm.client, name) for name in layerswarm.client.__all__]
CLASSES += [LocalSwarm, NodeProcess, Shape, ShapedSwarm, VirtualNode, VirtualSwarm]
_PROTOCOLS = {"__enter__", "__aenter__", "__iter__", "__next__", "__aiter__", "__anext__", "__await__"}


def _subject(facts, needs=()):
    return {"facts": sorted(set(facts)), "needs": sorted(needs)}


def _default_facts(name, default):
    """Only a plain value is spelled alike by both releases."""
    plain = default.value if isinstance(default, enum.Enum) else default
    return [f"{name} defaults to {plain!r}"] if isinstance(plain, bool | int | float | str | None) else []


def _function(function):
    facts = ["is async" if inspect.iscoroutinefunction(function) else "is not async"]
    needs = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append(f"takes {each.kind.description}")
            continue
        if each.name == "self":
            continue
        facts += [f"takes {each.name}", *_default_facts(each.name, each.default)]
        if each.kind != each.KEYWORD_ONLY:
            facts.append(f"{each.name} is argument {place}")
        if each.default is each.empty:
            needs.append(each.name)
    return _subject(facts, needs)


def _members(kind):
    """Return what layerswarm's own classes give an instance, with None for an attribute that is no method."""
    members = {}
    for base in reversed([each for each in kind.__mro__ if each.__module__.startswith("layerswarm.")]):
        members |= dict.fromkeys(re.findall(r"\bself\.(\w+)", inspect.getsource(base)))
        members |= dict.fromkeys(inspect.get_annotations(base))
        members |= vars(base)
    return {name: getattr(kind, name, None) for name in members if name in _PROTOCOLS or not name.startswith("_")}


def _library():
    subjects = {"run_in_virtual_time()": _function(run_in_virtual_time)}
    for kind in CLASSES:
        members = _members(kind)
        bases = [each for each in (*CLASSES, Exception, ValueError, tuple) if each in kind.__mro__[1:]]
        facts = [f"extends {base.__name__}" for base in bases] + [f"has {name}" for name in members]
        subjects[kind.__name__] = _subject(facts)
        if not issubclass(kind, Exception) and not kind.__name__.endswith("Stream"):  # only the library makes those
            subjects[f"{kind.__name__}()"] = _function(kind)
        for name, member in sorted(members.items()):
            if inspect.isfunction(member) and name not in _PROTOCOLS:
                subjects[f"{kind.__name__}.{name}()"] = _function(member)
    subjects["the options of a stream"] = _subject(f"takes {name}" for name in Options.__annotations__)
    return subjects


def _choices(parameter):
    kind = getattr(parameter, "type_descriptor", None) or parameter.type  # by the version of Typer
    return getattr(kind, "choices", None) or ()


def _commands(command, words):
    facts = []
    needs = []
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        name = f"argument {arguments.index(each)}" if each in arguments else each.opts[0]
        flags = [name] if each in arguments else [*each.opts, *each.secondary_opts]
        facts += [f"takes {flag}" for flag in flags] + _default_facts(name, each.default)
        facts += [f"{name} may be {choice}" for choice in _choices(each)]
        facts.append(f"{name} has no value" if getattr(each, "is_flag", False) else f"{name} has a value")
        if each.multiple:
            facts.append(f"{name} may be repeated")
        if each.envvar:
            facts.append(f"{name} is also {each.envvar}")
        if each.required:
            needs.append(name)
    subjects = {words: _subject(facts, needs)}
    for word, inner in getattr(command, "commands", {}).items():
        subjects |= _commands(inner, f"{words} {word}")
    return subjects


def _body(kind):
    fields = msgspec.structs.fields(kind)
    facts = [f"takes {each.encode_name}" for each in fields]
    return _subject(facts, [each.encode_name for each in fields if each.required])


def metric_names(text):
    """Return each of layerswarm's metrics with its type, and with each of its labels."""
    names = set(re.findall(r"^# TYPE (layerswarm_\w+ \w+)$", text, re.MULTILINE))
    for name, labels in re.findall(r"^(layerswarm_\w+)\{(.*)\} ", text, re.MULTILINE):
        names |= {f"{name} by {label}" for label in re.findall(r'(\w+)="', labels)}
    return names


async def _node_metrics():
    relay = SimpleNamespace(relayed_bytes=0)
    async with (
        serve_metrics(lambda: Description(LEAST_OFFER), relay, Address("127.0.0.1", 0)) as port,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http,
    ):
        health = await (await http.get("/health")).text()
        names = metric_names(await (await http.get("/metrics")).text())
    return _subject([f"/health gives {health}", *(f"/metrics has {name}" for name in names)])


def describe():
    subjects = _library() | _commands(typer.main.get_command(app), "layerswarm")
    subjects["POST /v1/chat/completions"] = _body(bodies.ChatBody)
    subjects["POST /v1/completions"] = _body(bodies.CompletionBody)
    subjects["a node's --metrics"] = asyncio.run(_node_metrics())
    return subjects
