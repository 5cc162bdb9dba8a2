"""`Infinity` and `NaN` in a model's JSON files, as Python and transformers write them."""

import json
import math

import pytest
import transformers

from layerswarm.common.errors import LocalError
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.sources.source import read_json
from layerswarm.model.tokenizer import Tokenizer
from support import checkpoints

YARN = {"rope_type": "yarn", "factor": 2.0}


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors.index.json"]
)
def test_what_python_writes_in_a_key_that_is_not_used_changes_nothing(tiny, tmp_path, name):
    path = checkpoints.copy_of(tiny, tmp_path / "copy") / name
    extras = {"_limits": [0.0, math.inf, -math.inf, math.nan], "_name_or_path": "/home/caf\udce9"}
    path.write_text(json.dumps(json.loads(path.read_text()) | extras))
    checkpoint = open_checkpoint(path.parent, tmp_path)
    assert checkpoint.weights()[0] == open_checkpoint(tiny, tmp_path).weights()[0]
    assert Tokenizer(checkpoint).template.exists


def test_special_floats_that_transformers_saved_are_read_back(tiny, tmp_path):
    folder = checkpoints.copy_of(tiny, tmp_path / "copy", weights=False)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.time_step_limit = [-math.inf, math.inf]
    config.save_pretrained(folder)
    source = open_checkpoint(folder, tmp_path).source
    assert read_json(source, "config.json")["time_step_limit"] == [-math.inf, math.inf]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rms_norm_eps": math.inf}, "rms_norm_eps to Infinity, .* only finite"),
        ({"rms_norm_eps": {"__float__": "NaN"}}, "rms_norm_eps to NaN, .* only finite"),
        ({"max_position_embeddings": math.inf}, "max_position_embeddings to Infinity"),
        ({"rope_parameters": {"rope_theta": math.inf}}, r"rope_parameters\.rope_theta to Infinity"),
        ({"rope_parameters": YARN | {"mscale": -math.inf}}, r"rope_parameters\.mscale to -Infinity"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1, math.inf]}}, r"to \[1,Infinity\]"),
        ({"rope_interleaved": math.nan}, "rope_interleaved to NaN, .* only false"),
    ],
)
def test_a_number_that_is_not_finite_is_refused_where_it_would_be_used(tiny, tmp_path, config, message):
    with pytest.raises(LocalError, match=message):
        open_checkpoint(checkpoints.copy_of(tiny, tmp_path / "copy", weights=False, **config), tmp_path)


@pytest.mark.parametrize("text", ["[1]", "Infinity", '{"a": Inf}', "[" * 100_000, '{"a": ' + "9" * 5000 + "}"], ids=len)
def test_what_python_cannot_read_as_an_object_is_damaged(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(LocalError, match=r"config\.json is damaged"):
        open_checkpoint(tmp_path, tmp_path)
