"""Use a swarm from Python. Every node on a stream's route sees its prompt and its answer."""

from layerswarm.client.async_swarm import AsyncSwarm
from layerswarm.client.errors import AuditError, BusyError, ContextLengthError, InvalidAnswerError, NoRouteError
from layerswarm.client.generation import Token
from layerswarm.client.stream import AsyncStream
from layerswarm.client.swarm import Stream, Swarm
from layerswarm.client.watch import Timing
from layerswarm.dht.kademlia import JoinError
from layerswarm.protocol.errors import LocalError, SwarmError
from layerswarm.routing.route import Hop, HopTime

__all__ = [
    "AsyncStream",
    "AsyncSwarm",
    "AuditError",
    "BusyError",
    "ContextLengthError",
    "Hop",
    "HopTime",
    "InvalidAnswerError",
    "JoinError",
    "LocalError",
    "NoRouteError",
    "Stream",
    "Swarm",
    "SwarmError",
    "Timing",
    "Token",
]
