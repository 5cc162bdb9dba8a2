"""`layerswarm invite` and `layerswarm leave`."""

import logging
import shlex
from typing import Annotated

import typer

from layerswarm.cli import options
from layerswarm.cli.friends.member import remembered_cache, wait_for_node_to_stop
from layerswarm.common.errors import LocalError, printable
from layerswarm.common.home import resolve_home
from layerswarm.dht.members import invite_word, widest_locality
from layerswarm.protocol.identity.saved_swarm import SavedSwarm, earlier_swarms, forget_swarm, require_swarm
from layerswarm.protocol.transport.address import Locality

log = logging.getLogger(__name__)

_REACH = {
    Locality.PRIVATE: "The invite works on this network or VPN. For friends elsewhere, forward the node's TCP port "
    "and give --announce HOST:PORT.",
    Locality.LOOPBACK: "The invite works only on this machine, since no member has an address on a network.",
}


def invite(
    earlier: Annotated[bool, typer.Option("--earlier", help="List the swarms that were saved before.")] = False,
    home: options.Home = None,
) -> None:
    """Print the saved swarm's invite. Whoever has it is a member."""
    folder = resolve_home(home)
    if not earlier:
        saved = require_swarm(folder)
        print(invite_word(saved))
        warn_of_reach(saved)
        return
    swarms = earlier_swarms(folder)
    if not swarms:
        raise LocalError("No other swarm was saved here before.")
    for each in swarms:
        print(f"{printable(each.invite.name, 100)} {invite_word(each)}")


def leave(
    everything: Annotated[bool, typer.Option("--all", help="Also forget the swarms that were saved before.")] = False,
    home: options.Home = None,
) -> None:
    """Forget the saved swarm, and stop this machine's node in it. Downloaded layers stay."""
    folder = resolve_home(home)
    cache = remembered_cache(folder)
    if not forget_swarm(folder, with_earlier=everything):
        log.info("No swarm is saved here.")
        return
    wait_for_node_to_stop(folder)
    flag = f" --cache {shlex.quote(str(cache))}" if cache else ""
    log.info("Left the swarm. Downloaded layers are kept; `layerswarm cache remove MODEL%s` frees their space.", flag)


def warn_of_reach(saved: SavedSwarm) -> None:
    remark = _REACH.get(widest_locality(saved.addresses))
    if remark:
        log.info("%s", remark)
