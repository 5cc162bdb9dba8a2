"""What a volunteer can choose about a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from layerswarm.protocol.address import DEFAULT_PORT, Address
from layerswarm.protocol.messages import Precision
from layerswarm.protocol.units import Range


@dataclass(frozen=True)
class Serving:
    model: str
    cache: Path
    layers: Range | None = None  # None is all
    name: str | None = None
    precision: Precision = "bf16"
    backend: Literal["kernels", "torch"] | None = None
    memory_bytes: int | None = None
    context: int | None = None
    threads: int = 1
    idle_timeout_s: float = 30.0  # after which a silent client's session is dropped


@dataclass(frozen=True)
class Settings:
    serving: Serving | None = None  # None makes the node a DHT peer only
    listen: Address = Address("0.0.0.0", DEFAULT_PORT)
    announce: Address | None = None
    join: Sequence[Address] = ()
