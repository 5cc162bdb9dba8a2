"""How long one caller's schemas, grammars or long prompts make the other streams of a gateway wait."""

import asyncio
import itertools
import json
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import aiohttp
import psutil

from benchmarks import hostile_grammars
from benchmarks.api.gateway import gateway
from benchmarks.measure import GREEDY, smol
from benchmarks.report import Row

SECONDS = 600
CALLERS = 3
MEMORY_CAP_BYTES = 1_500_000_000  # on the data of the gateway, and of each process that it starts
LONGEST_PAUSE_S = 0.5
_NUMBERS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "minItems": 300}
_BYSTANDERS = {
    "a plain stream": GREEDY,
    "a stream with a schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": _NUMBERS}}},
}
_QUESTION = [{"role": "user", "content": "Answer in JSON."}]


@dataclass
class _Seen:
    pauses_s: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in _BYSTANDERS})
    statuses: Counter[int] = field(default_factory=Counter)
    own_bytes: list[int] = field(default_factory=list)
    total_bytes: list[int] = field(default_factory=list)  # with the grammar workers

    def pause_rows(self, beside: str) -> Iterator[Row]:
        for name, pauses in self.pauses_s.items():
            detail = f"{len(pauses):,} gaps between tokens, median {sorted(pauses)[len(pauses) // 2]:.3f} s"
            yield Row(
                f"longest pause of {name} beside {beside}", max(pauses), "s", at_most=LONGEST_PAUSE_S, detail=detail
            )


async def _keep_streaming(http: aiohttp.ClientSession, options: dict, pauses_s: list[float]) -> None:
    body = {"prompt": "Count:", "max_tokens": 500, "stream": True, "logprobs": 0, **options}
    while True:
        async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
            last = None
            async for line in response.content:
                if line.startswith(b'data: {"error"'):
                    raise RuntimeError(f"A bystander's stream failed: {line.decode()}")
                if line.startswith(b"data: "):
                    now = time.perf_counter()
                    if last is not None:
                        pauses_s.append(now - last)
                    last = now


async def _watch_memory(process: psutil.Process, seen: _Seen) -> None:
    while True:
        seen.own_bytes.append(process.memory_info().rss)
        with suppress(psutil.NoSuchProcess):
            seen.total_bytes.append(seen.own_bytes[-1] + sum(each.memory_info().rss for each in process.children()))
        await asyncio.sleep(0.1)


async def _beside_streams(
    url: str, process: psutil.Process, disturb: Callable[[aiohttp.ClientSession, _Seen], Coroutine]
) -> _Seen:
    seen = _Seen()
    async with aiohttp.ClientSession(url) as http, asyncio.TaskGroup() as group:
        watchers = [group.create_task(_keep_streaming(http, o, seen.pauses_s[n])) for n, o in _BYSTANDERS.items()]
        while not all(seen.pauses_s.values()):
            await asyncio.sleep(0.1)
        watchers.append(group.create_task(_watch_memory(process, seen)))
        await disturb(http, seen)
        for task in watchers:
            task.cancel()
    return seen


async def _post(http: aiohttp.ClientSession, path: str, body: bytes, seen: _Seen) -> None:
    async with http.post(path, data=body) as response:
        content = await response.read()
        if response.status == 500 or b"ended at its start" in content:
            raise RuntimeError(f"The gateway failed on {body[:300]!r}: {content!r}")
        seen.statuses[response.status] += 1


def _hostile_request(seed: int) -> tuple[str, bytes]:
    rng = random.Random(seed)
    path = "/v1/completions"
    body: dict = {"prompt": "JSON:"}
    match rng.choice(["schema", "schema", "grammar", "tools"]):
        case "schema":
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": hostile_grammars.schema(rng)}}
        case "grammar":
            body["grammar"] = hostile_grammars.grammar(rng)
        case "tools":
            path = "/v1/chat/completions"
            functions = [{"name": f"f{n}", "parameters": hostile_grammars.schema(rng)} for n in range(2)]
            tools = [{"type": "function", "function": function} for function in functions]
            body = {"messages": _QUESTION, "tools": tools, "tool_choice": "required"}
    return path, json.dumps(body | {"max_tokens": 24, "seed": seed}).encode()


async def _send_grammars(seconds: float, http: aiohttp.ClientSession, seen: _Seen) -> None:
    async def call() -> None:
        while time.monotonic() < deadline:
            # Making a large one here would count as a pause.
            path, body = await asyncio.get_running_loop().run_in_executor(maker, _hostile_request, next(seeds))
            await _post(http, path, body, seen)

    seeds = itertools.count()
    deadline = time.monotonic() + seconds
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as maker:
        await asyncio.gather(*(call() for _ in range(CALLERS)))


def _long_prompts() -> list[tuple[str, bytes]]:
    rng = random.Random(0)
    texts = [
        "".join(rng.choice(["the ", "swarm ", "serves ", "layers, ", "and\n"]) for _ in range(120_000))[:650_000],
        "".join(chr(rng.randrange(0x4E00, 0x9FA5)) for _ in range(650_000)),
        "a" * 650_000,
        "<|im_end|>" * 65_000,
    ]
    bodies = [("/v1/completions", {"prompt": text}) for text in texts]
    bodies += [("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}) for text in texts]
    bodies.append(("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}] * 200_000}))
    bodies.append(("/v1/completions", {"prompt": [5] * 2_500_000}))
    return [(path, json.dumps(body, ensure_ascii=False).encode()) for path, body in bodies]


async def _send_prompts(requests: list[tuple[str, bytes]], http: aiohttp.ClientSession, seen: _Seen) -> None:
    for path, body in requests:
        await asyncio.gather(*(_post(http, path, body, seen) for _ in range(CALLERS)))


def run(kind: str, seconds: str = str(SECONDS)) -> Iterator[Row]:
    disturb = partial(_send_grammars, float(seconds)) if kind == "grammars" else partial(_send_prompts, _long_prompts())
    with gateway(smol("135M"), 30, threads=1) as (_, url, process):
        process.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
        seen = asyncio.run(_beside_streams(url, process, disturb))
    statuses = ", ".join(f"{count:,} times {status}" for status, count in sorted(seen.statuses.items()))
    yield Row(f"requests with {kind} that the gateway answered", seen.statuses.total(), "", detail=statuses)
    yield from seen.pause_rows(kind)
    before, peak, total = (size / 1e6 for size in (seen.own_bytes[0], max(seen.own_bytes), max(seen.total_bytes)))
    detail = f"{before:.0f} and {peak:.0f} MB; with its grammar workers, at most {total:.0f} MB"
    yield Row(f"the gateway's peak memory beside {kind}, to that before", peak / before, at_most=2, detail=detail)
