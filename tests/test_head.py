"""The ordinal head of a network."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import LINKS, MODELS

import jaxordinal as jo

pytestmark = pytest.mark.usefixtures("strict_dtypes")
COUNTS = np.array([5, 20, 1, 14])


def shaken(head, size, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: leaf + (size * rng.normal(size=leaf.shape)).astype(leaf.dtype), head)


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_it_starts_at_the_frequencies_and_its_loss_is_that_of_its_probabilities(family, link):
    head = jo.Head.init(COUNTS, 3, nonparallel=True, family=family, link=link)
    features, y = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32), np.arange(8) % 4
    assert_allclose(head.probs(features), np.tile(COUNTS / 40, (8, 1)), atol=1e-6)
    head = shaken(head, 0.2)
    assert_allclose(jax.jit(jo.Head.log_prob)(head, features, y), np.log(head.probs(features)[np.arange(8), y]), 2e-4)


@pytest.mark.parametrize("size", [1, 30, 1e4])
def test_no_parameters_and_no_features_make_curves_cross(size):
    features = (size * np.random.default_rng(1).normal(size=(500, 3))).astype(np.float32)
    for seed in range(5):
        head = shaken(jo.Head.init(np.ones(40), 3, nonparallel=True), size, seed)
        assert (np.diff(head.thresholds) >= 0).all()
        assert (np.diff(jax.jit(jo.Head.logits)(head, features)) >= 0).all()
        assert (head.probs(features) >= 0).all()


def test_gradients_stay_right_in_float32_however_wrong_it_is():
    head = jo.Head.init([1, 1, 1], 1, nonparallel=True)
    # With the gap at exp(-500) and the location at 10,000, log P is -500 - 10,000.
    head = replace(head, first=jnp.zeros(()), slopes=jnp.ones(1), steps=jnp.array([-500.0]))
    value, (by_head, by_features) = jax.value_and_grad(jo.Head.log_prob, (0, 1))(head, jnp.array([1e4]), 1)
    assert value.dtype == np.float32
    assert_allclose([value, by_head.first, by_head.steps[0], by_features[0]], [-10_500, 1, 1, -1], rtol=1e-6)
    assert_allclose([by_head.slopes[0], by_head.step_slopes[0, 0]], [-1e4, 1e4], rtol=1e-6)


@pytest.mark.parametrize("link", LINKS)
def test_the_pull_on_a_closed_gap_never_fades(link):
    """As a gap closes, its probability becomes proportional to exp(step), under any link."""

    def log_prob(step, location):
        head = replace(jo.Head.init(np.ones(3), 1, link=link), slopes=jnp.ones(1), steps=step[None])
        return head.log_prob(location[None], 1)

    steps, locations = np.meshgrid(np.float32([-25, -35.9, -36.1, -90, -1e4]), np.float32([-3, 0, 3]))
    values, pulls = jax.vmap(jax.value_and_grad(log_prob))(steps.ravel(), locations.ravel())
    assert_allclose(pulls, 1, atol=1e-5)
    densities = np.reshape(values - steps.ravel(), (3, 5))[:, :4]
    assert_allclose(densities, densities[:, :1].repeat(4, 1), atol=1e-4)


def test_weights_padding_and_bad_labels():
    head, features = shaken(jo.Head.init(COUNTS, 2), 0.3), jnp.arange(6.0).reshape(3, 2)
    expected = head.loss(features[jnp.array([0, 0, 1])], jnp.array([2, 2, 3]))
    assert_allclose(head.loss(features, jnp.array([2, 3, -1]), jnp.array([2, 1, 0])), expected, rtol=1e-6)
    padded = jax.grad(jo.Head.loss)(head, features.at[2].set(np.nan), jnp.array([2, 3, 1]), jnp.array([2, 1, 0]))
    assert_allclose(
        padded.slopes, jax.grad(jo.Head.loss)(head, features[:2], jnp.array([2, 3]), np.array([2, 1])).slopes
    )
    assert np.isnan(head.loss(features, jnp.array([2, 3, 4])))
    with pytest.raises(jo.DataError, match="shape of the features"):
        head.loss(features, jnp.zeros((3, 1), int))
    with pytest.raises(jo.DataError, match="positive"):
        jo.Head.init([3, 0, 2], 2)


def test_two_categories_are_logistic_regression():
    head = replace(jo.Head.init([1, 3], 1), slopes=jnp.ones(1))
    assert_allclose(head.log_prob(jnp.array([2.0]), 1), jax.nn.log_sigmoid(2 + np.log(3)), rtol=1e-6)
