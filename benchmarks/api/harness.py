"""lm-eval scores a small task through the gateway, and with transformers. It needs `pip install "lm-eval[api,hf]"`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.api.gateway import gateway
from benchmarks.measure import smol
from benchmarks.report import Row

MODEL = smol("135M")
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small village"]),
    ("Bees make", ["honey", "steel", "music at night"]),
    ("Water freezes at zero degrees", ["Celsius", "of freedom", "north"]),
    ("The opposite of hot is", ["cold", "green", "a long way off"]),
    ("A week has seven", ["days", "legs", "kinds of cheese"]),
    ("Fish live in", ["water", "trees", "the desert"]),
    ("The sun rises in the", ["east", "cellar", "late evening"]),
    ("To write a letter you need a", ["pen", "ladder", "pair of oars"]),
]


def _scores(folder: Path, backend: str, arguments: str) -> list[float]:
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--tasks", "facts"]
    command += ["--include_path", str(folder), "--output_path", str(folder / backend), "--log_samples"]
    subprocess.run([*command, "--device", "cpu"], check=True, stdout=sys.stderr, cwd=folder)
    samples = [json.loads(line) for line in next((folder / backend).rglob("samples_*")).read_text().splitlines()]
    return [float(score) for each in sorted(samples, key=lambda s: s["doc_id"]) for score, _ in each["filtered_resps"]]


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, gateway(MODEL, 30, precision="float32") as (_, url, _):
        folder = Path(name)
        (folder / "facts.jsonl").write_text("\n".join(json.dumps({"text": t, "choices": c}) for t, c in QUESTIONS))
        task = {"task": "facts", "dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "facts.jsonl")}}
        task |= {"test_split": "train", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
        (folder / "facts.yaml").write_text(
            json.dumps(task | {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": 0})
        )
        ours = _scores(folder, "local-completions", f"model={MODEL},base_url={url}/v1/completions")
        theirs = _scores(folder, "hf", f"pretrained={MODEL},dtype=float32")
    error = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    yield Row(
        "largest difference in a log-likelihood, to lm-eval's hf backend",
        error,
        "",
        at_most=0.01,
        detail=f"{len(ours)} continuations",
    )
