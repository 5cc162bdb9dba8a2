"""Real node processes on loopback, to start, kill and freeze."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self, cast

from layerswarm.common.errors import SwarmError
from layerswarm.common.system.processes import HAS_SIGNALS, OWN_GROUP, freeze_child, python_process
from layerswarm.common.units import Range, format_ranges

READY_TIMEOUT_S = 600.0
_CLI = ("layerswarm.cli",)
_READY = re.compile(r"ready (?P<peer_id>[0-9a-f]{64})@(?P<endpoint>\S+)")


class NodeProcess:
    """A `layerswarm node`. It ends when its owner does, however that happens."""

    def __init__(
        self,
        arguments: Sequence[str],
        layers: Range | None,
        log: Path,
        environment: Mapping[str, str],
        module: Sequence[str] = _CLI,
    ) -> None:
        self.layers = layers
        self.peer_id = ""
        self.address = ""
        self._log = log
        with log.open("wb") as errors:
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-P", "-m", *module, "node", "--exit-with-stdin", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                **OWN_GROUP,
            )
        self._reader = threading.Thread(target=self._read_ready_line, args=[self.process.stdout], daemon=True)
        self._reader.start()

    def _read_ready_line(self, output: IO[bytes]) -> None:
        with output:
            match = _READY.match(output.readline().decode(errors="replace"))
            if match:
                self.peer_id = match["peer_id"]
                self.address = f"{match['peer_id']}@{match['endpoint']}"

    def wait_until_ready(self, timeout_s: float = READY_TIMEOUT_S) -> Self:
        self._reader.join(timeout_s)
        if not self.address:
            lines = self.log.strip().splitlines()
            last_words = lines[-1] if lines else "it said nothing"
            problem = "is not ready" if self._reader.is_alive() else "did not start"
            raise SwarmError(f"A node {problem}: {last_words}")
        return self

    @property
    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        if self.process.stdin is not None:
            self.process.stdin.close()

    def ask_to_leave(self) -> None:
        if not HAS_SIGNALS and self.process.stdin is not None:
            self.process.stdin.close()
        else:
            self.process.terminate()

    def stop(self, timeout_s: float = 10.0) -> int:
        """Ask the node to leave, and return its exit status."""
        self.ask_to_leave()
        return self.process.wait(timeout_s)

    def freeze(self) -> None:
        freeze_child(self.process.pid)

    def thaw(self) -> None:
        python_process(self.process.pid).resume()


class LocalSwarm:
    """Node processes for one model. They share `cache`, and keep all other state in a temporary folder."""

    def __init__(self, model: str | Path, cache: Path | None = None) -> None:
        self.nodes: list[NodeProcess] = []
        self._model = str(model)
        self._temporary = tempfile.TemporaryDirectory(prefix="layerswarm-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self.cache = cache or self.folder / "cache"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def addresses(self) -> list[str]:
        """Where to join: the nodes that are ready and still alive."""
        return [node.address for node in self.nodes if node.address and node.is_alive]

    def by_id(self, peer_id: str) -> NodeProcess:
        return next(node for node in reversed(self.nodes) if node.peer_id == peer_id)

    def launch(
        self, layers: Range | None, environment: Mapping[str, str] | None = None, **options: object
    ) -> NodeProcess:
        """Start a node without waiting for it. `options` are `node`'s flags, of which None leaves one out.

        Without layers it is a DHT peer, or with `volunteer=True` chooses its own.
        """
        number = len(self.nodes)
        serves = options.pop("volunteer", False) or layers
        flags: dict[str, object] = {
            "listen": "127.0.0.1:0",
            "home": self.folder / f"node-{number}",
            "join": self.addresses[:3],
            "cache": self.cache,
        }
        if layers:
            flags["layers"] = format_ranges(layers)
        if serves:
            flags["threads"] = 1
            flags["device"] = "cpu"
        model = options.pop("model", self._model)
        module = cast(Sequence[str], options.pop("module", _CLI))
        arguments = []
        for flag, value in (flags | options).items():
            values = value if isinstance(value, list) else [value]
            arguments += [f"--{flag.replace('_', '-')}={each}" for each in values if each is not None]
        if serves:
            arguments += ["--", str(model)]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LAYERSWARM_")}
        inherited["LAYERSWARM_PRIORITY"] = "normal"  # as a variable, which the release's nodes pass over
        log = self.folder / f"node-{number}.log"
        node = NodeProcess(arguments, layers, log, inherited | dict(environment or {}), module)
        self.nodes.append(node)
        return node

    def start(
        self, layers: Range | None, environment: Mapping[str, str] | None = None, **options: object
    ) -> NodeProcess:
        return self.launch(layers, environment, **options).wait_until_ready()

    def start_all(self, ranges: Iterable[Range], **options: object) -> list[NodeProcess]:
        """Start several nodes, all at once but for the swarm's very first."""
        nodes = []
        for layers in ranges:
            nodes.append(self.launch(layers, None, **options))
            if not self.addresses:
                nodes[-1].wait_until_ready()
        return [node.wait_until_ready() for node in nodes]

    def close(self) -> None:
        for node in self.nodes:
            with suppress(OSError):
                node.kill()
        self._temporary.cleanup()


def even_ranges(layer_count: int, parts: int) -> list[Range]:
    return [(layer_count * part // parts, layer_count * (part + 1) // parts) for part in range(parts)]
