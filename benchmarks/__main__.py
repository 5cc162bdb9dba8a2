"""`python -m benchmarks [SUITE]...` prints the tables, and saves them with a plot in `benchmarks/results`."""

import argparse
import dataclasses
import importlib
import json
import logging
import re
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import machine
from benchmarks.report import HEADER, Row, plot_ratios

RESULTS = Path(__file__).parent / "results"
SUITES = """
    speed-360M speed-1.7B cpu products-loops products-speed fixed_cost blocks memory quality accuracy
    gguf-families gguf-quality gguf-exact gguf-speed gguf_fetch download
    webgpu-families webgpu-formats webgpu-smollm2 sparse largest shards scale
    streams failover distance drafting-360M drafting-1.7B runner_up guessing-360M guessing-1.7B wire
    punching uplink packets-stream packets-link
    organising stepping crowd-lookups crowd-placement volunteers guest-pause guest-idle planner estimates
    adapters-360M training-loss training-speed training-memory
    liars tolerance hops crowd-attack strangers-audits strangers-flood strangers-prompt chaos fuzz soak
    gateway harness turns stalls-grammars stalls-prompts smollm3 quickstarts
""".split()  # noqa: SIM905
WITH_ARGUMENTS = (
    r"hops(-(calibration|honest|lies|nodes))+",
    r"speed-(360M|1.7B)-(bf16|int8|int4)",
    r"cpu(-(qwen3|oss|int8|int4|qwen3.5|glm|long|threads))+",
    r"(soak|stalls-grammars)-\d+",
    r"chaos(-(dense|recurrent|windowed|gguf|sparse))?(-\d+){0,2}",
    r"gguf-speed-(135M|360M|1.7B)",
    r"gguf-(quality|exact)-(135M|360M|1.7B)(-I?Q\w+)*",
    r"adapters-(135M|360M|1.7B)(-(bf16|int8|int4))*",
    r"largest(-(glm|deepseek|qwen))+",
    r"volunteers(-\d+){1,2}",
    r"webgpu-families(-\w+)+",
    r"gpu(-(check(-\w+)?|(llama|qwen3)(-bf16|-int4)?|offload|swarm))?(-rehearsal)?",
    r"triton_sweep(-(families|gguf|batches|compiled))?",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Let nothing else run meanwhile.")
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: all of those), or gpu; speed-1.7B-bf16 takes one precision",
    )
    suites = parser.parse_args().suites or SUITES
    for suite in suites:
        if suite not in SUITES and not any(re.fullmatch(pattern, suite) for pattern in WITH_ARGUMENTS):
            parser.error(f"there is no suite {suite}")
    logging.getLogger("layerswarm").setLevel(logging.ERROR)
    RESULTS.mkdir(exist_ok=True)
    versions = [f"{each.name} {each.version}" for each in metadata.distributions(name="llama-cpp-python")]
    print(", ".join([machine.describe(), *versions]))
    missed = False
    for suite in suites:
        module, *arguments = suite.split("-")
        print(f"\n### {suite}\n\n{HEADER}")
        rows = []
        (path,) = Path(__file__).parent.glob(f"*/{module}.py")
        for row in importlib.import_module(f"benchmarks.{path.parent.name}.{module}").run(*arguments):
            print(row, flush=True)
            rows.append(dataclasses.asdict(row))
            missed |= row.verdict == "MISSED"
        (RESULTS / f"{suite}.json").write_text(json.dumps(rows, indent=1))
    saved = [Row(**row) for path in sorted(RESULTS.glob("speed-*.json")) for row in json.loads(path.read_text())]
    if ratios := [row for row in saved if row.at_least]:
        plot_ratios(ratios, RESULTS / "speed.png")
    sys.exit(missed)


if __name__ == "__main__":
    main()
