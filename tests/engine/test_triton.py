"""The Triton kernels without a GPU: interpreted beside plain torch, and compiled for real cards."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import families

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton exists only for Linux"),
]
PROGRAM = Path(__file__).parents[1] / "support" / "triton_runs.py"
SHARED_BYTES = 99 << 10  # the least that a block gets on any of these cards
# A family, its precision, and how many tokens the long stream holds. At 575, the splits wrap round. At 830, sliding-
# window layers have freed pages.
CASES = [
    ("llama", "bf16", 575),
    ("llama-yarn", "int8", 63),
    ("mistral", "int4", 130),
    ("qwen3-moe", "int8", 30),
    ("gemma3-text", "int4", 830),
    ("phi3-longrope", "bf16", 9),
    ("gpt-oss-mxfp4", "int4", 30),
    ("gpt2", "int8", 9),
]


def run(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run(
        [sys.executable, "-P", PROGRAM, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("cases", [CASES[:4], CASES[4:]], ids=["first", "rest"])
def test_the_kernels_agree_with_plain_torch(cases, home, tmp_path):
    names = [f"{families.save(name, tmp_path)[0]},{precision},{held}" for name, precision, held in cases]
    reports = run("interpret", home / "cache", *names, interpret=True)
    assert list(reports) == names
    for name, report in reports.items():
        assert max(report["rows"]) < 0.03, name
        assert (report["logits"] < 0.05, report["logprobs"] < 1e-4, report["same_tokens"]) == (True, True, True), name
        assert report["same_bits_alone_with_every_page"], name
        assert report["has_freed_pages"] == name.endswith(",830"), name


def test_the_product_unpacks_the_very_weights_that_the_cpu_has():
    assert run("multiply", interpret=True) == {format: [2, 0] for format in ("bf16", "int8", "int4", "mxfp4")}


@pytest.mark.parametrize("capability", [86, 89, 90])
def test_the_kernels_compile_ahead_of_time(capability, home, tmp_path):
    model = families.save({86: "gpt2", 89: "gemma3-text", 90: "gpt-oss-mxfp4"}[capability], tmp_path)[0]
    kernels = run("compile", capability, home / "cache", model, interpret=False)
    names = {"_multiply", "norm", "settle", "activate", "remember", "attend", "combine", "draw"}
    assert {kernel["name"] for kernel in kernels} == names
    assert all(each["cubin"] and each["shared"] <= SHARED_BYTES and not each["rough_sine"] for each in kernels)
