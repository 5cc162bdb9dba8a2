"""`layerswarm reputation`."""

import time
from typing import Annotated

import typer

from layerswarm.cli import options
from layerswarm.common.errors import LocalError, printable
from layerswarm.common.home import resolve_home


def reputation(
    pardon: Annotated[
        str | None, typer.Option(help="Forget all about the node whose id begins like this.", metavar="PEERID")
    ] = None,
    home: options.Home = None,
) -> None:
    """Show the nodes that this client has seen lie, fail or run slowly."""
    from layerswarm.client.discovery.reputation import editing_standings, path_beside, read_standings
    from layerswarm.protocol.identity.keystore import client_identity

    identity_file = client_identity(resolve_home(home)).path
    assert identity_file is not None
    if pardon is not None:
        with editing_standings(path_beside(identity_file)) as standings:
            matches = [each for each in standings if pardon.strip() and each.startswith(pardon.strip().lower())]
            if len(matches) != 1:
                raise LocalError(f"{len(matches)} of the nodes on record have an id that begins '{printable(pardon)}'.")
            del standings[matches[0]]
        print(f"Pardoned {matches[0]}. Programs that are running forget it when they start again.")
        return
    now = time.time()
    standings = {peer: each.aged(now) for peer, each in read_standings(path_beside(identity_file)).items()}
    lines = []
    for peer, standing in sorted(standings.items()):
        remarks = standing.describe()
        if remarks:
            lines.append(f"{peer}  {remarks}")
    print("\n".join(lines) or "Nothing is held against any node.")
