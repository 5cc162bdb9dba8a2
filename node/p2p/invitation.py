"""What a node tells its volunteer about who can reach it."""

import shlex

from layerswarm.node.p2p.reachability import Standing
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.transport.address import Locality

_WHO = {Locality.PUBLIC: "Friends", Locality.PRIVATE: "Machines on this network"}
_OPEN = (
    "This swarm is open: anyone on the internet can use it, or serve layers and so read prompts. "
    "To keep it among friends, make a key with `layerswarm secret FILE` and add --secret-file FILE."
)
_FIX = "Open or forward the TCP port, and give the outside address with --announce HOST:PORT."


def describe_standing(standing: Standing, model: str | None, is_private: bool) -> str:
    address, locality = standing.address, standing.locality
    failure = f"A peer that dialled {address} reports that it {standing.problem}."
    match standing.state:
        case "unreachable":
            return f"Peers cannot reach this node, and none can relay to it. {failure} {_FIX}"
        case "relayed":
            relays = " and ".join(f"{short(each.peer_id or '')} at {each.endpoint}" for each in standing.relays)
            why = failure if standing.problem else f"Only this network can dial {address}."
            news = f"{why} Using a relay: {relays}. A direct link is faster. {_FIX}"
            address, locality = standing.relays[0].endpoint, standing.relay_locality
        case "direct":
            news = f"Peers can dial this node at {address}."
        case "untested":
            news = f"Whether peers can dial {address} is untested, until another node tries it."
    command = shlex.join(["layerswarm", "node", *([model] if model else []), "--join", address])
    invitation = f"{news}\n{_WHO.get(locality, 'Programs on this machine')} join with: {command}"
    if is_private:
        return f"{invitation} --secret-file FILE"
    return f"{invitation}\n{_OPEN}" if locality == Locality.PUBLIC else invitation
