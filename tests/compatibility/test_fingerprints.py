"""A model keeps the fingerprint that the release gave it, however the spec's classes change."""

import inspect
import json

import msgspec
import pytest
from msgspec.structs import fields, replace

from layerswarm.model import checkpoint
from layerswarm.model.families.registry import FAMILIES, read_spec
from layerswarm.model.fingerprint import config_key
from layerswarm.model.spec import Experts, LayerSpec, ModelSpec, Rope
from support.release import models
from support.release.source import GOLDEN, INPUTS
from support.release.values import read_table

TOKENIZER = read_table(INPUTS / "tokenizer.json")
RELEASED = read_table(GOLDEN / "models.json")
SPEC_KINDS = [ModelSpec, LayerSpec, Rope, Experts]

# Families and spec fields that the release lacks, as {config key with TOKENIZER: content of config.json}.
LATER = {}


def config_of(name):
    return read_table(INPUTS / "configs" / f"{name}.json")


def spec_of(name):
    return read_spec(config_of(name))[0]


def rebuilt(value, rebuild):
    """Return a spec in which `rebuild` has replaced each struct, the innermost first."""
    if isinstance(value, tuple):
        return tuple(rebuilt(item, rebuild) for item in value)
    if not isinstance(value, msgspec.Struct):
        return value
    inner = {name: rebuilt(getattr(value, name), rebuild) for name in value.__struct_fields__}
    return rebuild(replace(value, **inner))


def with_new_field(spec, kind, default, value):
    """Return the spec as a release would hold it in which `kind` has one more field."""
    later = msgspec.defstruct("Later", [("novelty", object, default)], bases=(kind,))

    def extend(struct):
        return later(*msgspec.structs.astuple(struct), value) if type(struct) is kind else struct

    return rebuilt(spec, extend)


def structs_of(spec):
    found = []
    rebuilt(spec, lambda struct: found.append(struct) or struct)
    return found


@pytest.mark.parametrize("name", RELEASED)
def test_a_model_has_the_fingerprint_that_the_release_gave_it(name, tmp_path):
    opened = checkpoint.open_checkpoint(models.save(name, tmp_path), tmp_path / "cache")
    fingerprint, _ = opened.weights()
    assert (fingerprint.config, fingerprint.weights) == (RELEASED[name]["config"], RELEASED[name]["weights"])
    assert config_key(spec_of(name), TOKENIZER) == RELEASED[name]["config"]


def test_every_family_and_every_field_of_the_spec_is_in_a_pinned_fingerprint():
    pinned = {entry["config"]: config_of(name) for name, entry in RELEASED.items()} | LATER
    specs = [read_spec(config)[0] for config in pinned.values()]
    assert [config_key(spec, TOKENIZER) for spec in specs] == list(pinned)
    assert {config["model_type"] for config in pinned.values()} == set(FAMILIES)
    structs = [struct for spec in specs for struct in structs_of(spec)]
    assert {type(struct) for struct in structs} == set(SPEC_KINDS)
    for kind in SPEC_KINDS:
        instances = [struct for struct in structs if type(struct) is kind]
        unset = [f.name for f in fields(kind) if all(getattr(each, f.name) == f.default for each in instances)]
        assert not unset


@pytest.mark.parametrize("kind", SPEC_KINDS)
def test_every_field_declares_the_name_under_which_it_is_hashed(kind):
    source = inspect.getsource(kind)
    assert not [field.name for field in fields(kind) if f'name="{field.encode_name}"' not in source]


def test_renaming_and_reordering_the_specs_fields_changes_no_fingerprint():
    def renamed_kind(kind):
        declared = [
            (f"other_{field.name}", object, msgspec.field(name=field.encode_name, default=field.default))
            for field in reversed(fields(kind))
        ]
        return msgspec.defstruct(f"Other{kind.__name__}", declared, kw_only=True)

    def rename(struct):
        return kinds[type(struct)](**{f"other_{name}": v for name, v in msgspec.structs.asdict(struct).items()})

    kinds = {kind: renamed_kind(kind) for kind in SPEC_KINDS}
    for name, released in RELEASED.items():
        assert config_key(rebuilt(spec_of(name), rename), TOKENIZER) == released["config"]


@pytest.mark.parametrize("kind", SPEC_KINDS)
@pytest.mark.parametrize(
    ("default", "equal", "other"),
    [
        (False, False, True),
        (None, None, 0),
        (1.5, float("1.5"), 2.0),  # as from a config: equal to the default, but another object
        (4096, int("4096"), 0),
        ("full attention", json.loads('"full attention"'), "linear"),
        ((1, 2), (*[1], 2), ()),
        (msgspec.field(default_factory=list), [], [1]),
    ],
)
def test_a_new_field_changes_the_fingerprint_only_away_from_its_default(kind, default, equal, other):
    spec = spec_of("gpt-oss")
    released = RELEASED["gpt-oss"]["config"]
    assert config_key(with_new_field(spec, kind, default, equal), TOKENIZER) == released
    assert config_key(with_new_field(spec, kind, default, other), TOKENIZER) != released


@pytest.mark.parametrize(("value", "is_the_same"), [(float("1.5"), True), (2.0, False)])
def test_opening_a_checkpoint_treats_a_new_field_in_the_same_way(value, is_the_same, tmp_path, monkeypatch):
    def read_later_spec(config):
        spec, unknown_keys = read_spec(config)
        return with_new_field(spec, Rope, 1.5, value), unknown_keys

    monkeypatch.setattr(checkpoint, "read_spec", read_later_spec)
    opened = checkpoint.open_checkpoint(models.save("llama", tmp_path, weights=False), tmp_path / "cache")
    assert (opened.config_key == RELEASED["llama"]["config"]) == is_the_same


def test_the_tokenizers_content_counts_but_not_the_order_of_its_keys():
    spec = spec_of("llama")
    assert config_key(spec, dict(reversed(TOKENIZER.items()))) == RELEASED["llama"]["config"]
    assert config_key(spec, TOKENIZER | {"added_tokens": []}) != RELEASED["llama"]["config"]
