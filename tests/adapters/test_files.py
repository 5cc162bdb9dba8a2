"""Adapters as users have them: in a folder or on the hub, and those that must be refused."""

import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from layerswarm.common.errors import LocalError
from layerswarm.model.adapters.files import open_adapter
from layerswarm.model.checkpoint import open_spec
from support.adapters import copy_with
from support.hub import NAME, Hub

FIRST = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def spec(tiny, home):
    return open_spec(tiny, home)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "sets use_dora to true, which is not supported"),
        ({"peft_type": "PROMPT_TUNING"}, 'sets peft_type to "PROMPT_TUNING"'),
        ({"bias": "all"}, "sets bias"),
        ({"modules_to_save": ["score"]}, "sets modules_to_save"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ({"r": "5"}, r"not valid: Expected `int`, got `str` - at `\$.r`"),
        ({"r": 513}, "<= 512"),
        ({"r": 4}, "a rank of 4 need"),
        ({"alpha_pattern": {"(": 1}}, "not valid"),
        ({"base_model_name_or_path": "friends/tiny-chat"}, "was made for friends/tiny-chat, not for friends/tiny"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name(loras, spec, tmp_path, config, message):
    with pytest.raises(LocalError, match=message):
        open_adapter(copy_with(loras[0], tmp_path / "adapter", **config), spec, NAME)


def test_a_republished_base_is_the_same_and_a_folders_name_earns_only_a_warning(loras, spec, tmp_path, caplog):
    adapter = copy_with(loras[0], tmp_path / "adapter", base_model_name_or_path="unsloth/Tiny-bnb-4bit")
    open_adapter(adapter, spec, "friends/tiny-GGUF:Q4_0")
    for model in ("friends/unsloth_Tiny-GGUF:Q4_0", "friends/Tiny-i1-GGUF", "friends/Tiny+long"):
        open_adapter(adapter, spec, model)
    assert not caplog.text
    open_adapter(adapter, spec, "my-copy")
    assert "was made for unsloth/Tiny-bnb-4bit, not for my-copy" in caplog.text


def test_an_adapter_of_other_sizes_names_its_base(loras, spec, tiny):
    for other, problem in [
        (replace(spec, mlp_width=128), r"mlp.down_proj have the shapes \[5, 160\]"),
        (replace(spec, layers=spec.layers[:4]), "it changes layer 4"),
        (replace(spec, family="phi3"), "mlp.gate_proj, which this model lacks"),
    ]:
        with pytest.raises(LocalError, match=f"is for another base model: .*{problem}.*made for .*{tiny.name}"):
            open_adapter(loras[0], other, tiny.name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.lm_head.lora_A.weight": np.ones((5, 96), np.float32)}, "has the tensor .*lm_head"),
        ({FIRST: None}, "only one of the two factors"),
        ({FIRST: np.full((5, 96), np.nan, np.float32)}, "holds NaN"),
        ({FIRST: np.ones((5, 96), np.int8)}, "as I8"),
    ],
)
def test_weights_that_cannot_be_applied_are_refused_by_name(loras, spec, tmp_path, changes, message):
    path = copy_with(loras[0], tmp_path / "adapter") / "adapter_model.safetensors"
    save_file({name: each for name, each in (load_file(path) | changes).items() if each is not None}, path)
    with pytest.raises(LocalError, match=message):
        open_adapter(path.parent, spec, "tiny")


def test_what_is_no_adapter_says_so(loras, spec, tiny, tmp_path):
    pickled = copy_with(loras[0], tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    for adapter, message in [
        (tiny, "is no PEFT adapter"),
        (pickled, "pickled weights can run code"),
        (pickled / "adapter_config.json", "is a file"),
        (tmp_path / "absent", "neither a folder nor"),
    ]:
        with pytest.raises(LocalError, match=message):
            open_adapter(adapter, spec, "tiny")


def test_an_adapter_comes_from_the_hub_once_and_then_works_without_it(loras, spec, tmp_path):
    expected = open_adapter(loras[0], spec, "tiny").layer_part(3, "float32")
    with Hub(shutil.copytree(loras[0], tmp_path / "repository")) as hub, hub.in_this_process(tmp_path):
        assert [open_adapter(NAME, spec, "tiny").layer_part(3, "float32") for _ in range(2)] == [expected] * 2
        assert hub.count("GET .*safetensors") == 1
        with pytest.raises(LocalError, match="neither a folder nor"):
            open_adapter("friends/absent", spec, "tiny")
        hub.fail(".", 503)
        assert open_adapter(NAME, spec, "tiny").layer_part(3, "float32") == expected
