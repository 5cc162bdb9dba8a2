"""Slow links between real processes. Each node announces a port of a proxy, and knows nothing more of it."""

import asyncio
import math
import random
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from layerswarm.common.system.loop import new_event_loop
from layerswarm.common.system.processes import python_process
from layerswarm.common.tasks import Tasks
from layerswarm.common.units import Range
from layerswarm.sim_net.processes import LocalSwarm, NodeProcess

End = NodeProcess | None  # None stands for every client
_CHUNK_BYTES = 16 << 10
_BUFFER_S = 0.1  # a link holds this much beyond what is under way, and then the sender has to wait


@dataclass(frozen=True)
class Shape:
    """Of each direction of a link. Bytes always keep their order, as in TCP."""

    delay_s: float = 0.0
    jitter_s: float = 0.0  # up to this much more
    bytes_per_s: float = math.inf
    stall_s: float = 0.0  # nothing moves for this long,
    stall_every_s: float = math.inf  # at the end of each such period
    is_cut: bool = False  # nothing arrives for as long as the link has such a shape


class Wire:
    """Decides when bytes arrive in one direction between two ends, for all their connections together."""

    def __init__(self, rng: random.Random) -> None:
        self.free_at = 0.0
        self.stalled_until = 0.0
        self._rng = rng
        self._phase = rng.random()

    def arrival(self, shape: Shape, size_bytes: int, now: float) -> float:
        start = max(now, self.free_at, self.stalled_until)
        if shape.stall_s and shape.stall_every_s < math.inf:
            left_s = -(start + self._phase * shape.stall_every_s) % shape.stall_every_s
            if left_s < shape.stall_s:
                start += left_s
        self.free_at = start + size_bytes / shape.bytes_per_s
        return self.free_at + shape.delay_s + shape.jitter_s * self._rng.random()


class PortTable:
    """The TCP ports of some nodes, as the system last listed them."""

    def __init__(self) -> None:
        self.listening: dict[NodeProcess, int] = {}
        self.owners: dict[int, NodeProcess] = {}  # by the local port of a connection
        self._scans = 0  # that have begun
        self._turn = asyncio.Lock()

    async def refresh(self, nodes: list[NodeProcess]) -> None:
        """All who wait share one scan. With one each, dials that time out and come again would queue without end."""
        scans = self._scans
        async with self._turn:
            if self._scans == scans:
                self._scans += 1
                self.listening, self.owners = await asyncio.to_thread(_scan_ports, list(nodes))


def _scan_ports(nodes: list[NodeProcess]) -> tuple[dict[NodeProcess, int], dict[int, NodeProcess]]:
    listening: dict[NodeProcess, int] = {}
    owners = {}
    for node in nodes:
        with suppress(psutil.Error):
            for each in python_process(node.process.pid).net_connections("tcp") if node.is_alive else ():
                if each.laddr and each.status == psutil.CONN_LISTEN:
                    listening.setdefault(node, each.laddr.port)
                elif each.laddr:
                    owners[each.laddr.port] = node
    return listening, owners


class ShapedSwarm(LocalSwarm):
    """Every link has the `usual` shape, until `shape` gives it another. `sent_bytes` counts by (sender, receiver).

    Finding out who calls takes the system a while. Without `tells_callers_apart`, every caller counts as a client.
    """

    def __init__(
        self,
        model: str | Path,
        cache: Path | None = None,
        usual: Shape = Shape(),
        seed: int = 0,
        *,
        tells_callers_apart: bool = True,
    ) -> None:
        super().__init__(model, cache)
        self._tells_callers_apart = tells_callers_apart
        self._ports = PortTable()
        self.usual = usual
        self.sent_bytes = Counter[tuple[End, End]]()
        self._shapes: dict[tuple[End, End], Shape] = {}
        rng = random.Random(seed)
        self._wires = defaultdict[tuple[End, End], Wire](lambda: Wire(rng))
        self._loop = new_event_loop()
        self._stop = asyncio.Event()
        self._tasks = Tasks()
        self._servers: dict[int, asyncio.Server] = {}  # by the node's place in `nodes`
        self._thread = threading.Thread(target=self._run, name="layerswarm-shaping", daemon=True)
        self._thread.start()

    def shape(self, sender: End, receiver: End, shape: Shape, *, both_ways: bool = True) -> None:
        self._shapes[sender, receiver] = shape
        if both_ways:
            self._shapes[receiver, sender] = shape

    def shape_of(self, sender: End, receiver: End) -> Shape:
        return self._shapes.get((sender, receiver), self.usual)

    def accepts_calls(self, node: NodeProcess) -> bool:
        return True

    def stall(self, one: End, other: End, seconds: float) -> None:
        for ends in ((one, other), (other, one)):
            self._wires[ends].stalled_until = self._loop.time() + seconds

    def launch(
        self, layers: Range | None, environment: Mapping[str, str] | None = None, **options: object
    ) -> NodeProcess:
        number = len(self.nodes)
        for dead in [each for each in self._servers if each < number and not self.nodes[each].is_alive]:
            self._loop.call_soon_threadsafe(self._servers.pop(dead).close)

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.spawn(self._connect(self.nodes[number], reader, writer))

        opening = asyncio.run_coroutine_threadsafe(asyncio.start_server(accept, "127.0.0.1", 0), self._loop)
        server = opening.result()
        self._servers[number] = server
        port = server.sockets[0].getsockname()[1]
        return super().launch(layers, environment, announce=f"127.0.0.1:{port}", **options)

    def _run(self) -> None:
        async def main() -> None:
            await self._stop.wait()
            for server in self._servers.values():
                server.close()
            await self._tasks.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(main())

    async def _connect(self, node: NodeProcess, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            caller, port = await self._find_ends(node, writer.get_extra_info("peername")[1])
            await asyncio.sleep(sum(self.shape_of(*ends).delay_s for ends in ((caller, node), (node, caller))))
            if not self.accepts_calls(node):
                while await reader.read(_CHUNK_BYTES):  # as behind a home router, a call gets no answer at all
                    pass
                return
            node_reader, node_writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(node_writer):
                await asyncio.gather(
                    self._pump((caller, node), reader, node_writer), self._pump((node, caller), node_reader, writer)
                )

    async def _find_ends(self, callee: NodeProcess, callers_port: int) -> tuple[End, int]:
        """Return which of our nodes is calling, and where the one called listens."""
        if not callee.is_alive:
            raise ConnectionRefusedError
        if self._tells_callers_apart or callee not in self._ports.listening:
            await self._ports.refresh(self.nodes)
        if callee not in self._ports.listening:
            raise ConnectionRefusedError
        caller = self._ports.owners.get(callers_port) if self._tells_callers_apart else None
        return caller, self._ports.listening[callee]

    async def _pump(self, ends: tuple[End, End], reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        under_way = asyncio.Queue[tuple[float, bytes]](4096)
        wire = self._wires[ends]
        now = self._loop.time

        async def take() -> None:
            chunk = b"?"
            while chunk:
                try:
                    chunk = await reader.read(_CHUNK_BYTES)
                except OSError:
                    chunk = b""
                self.sent_bytes[ends] += len(chunk)
                await under_way.put((wire.arrival(self.shape_of(*ends), len(chunk), now()), chunk))
                await asyncio.sleep(wire.free_at - _BUFFER_S - now())

        taking = self._tasks.spawn(take())
        with closing(writer), suppress(OSError):
            try:
                while True:
                    due, chunk = await under_way.get()
                    await asyncio.sleep(due - now())
                    while self.shape_of(*ends).is_cut:
                        await asyncio.sleep(_BUFFER_S)
                    if not chunk:
                        return
                    writer.write(chunk)
                    await writer.drain()
            finally:
                taking.cancel()

    def close(self) -> None:
        super().close()
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
