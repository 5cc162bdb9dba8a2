import numpy as np
import pytest

from layerswarm.engine.sampler import Sampler
from layerswarm.protocol.messages import Sampling

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
LOGITS = np.log(SHARES).astype(np.float32) + 3


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1, "top_k": 2}, SHARES * [0, 1, 0, 1, 0]),
        ({"temperature": 1, "top_p": 0.7}, SHARES * [0, 1, 0, 1, 1]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, SHARES * [0, 1, 0, 1, 0]),
        ({"temperature": 0}, SHARES * [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(settings, weights, varied):
    sampler, draws = Sampler(5), 6000
    pairs = [(n, 0) if varied == "seed" else (0, n) for n in range(draws)]
    tokens = [sampler.sample(LOGITS, Sampling(seed=seed, **settings), position) for seed, position in pairs]
    found = np.bincount(tokens, minlength=5) / draws
    np.testing.assert_allclose(found, weights / weights.sum(), atol=0.02)
    assert not found[weights == 0].any()


def test_the_long_tail_of_a_real_vocabulary_gets_its_share():
    logits, sampler = np.zeros(50_000, np.float32), Sampler(50_000)
    logits[7] = np.log(50_000)
    tokens = [sampler.sample(logits, Sampling(temperature=1), position) for position in range(2000)]
    assert tokens.count(7) == pytest.approx(1000, abs=70)
    assert len(set(tokens)) > 900


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 1e-30}])
def test_ties_go_to_the_lowest_id(settings):
    logits = np.array([0, 2, 1, 2, 2], np.float32)
    assert {Sampler(5).sample(logits, Sampling(**settings), position) for position in range(50)} == {1}


def test_log_probabilities_are_accurate_and_show_nan():
    logits, sampler = np.random.default_rng(0).normal(0, 6, 1003).astype(np.float32), Sampler(1003)
    exact = logits - np.log(np.exp(logits.astype(np.float64)).sum())
    np.testing.assert_allclose([sampler.logprob(logits, token) for token in range(1003)], exact, rtol=0, atol=1e-5)
    logits[500] = np.nan
    assert np.isnan(sampler.logprob(logits, sampler.sample(logits, Sampling(1, 5, 0.5), 0)))
