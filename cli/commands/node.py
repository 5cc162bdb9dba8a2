"""`layerswarm node`."""

import logging
import os
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from layerswarm.cli import options
from layerswarm.cli.friends.member import in_swarm
from layerswarm.cli.friends.node_options import with_options_of
from layerswarm.cli.node_process import run_node
from layerswarm.cli.options import option
from layerswarm.common.errors import LocalError, printable
from layerswarm.common.home import resolve_home
from layerswarm.common.units import parse_range, parse_rate, parse_size
from layerswarm.model.cache import resolve_cache
from layerswarm.protocol.identity.nickname import read_nickname
from layerswarm.protocol.identity.saved_swarm import SavedSwarm, saved_unless_told
from layerswarm.protocol.transport.address import DEFAULT_PORT, Address

if TYPE_CHECKING:
    from layerswarm.node.settings import Settings

log = logging.getLogger(__name__)

MODEL_HELP = "A hub name, NAME@REVISION, NAME:Q4_K_M, a folder or a GGUF file."
_LEAST_BYTES_PER_S = 125_000


class BackendName(StrEnum):
    """The values of `--backend`."""

    kernels = "kernels"
    torch = "torch"
    triton = "triton"
    wgpu = "wgpu"


class ExpertsPlaceName(StrEnum):
    """The values of `--experts-on`."""

    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"


class PriorityName(StrEnum):
    """The values of `--priority`."""

    low = "low"
    normal = "normal"


class Prepared(NamedTuple):
    """A node that is ready to run."""

    settings: "Settings"
    home: Path


def _as_kept(draft: str) -> str:
    """A remembered path must still hold when the node starts in another folder."""
    if draft.strip().lower() == "auto":
        return "auto"
    is_model = options.read_draft(draft) not in (None, "ngram")
    return os.path.abspath(draft) if is_model and os.path.exists(draft) else draft


def prepare_node(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    layers: Annotated[
        str | None, option("--layers", "Serve layers A to B-1 (default: those most needed).", "A:B")
    ] = None,
    name: Annotated[str | None, option("--name", "The name under which the model is offered.", "NAME")] = None,
    nickname: Annotated[str, option("--nickname", "What others see this node as, beside its id.", "NAME")] = "",
    precision: Annotated[
        options.PrecisionName | None,
        option("--precision", "Default: a GGUF's own values; else bf16 with --layers, or the best that fits."),
    ] = None,
    memory: Annotated[
        str | None, option("--memory", "The most that the process may use, or on a GPU the card.", "8GB")
    ] = None,
    context: Annotated[int | None, option("--context", "The longest stream to hold, in tokens.", "N", min=1)] = None,
    threads: options.Threads = None,
    device: Annotated[str, option("--device", "Where to compute.", "auto|cpu|cuda[:N]|wgpu[:N]|mps")] = "auto",
    backend: Annotated[BackendName | None, option("--backend", "Default: the fastest that the device has.")] = None,
    listen: Annotated[str, option("--listen", "Port 0 is any free port.", "HOST:PORT")] = f"0.0.0.0:{DEFAULT_PORT}",
    announce: options.Announce = None,
    join: options.Join = None,
    home: options.Home = None,
    cache: options.Cache = None,
    idle_timeout: Annotated[float, option("--idle-timeout", "Drop a silent client's session.", "SECONDS", min=1)] = 30,
    exit_with_stdin: Annotated[bool, option("--exit-with-stdin", "Stop when standard input closes.")] = False,
    secret_file: options.SecretFile = None,
    no_mdns: Annotated[bool, option("--no-mdns", "Neither look for nodes on this network nor show up there.")] = False,
    no_port_map: Annotated[bool, option("--no-port-map", "Do not ask the router for a port.")] = False,
    no_gradients: Annotated[bool, option("--no-gradients", "Let nobody train through this node.")] = False,
    relay_limit: Annotated[
        str, option("--relay-limit", "The most to relay for other nodes; 0 is none.", "RATE")
    ] = "20Mbit",
    transfer_limit: Annotated[
        str, option("--transfer-limit", "The most for weights between members, each way.", "RATE")
    ] = "400Mbit",
    spare_disk: Annotated[
        str, option("--spare-disk", "The most disk for layers that other members need; 0 is none.", "SIZE")
    ] = "20GB",
    uplink: Annotated[
        str | None, option("--uplink", "How fast this machine can send (default: measured).", "RATE")
    ] = None,
    metrics: Annotated[str | None, option("--metrics", "Serve /metrics and /health there.", "HOST:PORT")] = None,
    limit: Annotated[
        list[str] | None, option("--limit", "Change a limit on peers, such as links=2000. May be repeated.", "NAME=N")
    ] = None,
    when_idle: Annotated[
        bool, option("--when-idle", "Pause while your programs need the machine, or it runs on battery.")
    ] = False,
    priority: Annotated[PriorityName, option("--priority", "low lets your programs go first.")] = PriorityName.low,
    verbose: options.Verbose = False,
    keep_awake: Annotated[bool, option("--keep-awake", "Put off the machine's sleep while the node computes.")] = False,
    draft: Annotated[
        str,
        option(
            "--draft",
            "What drafts for distant streams: auto, ngram, none, or a small model.",
            "MODEL",
            callback=_as_kept,
        ),
    ] = "auto",
    experts_on: Annotated[
        ExpertsPlaceName, option("--experts-on", "With a GPU. auto takes the CPU if the swarm lacks layers.")
    ] = ExpertsPlaceName.auto,
    host_memory: Annotated[
        str | None, option("--host-memory", "The most main memory to use for experts beside a card.", "48GB")
    ] = None,
    *,
    swarm: SavedSwarm | None = None,
) -> Prepared:
    """Check a node's options. All parameters but `swarm` are the options of `node`, `create` and `join`."""
    from layerswarm.engine.devices.selection import read_device
    from layerswarm.node.p2p.addresses import is_wildcard
    from layerswarm.node.settings import Serving, Settings
    from layerswarm.protocol.identity.secret import read_secret

    device = read_device(device)
    if model is None and layers is not None:
        raise LocalError("--layers needs a model: layerswarm node MODEL --layers A:B")
    uplink_bytes_per_s = None if uplink is None else min(parse_rate(uplink), 1e12)
    if uplink_bytes_per_s == 0:
        raise LocalError("--uplink must be above 0, such as 20Mbit.")
    transfer_bytes_per_s = parse_rate(transfer_limit)
    if transfer_bytes_per_s < _LEAST_BYTES_PER_S:
        raise LocalError("--transfer-limit must be at least 1Mbit.")
    announced = Address.parse(announce) if announce else None
    if announced is not None and is_wildcard(announced.host):
        raise LocalError(f"Nobody can dial {announced.host}. Give --announce the address that others reach you at.")
    serving = None
    if model is not None:
        serving = Serving(
            model=model,
            cache=resolve_cache(cache, home),
            layers=None if layers is None else parse_range(layers),
            name=name,
            precision=precision.value if precision else None,
            backend=backend.value if backend else None,
            memory_bytes=None if memory is None else parse_size(memory),
            context=context,
            threads=threads or options.default_threads(),
            idle_timeout_s=idle_timeout,
            uplink_bytes_per_s=uplink_bytes_per_s,
            device=device,
            transfer_bytes_per_s=transfer_bytes_per_s,
            spare_bytes=0 if spare_disk.strip() == "0" else parse_size(spare_disk),
            gradients=not no_gradients,
            draft=options.read_draft(draft),
            experts_on=experts_on.value,
            host_memory_bytes=None if host_memory is None else parse_size(host_memory),
        )
    listening = Address.parse(listen)
    if listening.scheme:
        raise LocalError("--listen takes HOST:PORT. Give the reverse proxy's URL to --announce.")
    relay_bytes_per_s = 0 if relay_limit.strip() == "0" else parse_rate(relay_limit)
    if 0 < relay_bytes_per_s < _LEAST_BYTES_PER_S:
        raise LocalError("--relay-limit must be at least 1Mbit, or 0 to relay for nobody.")
    settings = Settings(
        serving,
        listening,
        announced,
        [Address.parse(each) for each in join or ()],
        secret=read_secret(secret_file),
        mdns=not no_mdns,
        port_map=not no_port_map,
        relay_bytes_per_s=relay_bytes_per_s,
        metrics=Address.parse(metrics) if metrics else None,
        when_idle=when_idle,
        keep_awake=keep_awake,
        low_priority=priority == PriorityName.low,
        nickname=read_nickname(nickname),
    )
    if swarm is not None:
        settings = in_swarm(settings, swarm)
    settings = replace(settings, limits=settings.usual_limits.changed(limit or ()))
    return Prepared(settings, resolve_home(home))


@with_options_of(prepare_node)
def node(**given: Any) -> None:
    """Serve layers of a model to the swarm. Without a model, only help peers to find and reach each other."""
    saved = saved_unless_told(given["join"], given["secret_file"], given["home"])
    settings, home = prepare_node(**given, swarm=saved)
    if saved is not None:
        log.info("This node is in the saved swarm of %s.", printable(saved.invite.name, 100))
    run_node(settings, home, given["exit_with_stdin"])
