"""What a node tells its volunteer about who can reach it."""

import shlex

from layerswarm.node.reachability import Standing
from layerswarm.protocol.address import Locality
from layerswarm.protocol.identity import short

_WHO = {Locality.PUBLIC: "Friends", Locality.PRIVATE: "Machines on this network"}
_FIX = "Open or forward the TCP port, and give the outside address with --announce HOST:PORT."


def describe_standing(standing: Standing, model: str | None, is_private: bool) -> str:
    address, who = standing.address, _WHO.get(standing.locality, "Programs on this machine")
    failure = f"A peer that dialled {address} reports that it {standing.problem}."
    match standing.state:
        case "unreachable":
            return f"Peers cannot reach this node, and none can relay to it. {failure} {_FIX}"
        case "relayed":
            relays = " and ".join(f"{short(each.peer_id or '')} at {each.endpoint}" for each in standing.relays)
            why = failure if standing.problem else f"Only this network can dial {address}."
            news = f"{why} Using a relay: {relays}. A direct link is faster. {_FIX}"
            address, who = standing.relays[0].endpoint, "Friends"
        case "direct":
            news = f"Peers can dial this node at {address}."
        case "untested":
            news = f"Whether peers can dial {address} is untested, since there is no other node to ask yet."
    command = shlex.join(["layerswarm", "node", *([model] if model else []), "--join", address])
    return f"{news}\n{who} join with: {command}" + " --secret-file FILE" * is_private
