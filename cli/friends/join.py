"""`layerswarm join`."""

import getpass
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layerswarm.cli.commands.node import prepare_node
from layerswarm.cli.console import track
from layerswarm.cli.friends.node_options import to_remember, with_options_of
from layerswarm.cli.friends.serving import (
    ForgetOptions,
    find_model,
    read_settings,
    serve,
    succeed,
    switch_to,
    with_node_options,
)
from layerswarm.cli.options import option
from layerswarm.common.errors import LocalError, SecretError, explain_missing_extra, printable
from layerswarm.common.extras import has_extra
from layerswarm.common.home import resolve_home
from layerswarm.common.system.loop import run_loop
from layerswarm.protocol.identity.invite import MAX_TEXT_CHARACTERS, Invite, InviteError, parse_invite
from layerswarm.protocol.identity.saved_swarm import SavedSwarm, load_swarm, require_swarm
from layerswarm.protocol.identity.secret import read_secret

if TYPE_CHECKING:
    from layerswarm.node.settings import Settings

log = logging.getLogger(__name__)

_INVITE = typer.Argument(metavar="INVITE", help="A member's invite, or - to read it from standard input.")


@with_options_of(prepare_node)
def join(
    command: typer.Context,
    words: Annotated[list[str] | None, _INVITE] = None,
    no_serve: Annotated[bool, option("--no-serve", "Only save the swarm, to chat without serving layers.")] = False,
    model: Annotated[str | None, option("--model", "Your own copy of the model, if you have one.", "FOLDER")] = None,
    forget_options: ForgetOptions = False,
    **options: Any,
) -> None:
    """Join a friend's swarm and serve in it. Without an invite, start this machine's node in the saved swarm."""
    invite = _read_invite(words) if words else None
    home = resolve_home(options["home"])
    before = load_swarm(home)
    swarm = require_swarm(home) if invite is None else succeed(before, invite)
    if read_secret(options["secret_file"]) not in (None, swarm.secret):
        raise LocalError("--secret-file holds another secret than the invite. Leave it out.")
    given = to_remember(command, options)
    swarm = with_node_options(swarm, given, forget_options)
    settings = read_settings(swarm, swarm.invite.name, options)
    if not no_serve and not has_extra("cpu"):
        raise LocalError(explain_missing_extra("Without --no-serve, `join` serves layers, which", "cpu"))
    if model is not None:
        swarm = replace(swarm, local_model=_check_copy(model, swarm.invite, settings))
    if before is None or before.secret != swarm.secret or options["join"]:
        swarm = run_loop(_meet_members(home, swarm, settings, must_answer=not no_serve))
    if no_serve:
        switch_to(home, swarm)
        log.info("Saved the swarm of %s. Try: layerswarm chat", printable(swarm.invite.name, 100))
        return
    settings = read_settings(swarm, find_model(home, swarm, settings), options)
    serve(home, swarm, settings, options, given, lambda: log.info("In another terminal, try: layerswarm chat"))


def _read_invite(words: Sequence[str]) -> Invite:
    """A shell splits an invite that has spaces or line breaks in it into several words."""
    if list(words) != ["-"]:
        return parse_invite(" ".join(words))
    if not sys.stdin.isatty():
        return parse_invite(sys.stdin.read(MAX_TEXT_CHARACTERS + 1))
    text = ""
    while True:  # until the invite is whole, or a line is empty
        try:
            line = getpass.getpass("The rest of it: " if text else "Paste the invite (it is not shown): ")
        except EOFError:
            line = ""
        text += line
        try:
            return parse_invite(text)
        except InviteError:
            if not line:
                raise


def _check_copy(model: str, invite: Invite, settings: "Settings") -> str:
    from layerswarm.model.checkpoint import open_checkpoint

    path = os.path.abspath(os.path.expanduser(model))
    if not os.path.exists(path):
        raise LocalError(f"There is no folder or file {printable(model)}. Without --model, the model is fetched.")
    assert settings.serving is not None
    if open_checkpoint(path, settings.serving.cache).weights(track)[0] != invite.fingerprint:
        raise LocalError(
            f"{printable(model)} is another model than the swarm's {printable(invite.name, 100)}. "
            "Without --model, the right one is fetched."
        )
    return path


async def _meet_members(home: Path, swarm: SavedSwarm, settings: "Settings", must_answer: bool) -> SavedSwarm:
    """Check that the invite opens the swarm, and learn of the members that it does not name."""
    from layerswarm.client.discovery.connection import Connection, client_host
    from layerswarm.dht.kademlia import JoinError

    async with aclosing(Connection(client_host(home), list(settings.join), swarm.secret, swarm, home)) as connection:
        try:
            await connection.join()
        except JoinError as error:
            if must_answer or any(isinstance(problem, SecretError) for problem in error.problems.values()):
                raise
            log.warning("%s", error)
            return swarm
        await connection.dht.refresh()
        return swarm.with_members(connection.member_addresses())
