"""The `layerswarm` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import logging
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from layerswarm.cli.commands import (
    cache,
    chat,
    doctor,
    finetune,
    fingerprint,
    gateway,
    node,
    plan,
    reputation,
    secret,
    sim,
    status,
)
from layerswarm.cli.console import prepare_streams, show_logs
from layerswarm.cli.friends import create, invite, join
from layerswarm.cli.guest import pause, service
from layerswarm.cli.variables import Commands, variables_behind
from layerswarm.common.errors import SwarmError, explain_missing_extra, explaining_os_errors
from layerswarm.common.system.console import take_closing_for_sigterm
from layerswarm.protocol.identity.invite import hide_invites

log = logging.getLogger(__name__)

_NODE_PACKAGES = {"numba", "llvmlite", "gguf", "torch"}
# The others were set for other programs. They would switch the compiler off, slow the kernels or print dumps.
_NUMBA_SETTINGS = {"NUMBA_CACHE_DIR", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"}

app = typer.Typer(
    cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    sim.sim,
    create.create,
    join.join,
    chat.chat,
    invite.invite,
    invite.leave,
    pause.pause,
    pause.resume,
    node.node,
    gateway.gateway,
    finetune.finetune,
    status.status,
    doctor.doctor,
    plan.plan,
    secret.secret,
    reputation.reputation,
    fingerprint.fingerprint,
):
    first_sentence = (command.__doc__ or "").partition("\n")[0].partition(". ")[0]
    app.command(short_help=first_sentence.rstrip(".") + ".")(command)
app.add_typer(service.app, name="service")
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"layerswarm {metadata.version('layerswarm')}")
        raise typer.Exit


@app.callback()
def _common(
    verbose: Annotated[bool, typer.Option("--verbose", envvar="LAYERSWARM_VERBOSE", help="Log in detail.")] = False,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run a language model that is too big for one machine on the machines of friends or volunteers."""
    show_logs(verbose)


def _prepare_environment() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here uses NumPy's BLAS, whose threads cost memory
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in [name for name in os.environ if name.startswith("NUMBA_") and name not in _NUMBA_SETTINGS]:
        del os.environ[name]
    key_log = os.environ.get("SSLKEYLOGFILE")
    if key_log:  # virus scanners set it, and aiohttp opens it when imported
        try:
            open(key_log, "ab").close()
        except OSError as error:
            log.warning("SSLKEYLOGFILE is ignored, since it cannot be written: %s.", error.strerror)
            del os.environ["SSLKEYLOGFILE"]


def run(command: Callable[..., object] = app) -> None:
    prepare_streams()
    take_closing_for_sigterm()
    _prepare_environment()
    try:
        with explaining_os_errors():
            command(prog_name="layerswarm", windows_expand_args=False)  # a prompt's * and $ are not Typer's to replace
    except SwarmError as error:
        for name in variables_behind(str(error), os.environ, sys.argv[1:]):
            log.info("%s is set in the environment.", name)
        sys.exit(f"Error: {hide_invites(str(error))}")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package == "matplotlib":
            sys.exit(f"Error: {explain_missing_extra('Drawing', 'plot')}")
        if package not in _NODE_PACKAGES:
            raise
        sys.exit(f"Error: {explain_missing_extra('Running layers', 'node' if package == 'torch' else 'cpu')}")
