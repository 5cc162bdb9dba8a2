"""`layerswarm doctor`."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from layerswarm.cli import options
from layerswarm.cli.friends.member import remembered_cache
from layerswarm.cli.options import option
from layerswarm.common.errors import LocalError, SwarmError, explain_missing_extra
from layerswarm.common.extras import has_extra
from layerswarm.common.system.loop import run_loop
from layerswarm.common.units import format_size
from layerswarm.protocol.transport.address import Address

if TYPE_CHECKING:
    from layerswarm.cli.doctor_checks import Finding

_LITTLE_BYTES = 10**9


def doctor(
    join: options.Join = None,
    listen: Annotated[
        str | None, option("--listen", "Where a node here listens (default: port 7447).", "HOST:PORT")
    ] = None,
    announce: options.Announce = None,
    secret_file: options.SecretFile = None,
    home: options.Home = None,
    verbose: options.Verbose = False,
    gpu: Annotated[bool, option("--gpu", "Only check and time each GPU, and print a report to send us.")] = False,
) -> None:
    """Check this machine and its way into a swarm, and say what to do about each problem."""
    from layerswarm.cli.doctor_checks import Finding, check_swarm
    from layerswarm.cli.gpu_report import report_on_gpus
    from layerswarm.client.discovery.connection import read_join
    from layerswarm.protocol.identity.secret import read_secret

    addresses = read_join(join)
    secret = read_secret(secret_file)
    port = Address.parse(listen) if listen else None
    announced = Address.parse(announce) if announce else None
    failed = []

    def show(finding: Finding) -> None:
        print(f"{finding.verdict:<5} {finding.check}: {finding.text}", flush=True)
        if finding.advice:
            print(f"      {finding.advice}", flush=True)
        if finding.verdict == "FAIL":
            failed.append(finding.check)

    async def show_swarm() -> None:
        async for finding in check_swarm(addresses, secret, port, announced, home):
            show(finding)

    for finding in report_on_gpus() if gpu else _check_machine(home):
        show(finding)
    if not failed and not gpu:
        run_loop(show_swarm())
    if failed:
        raise SwarmError(f"Failed: {', '.join(dict.fromkeys(failed))}.")


def _check_machine(home: Path | None) -> "Iterator[Finding]":
    import shutil

    from layerswarm.cli.doctor_checks import Finding
    from layerswarm.cli.gpu_report import check_gpus
    from layerswarm.cli.guest.system_checks import check_system
    from layerswarm.common.home import resolve_home
    from layerswarm.common.resources import usable_memory
    from layerswarm.common.system.facts import read_facts
    from layerswarm.model.cache import resolve_cache
    from layerswarm.protocol.identity.keystore import client_identity

    installed = f"layerswarm {metadata.version('layerswarm')} on Python {platform.python_version()}"
    try:
        folder = resolve_home(home)
        client_identity(folder)
    except (LocalError, OSError) as error:
        yield Finding("install", "FAIL", installed, f"{error} Choose a folder that you may write to with --home.")
        return
    if not has_extra("cpu"):
        advice = explain_missing_extra("Serving layers", "cpu")
        yield Finding("install", "warn", f"{installed}, without the engine; it can ask and relay", advice)
    else:
        yield Finding("install", "ok", f"{installed}, with the engine; state is in {folder}")

    try:
        cache = resolve_cache(os.environ.get("LAYERSWARM_CACHE") or remembered_cache(home), home)
    except LocalError as error:  # its disk may be unplugged
        yield Finding("cache", "warn", "a node could not store its layers", str(error))
        cache = folder
    memory = usable_memory()
    disk = shutil.disk_usage(cache if cache.exists() else folder).free
    device = f"{platform.machine()} CPU with {options.default_threads()} cores on {sys.platform}; "
    device += f"{format_size(memory.free_bytes)} of memory and {format_size(disk)} of disk are free"
    remedy = "close programs"
    if memory.limit_bytes is not None:
        device += f"; this container or service is limited to {format_size(memory.limit_bytes)} of memory"
        remedy = "raise that limit"
    if min(memory.free_bytes, disk) < _LITTLE_BYTES:
        yield Finding("device", "warn", device, f"A node needs more: {remedy}, or choose a disk with --cache.")
    else:
        yield Finding("device", "ok", device)
    yield from check_gpus()
    yield from check_system(read_facts())
