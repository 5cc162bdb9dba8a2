"""A client in a child process, so that it can be the release's. The child answers one line of JSON with another."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path


class RemoteError(Exception):
    """The child's client raised a `SwarmError`, whose class and text this repeats."""


class ClientProcess:
    """Calls the methods of `_Client` in a child that runs `source`. It ends when this process does."""

    def __init__(self, source, log):
        self._log = log
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                source.command(__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | source.environment,
                encoding="utf-8",
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def call(self, method, **arguments):
        print(json.dumps([method, arguments], default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, self.log
        error, result = json.loads(line)
        if error:
            raise RemoteError(error)
        return result


class _Client:
    def __init__(self):
        self._swarm = None
        self._stream = None

    def folder(self):
        import layerswarm.client

        return str(Path(layerswarm.client.__file__).parents[1])

    def join_swarm(self, ring=True, **settings):
        from layerswarm.client import Swarm, Timing

        self.leave()
        self._swarm = Swarm(timing=Timing(ring=ring), **settings)

    def leave(self):
        if self._swarm is not None:
            self._swarm.close()

    def begin(self, **options):
        if "logit_bias" in options:
            options["logit_bias"] = dict(options["logit_bias"])
        self._stream = self._swarm.generate(**options)

    def take(self, count=None):
        """Read so many tokens, or all. JSON keeps every bit of a float."""
        stream = self._stream
        tokens = [[token.id, token.text, token.logprob, token.top] for token in itertools.islice(stream, count)]
        route = [hop.peer_id for hop in stream.route]
        return {"tokens": tokens, "route": route, "failovers": stream.failovers, "audited": stream.audited}

    def generate(self, **options):
        self.begin(**options)
        return self.take()

    def score(self, prompt):
        return self._swarm.score(prompt)

    def forward(self, prompt):
        return self._swarm.forward(prompt).tolist()

    def note_lie(self, home, peer_id):
        from layerswarm.client.reputation import Reputation
        from layerswarm.protocol.keystore import client_identity

        Reputation(client_identity(Path(home)).path).note_lie(peer_id, "computed wrong results")

    def peer_id(self, home):
        from layerswarm.protocol.keystore import client_identity

        return client_identity(Path(home)).peer_id


def _serve():
    from layerswarm.client import SwarmError

    client = _Client()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = [None, getattr(client, method)(**arguments)]
        except SwarmError as error:
            reply = [f"{type(error).__name__}: {error}", None]
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
