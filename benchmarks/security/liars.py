"""Exact audits against each kind of liar, and against honest nodes, in virtual time."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from benchmarks.generated import tiny
from benchmarks.report import Row
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.testing.audits import try_audits
from layerswarm.sim_net.testing.liars import Lie


def run() -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        home = Path(folder)
        models, blamed = (tiny(home), tiny(home, 1)), 0
        for lie in get_args(Lie):
            tally = run_in_virtual_time(try_audits(*models, home, lie, 100))
            blamed += tally.blamed
            detail = f"{tally.right} of the 50 with `audit=1` went on to the honest answer"
            yield Row(f"caught in 100 streams: a node that {lie}", tally.caught, "", at_least=100, detail=detail)
        yield Row("honest nodes blamed in those streams", blamed, "", at_most=0)
        tally = run_in_virtual_time(try_audits(*models, home, None, 1000))
        yield Row(
            "blamed in 1,000 honest streams", tally.blamed, "", at_most=0, detail=f"{tally.exact} audited exactly"
        )
