"""`layerswarm create`."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from layerswarm.cli.commands.node import MODEL_HELP, prepare_node
from layerswarm.cli.console import track
from layerswarm.cli.friends.invite import warn_of_reach
from layerswarm.cli.friends.node_options import recall, to_remember, with_options_of
from layerswarm.cli.friends.serving import ForgetOptions, find_model, read_settings, serve, succeed, with_node_options
from layerswarm.common.errors import LocalError, explain_missing_extra
from layerswarm.common.extras import has_extra
from layerswarm.common.home import resolve_home
from layerswarm.dht.members import invite_word
from layerswarm.model.cache import resolve_cache
from layerswarm.protocol.identity.invite import Invite, new_key
from layerswarm.protocol.identity.saved_swarm import SavedSwarm, load_swarm, require_swarm
from layerswarm.protocol.identity.secret import read_secret

log = logging.getLogger(__name__)

_MAX_NAME_CHARACTERS = 512
_NEW_SECRET = typer.Option("--new-secret", help="Shut out everyone who does not get the new invite.")


@with_options_of(prepare_node)
def create(
    command: typer.Context,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    new_secret: Annotated[bool, _NEW_SECRET] = False,
    forget_options: ForgetOptions = False,
    **options: Any,
) -> None:
    """Make a private swarm, serve in it, and print the invite for your friends.

    With the saved swarm's model, or with none, it starts that swarm again.
    """
    if not has_extra("cpu"):  # now, before a new swarm has taken the saved one's place
        raise LocalError(explain_missing_extra("Serving layers", "cpu"))
    home = resolve_home(options["home"])
    before = load_swarm(home)
    given = to_remember(command, options)
    key = read_secret(options["secret_file"])
    if key is not None and new_secret:
        raise LocalError("Give either --new-secret or --secret-file.")
    if new_secret:
        key = new_key()
    if model is not None:
        prepare_node(model, **options)  # refuses bad options before any weights are hashed
        remembered = recall(prepare_node, before.node_options) if before and not forget_options else {}
        cache = resolve_cache(options["cache"] or remembered.get("cache"), home)
        swarm = _swarm_for(model, options["name"], cache, key, before)
    elif before is not None:
        invite = before.invite if key is None else replace(before.invite, key=key, addresses=())
        swarm = succeed(before, invite)
    else:
        raise LocalError("Name a model, as in: layerswarm create HuggingFaceTB/SmolLM2-135M-Instruct")
    swarm = with_node_options(swarm, given, forget_options)
    if model is None:
        model = find_model(home, swarm, read_settings(swarm, swarm.invite.name, options))
    serve(home, swarm, read_settings(swarm, model, options), options, given, lambda: _print_invite(home))


def _swarm_for(model: str, name: str | None, cache: Path, key: bytes | None, before: SavedSwarm | None) -> SavedSwarm:
    """Without a key, that is the saved swarm if it has this model, and else a new one."""
    from layerswarm.client.discovery.saved_model import pin_files
    from layerswarm.model.checkpoint import open_checkpoint
    from layerswarm.model.families.long_context import LONG_SUFFIX

    checkpoint = open_checkpoint(model, cache)
    path = os.path.expanduser(model)
    is_on_disk = os.path.exists(path) or os.path.exists(path.removesuffix(LONG_SUFFIX))
    local_model = os.path.abspath(path) if is_on_disk else ""
    invite = Invite(
        key=key or new_key(),
        name=(name or checkpoint.source.name).encode(errors="replace").decode()[:_MAX_NAME_CHARACTERS],
        fingerprint=checkpoint.weights(track)[0],
        files_hash=pin_files(checkpoint),
        hub_name="" if local_model else checkpoint.source.name,
    )
    if key is None and before is not None and _is_same_model(before, invite, local_model):
        invite = replace(invite, key=before.invite.key, name=invite.name if name else before.invite.name)
        if (invite.fingerprint, invite.files_hash) == (before.invite.fingerprint, before.invite.files_hash):
            invite = replace(invite, hub_name=invite.hub_name or before.invite.hub_name)
            log.info("This is the saved swarm, and its invites still hold. --new-secret makes a new one.")
        else:
            log.warning("The model's files have changed. Your friends must join again, with the new invite.")
    return replace(succeed(before, invite), local_model=local_model)


def _is_same_model(saved: SavedSwarm, invite: Invite, local_model: str) -> bool:
    if saved.invite.fingerprint == invite.fingerprint:
        return True
    return saved.local_model == local_model if local_model else saved.invite.hub_name == invite.hub_name


def _print_invite(home: Path) -> None:
    saved = require_swarm(home)
    print(f"invite {invite_word(saved)}", flush=True)
    log.info("Friends run `layerswarm join INVITE`. Whoever has the invite is a member, so send it privately.")
    warn_of_reach(saved)
