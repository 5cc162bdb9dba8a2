"""`python -m layerswarm.sim_net.slow_node FACTOR ARGUMENTS...` is `layerswarm`, that many times as slow."""

import runpy
import sys
import time
from collections.abc import Sequence

from layerswarm.engine.runner import Engine, Job, Outcome


def main() -> None:
    factor = float(sys.argv.pop(1))
    run = Engine.run

    def run_slowly(engine: Engine, jobs: Sequence[Job]) -> list[Outcome]:
        began = time.perf_counter()
        outcomes = run(engine, jobs)
        time.sleep((factor - 1) * (time.perf_counter() - began))
        return outcomes

    Engine.run = run_slowly  # type: ignore[method-assign, assignment]
    runpy.run_module("layerswarm.cli", run_name="__main__")


if __name__ == "__main__":
    main()
