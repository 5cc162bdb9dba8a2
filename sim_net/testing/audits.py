"""Audited streams in virtual time, with or without a liar. The benchmarks run many, and the tests a few."""

import random
from pathlib import Path
from typing import NamedTuple

from layerswarm.client import AsyncStream, AuditError, Token
from layerswarm.client.options import Options
from layerswarm.model.cache import resolve_cache
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.sim_net.processes import even_ranges
from layerswarm.sim_net.testing.liars import Lie, corrupt
from layerswarm.sim_net.virtual import VirtualSwarm

ALMOST_ALL = 1 - 1e-12  # every stream is audited, but alongside


class Tally(NamedTuple):
    """Counts of how audited streams went."""

    caught: int = 0  # streams after which the client has barred the liar
    blamed: int = 0  # or an honest node
    exact: int = 0  # streams that ended, audited exactly
    right: int = 0  # and equal to an honest node's answer


async def _tokens_of(stream: AsyncStream) -> list[Token]:
    """Return none if an audit ends the stream."""
    try:
        return [token async for token in stream]
    except AuditError:
        return []


async def try_audits(model: str | Path, other_model: str | Path, home: Path, lie: Lie | None, streams: int) -> Tally:
    """Each stream has a new client, and every second one `audit=1`. The liar stands at each of three hops in turn."""
    spec = open_checkpoint(model, home).spec
    rng = random.Random(0)
    tallies = []
    thirds = even_ranges(spec.layer_count, 3)
    for place in range(3):
        async with VirtualSwarm(model, home, place) as swarm:
            route = [await swarm.add_node(layers, compute_s=0.002) for layers in thirds]
            spares = [await swarm.add_node(layers, compute_s=0.03) for layers in 2 * thirds]
            liar = route[2 if lie == "picks other tokens" else place]
            honest = [each.peer_id for each in (*route, *spares) if each is not liar or lie is None]
            if lie is not None and liar.node.engine is not None:
                secret_model = other_model if lie == "serves other weights" else model
                corrupt(liar.node.engine, lie, secret_model, resolve_cache(None, home))
            reference = await swarm.add_client(trust=honest, audit=0)
            for number in range(place, streams, 3):
                prompt = rng.choices(range(spec.vocab_size), k=rng.randint(1, 40))
                options = Options(max_tokens=rng.randint(1, 30), temperature=rng.choice([0, 0.8]), seed=number)
                client = await swarm.add_client(audit=1 if number % 2 else ALMOST_ALL)
                stream = client.generate(prompt, **options)
                tokens = await _tokens_of(stream)
                tally = Tally(
                    caught=lie is not None and client.is_barred(liar.peer_id),
                    blamed=any(map(client.is_barred, honest)),
                    exact=bool(tokens) and stream.audited == "exact",
                    right=tokens == await _tokens_of(reference.generate(prompt, **options)),
                )
                tallies.append(tally)
                await client.close()
    return Tally(*(sum(counts) for counts in zip(*tallies, strict=True)))
