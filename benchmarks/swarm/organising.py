"""Five real volunteers, each with room for about a third of SmolLM2-360M at bf16, cover it and mend a gap."""

import asyncio
import time
from collections.abc import Iterator

from benchmarks.measure import CACHE, GREEDY, fresh_ids, smol
from benchmarks.report import Row
from layerswarm.cli.commands.status import read_status
from layerswarm.client import Swarm
from layerswarm.client.discovery.survey import ModelStatus
from layerswarm.sim_net.processes import LocalSwarm

MODEL, MEMORY, TOKENS = smol("360M"), "720MB", 40  # 12 layers at an end, or 15 in the middle


def _status(local: LocalSwarm) -> list[ModelStatus]:
    return asyncio.run(read_status(local.addresses[:1], local.folder / "observer"))


def _seconds_until_covered(local: LocalSwarm, began: float) -> float:
    while time.perf_counter() < began + 300:
        models = _status(local)
        if models and not models[0].missing():
            break
        time.sleep(0.5)
    return time.perf_counter() - began


def run() -> Iterator[Row]:
    with LocalSwarm(MODEL, CACHE) as local:
        local.start(None)
        began = time.perf_counter()
        nodes = [local.launch(None, volunteer=True, memory=MEMORY, precision="bf16") for _ in range(5)]
        yield Row(
            "five nodes started together cover the model after", _seconds_until_covered(local, began), "s", at_most=60
        )
        for node in nodes:
            node.wait_until_ready()
        prompt = fresh_ids(20)
        with Swarm(MODEL, local.addresses[:1], wait=90, audit=0, home=local.folder / "client", cache=CACHE) as client:
            expected = list(client.generate(prompt, max_tokens=TOKENS, **GREEDY))
            stream = client.generate(prompt, max_tokens=TOKENS, **GREEDY)
            tokens = [next(stream) for _ in range(10)]
            nodes = _status(local)[0].nodes
            holders = ([node.peer_id for node in nodes if node.offer.start <= at < node.offer.stop] for at in range(32))
            victims, began = min(holders, key=len), time.perf_counter()
            for peer_id in victims:
                local.by_id(peer_id).kill()
            if not _status(local)[0].missing():
                raise RuntimeError("The kills left no gap.")
            detail = f"{len(victims)} of the five killed"
            yield Row("a gap closes after", _seconds_until_covered(local, began), "s", at_most=60, detail=detail)
            changed = sum(ours != theirs for ours, theirs in zip([*tokens, *stream], expected, strict=True))
            yield Row("tokens that differ in a stream that waited through it", changed, "", at_most=0)
