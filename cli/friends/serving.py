"""What `create` and `join` share: saving a swarm, and running this machine's node in it."""

import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from layerswarm.cli.commands.node import prepare_node
from layerswarm.cli.console import track
from layerswarm.cli.friends.member import is_node_running, wait_for_node_to_stop
from layerswarm.cli.friends.node_options import for_any_model, format_options, recall
from layerswarm.cli.node_process import run_node
from layerswarm.cli.options import option
from layerswarm.common.errors import LocalError, printable
from layerswarm.common.system.loop import run_loop
from layerswarm.protocol.identity.invite import Invite
from layerswarm.protocol.identity.saved_swarm import SavedSwarm, load_swarm, restore_swarm, save_swarm
from layerswarm.protocol.transport.address import Address

if TYPE_CHECKING:
    from layerswarm.node.settings import Settings

log = logging.getLogger(__name__)

ForgetOptions = Annotated[bool, option("--forget-options", "Do not use the node's options from earlier starts.")]


def succeed(before: SavedSwarm | None, invite: Invite) -> SavedSwarm:
    """Return the swarm to save for an invite, with all that still holds of the one saved before."""
    if before is None:
        return SavedSwarm(invite)
    if before.secret == invite.secret:
        invite = replace(invite, addresses=tuple(dict.fromkeys([*before.addresses, *invite.addresses])))
    if before.invite.fingerprint == invite.fingerprint:
        return replace(before, invite=invite)
    return SavedSwarm(invite, node_options=for_any_model(before.node_options), own_node=before.own_node)


def with_node_options(swarm: SavedSwarm, given: Mapping[str, Any], forget: bool) -> SavedSwarm:
    kept = {name: value for name, value in swarm.node_options.items() if name not in given and not forget}
    if kept:
        log.info("As before: %s. --forget-options drops these.", printable(format_options(kept), 1000))
    return replace(swarm, node_options={**kept, **given})


def read_settings(swarm: SavedSwarm, model: str, options: Mapping[str, Any]) -> "Settings":
    """Refuse bad options, and return the node's settings."""
    arguments = {**options, **recall(prepare_node, swarm.node_options), "model": model, "secret_file": None}
    arguments["name"] = arguments["name"] or swarm.invite.name
    return prepare_node(**arguments, swarm=swarm).settings


def switch_to(home: Path, swarm: SavedSwarm) -> None:
    """Save a swarm. If it replaces another, wait until that one's node has made room."""
    before = load_swarm(home)
    save_swarm(home, swarm)
    if before is not None and before.secret != swarm.secret:
        log.info(
            "This replaces the saved swarm of %s. To go back, `layerswarm invite --earlier` prints its invite.",
            printable(before.invite.name, 100),
        )
        wait_for_node_to_stop(home)


def find_model(home: Path, swarm: SavedSwarm, settings: "Settings") -> str:
    from layerswarm.client.discovery.connection import Connection, client_host
    from layerswarm.client.discovery.saved_model import locate_model

    async def locate() -> str:
        assert settings.serving is not None
        connection = Connection(client_host(home), list(settings.join), swarm.secret, swarm, home)
        async with aclosing(connection):
            return await locate_model(swarm, settings.serving.cache, connection.ensure_joined, track)

    return run_loop(locate())


def serve(
    home: Path,
    swarm: SavedSwarm,
    settings: "Settings",
    options: Mapping[str, Any],
    given: Mapping[str, Any],
    on_ready: Callable[[], None],
) -> None:
    """Save the swarm and run its node. If the node cannot start, the folder is left as it was."""
    before = load_swarm(home)
    if before is not None and before.secret == swarm.secret and is_node_running(home):
        if "listen" not in given:
            raise LocalError(
                "This swarm's node runs here already. `layerswarm status` shows it, and `layerswarm invite` prints "
                "the invite. For a second node, give --listen."
            )
        swarm = replace(swarm, node_options=before.node_options)  # the options of a second node do not last
    switch_to(home, swarm)
    listen = _choose_port(settings.listen, "listen" in {*given, *swarm.node_options}, swarm.own_node)
    has_started = False

    def note_start() -> None:
        nonlocal has_started
        has_started = True
        on_ready()

    try:
        run_node(replace(settings, listen=listen), home, options["exit_with_stdin"], note_start)
    except LocalError:
        if not has_started:
            restore_swarm(home, before)
        raise


def _choose_port(listen: Address, is_given: bool, last: Address | None) -> Address:
    """Unless the user has named a port, the last one comes first, since the other members know that."""
    if is_given and listen.port:
        return listen
    ports = [last.port, listen.port] if last else [listen.port]
    port = next((each for each in ports if _is_free(listen.host, each)), 0)
    return replace(listen, port=port)


def _is_free(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True
