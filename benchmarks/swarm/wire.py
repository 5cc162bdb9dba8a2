"""What `wire="int8"` saves and loses: SmolLM2-360M at int8 on three nodes."""

import math
import statistics
from collections.abc import Iterator

from benchmarks.engine.quality import prose
from benchmarks.measure import GREEDY, fresh_ids
from benchmarks.report import Row
from benchmarks.swarm.distance import MODEL, THIRDS, shaped, warm_client

WINDOW, WINDOWS = 1024, 8


def run() -> Iterator[Row]:
    prompt_bytes, token_bytes, perplexity = {}, {}, {}
    with shaped(MODEL, THIRDS, 0.0) as local:

        def between_hops() -> int:
            sent = sum(local.sent_bytes[ends] for ends in zip(local.nodes, local.nodes[1:], strict=False))
            local.sent_bytes.clear()
            return sent

        for wire in ("bf16", "int8"):
            with warm_client(local, MODEL, wire, wire=wire, draft=None) as client:
                ids = client.tokenizer.encode(prose())
                between_hops()
                scores = [x for at in range(WINDOWS) for x in client.score(ids[at * WINDOW : (at + 1) * WINDOW])]
                prompt_bytes[wire], perplexity[wire] = (
                    between_hops() / WINDOWS / WINDOW / 2,
                    math.exp(-statistics.fmean(scores)),
                )
                list(client.generate(fresh_ids(1), max_tokens=128, **GREEDY))
                token_bytes[wire] = between_hops() / 128 / 2
    for name, sizes in (("a prompt", prompt_bytes), ("an answer, token by token", token_bytes)):
        detail = f"{sizes['int8']:.0f} and {sizes['bf16']:.0f} bytes for a token and a cut, with all framing"
        yield Row(f"bytes between hops for {name}", 100 * sizes["int8"] / sizes["bf16"], "%", at_most=56, detail=detail)
    detail = f"{perplexity['int8']:.4f} and {perplexity['bf16']:.4f}, on {WINDOWS} windows of {WINDOW} tokens"
    yield Row(
        "change in perplexity", 100 * (perplexity["int8"] / perplexity["bf16"] - 1), "%", at_most=0.5, detail=detail
    )
