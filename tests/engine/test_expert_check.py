"""The self-check of layers with experts, where a near tie may fall either way."""

import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from layerswarm.engine.devices import selfcheck
from layerswarm.engine.devices.routing import SCORE_NOISE, judge_routing, router_scores
from layerswarm.engine.devices.sample_specs import SPECS, narrowed
from layerswarm.engine.devices.samples import generate_weights
from layerswarm.engine.pytorch.backend import choose_experts
from layerswarm.engine.runner import Engine
from layerswarm.model.spec import Experts
from support import block_specs, golden

MANY = Experts(32, 4, 64, True)


@pytest.mark.parametrize("experts", [MANY, Experts(4, 4, 64, True), replace(MANY, sigmoid=True), block_specs.GROUPED])
def test_a_clear_choice_is_the_references_and_stands_whatever_the_rounding(experts):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 1, (300, experts.count)).astype(np.float32)
    bias = rng.normal(0, 0.1, (1, experts.count)).astype(np.float32) if experts.sigmoid else None
    chosen, is_clear = judge_routing(scores, experts, bias)

    def stands(moved):
        found = choose_experts(torch.tensor(moved), experts, None if bias is None else torch.tensor(bias)).experts
        return np.take_along_axis(chosen, found.numpy(), 1).all(1)

    noise = 0.99 * SCORE_NOISE * scores.std(1, keepdims=True)
    standing = np.all([stands(scores + noise * rng.choice([-1, 1], scores.shape)) for _ in range(30)], 0)
    assert (stands(scores).all(), standing[is_clear].all(), is_clear.mean() > 0.9 * standing.mean()) == (True,) * 3


@pytest.mark.parametrize(("name", "index"), [("latent", 1), ("recurrent", 1), ("attention-by-layer", 0)])
def test_both_references_tell_the_same_scores_of_a_router(name, index):
    weights = golden.made_up_weights(block_specs.SPECS[name], "bf16")
    inputs = np.random.default_rng(0).normal(0, 1, (100, weights.spec.hidden_size)).astype(np.float32)
    kernels, plain = (router_scores(Engine(weights, 1, kind), index, inputs, 1) for kind in (None, "torch"))
    assert np.abs(kernels - plain).max() < 0.02 * plain.std()


@pytest.fixture(scope="module")
def mixture():
    spec = narrowed(SPECS["experts"], 128)
    weights = generate_weights(replace(spec, layers=(replace(spec.layers[0], experts=MANY),) * 2), "int8")
    return weights, selfcheck.expect(weights, 1)


def test_other_rounding_passes(mixture):
    weights, expected = mixture
    assert selfcheck.compare(Engine(weights, 1), expected) < 0.3


def test_one_expert_that_is_read_from_the_wrong_place_fails_though_few_rows_show_it(mixture):
    weights, expected = mixture
    unit = weights.units["layer-0"]
    down = unit.matrices["experts_down"]
    wrapped = dataclasses.replace(down, packed=down.packed[np.arange(MANY.count) % (MANY.count - 1)])
    units = weights.units | {"layer-0": dataclasses.replace(unit, matrices=unit.matrices | {"experts_down": wrapped})}
    engine = Engine(dataclasses.replace(weights, units=units), 1)
    assert selfcheck.compare(engine, expected._replace(routings={})) < 1
    with pytest.raises(selfcheck.MismatchError, match="rows of layers 0:1 differ"):
        selfcheck.compare(engine, expected)
