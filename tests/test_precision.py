"""Sums over many rows in float32 and in half precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxordinal as jo

THRESHOLDS = np.array([-1.0, 1.0])


def gradient_by_level(location):
    """(3, 2): the derivatives of log P(Y = y) in the two thresholds."""
    below = expit(THRESHOLDS - location)
    density, probs = below * (1 - below), np.diff(below, prepend=0, append=1)
    return np.array([[1, 0], [-1, 1], [0, -1]]) * density / probs[:, None]


@pytest.mark.parametrize("slopes", [[0.0], [[0.0, 0.0]]])
def test_the_thresholds_gradient_over_thirty_million_rows(slopes):
    y = np.arange(30_000_000, dtype=np.int32) % 3
    x = jnp.zeros((len(y), 1))
    found = jax.grad(jo.log_likelihood)(jnp.asarray(THRESHOLDS, jnp.float32), jnp.asarray(slopes), x, y)
    assert_allclose(found, 1e7 * gradient_by_level(0).sum(0), rtol=1e-4)


def test_the_marginal_likelihoods_gradient_over_many_rows():
    """A deviation of 0 leaves the plain likelihood."""
    y = np.arange(6_000_000, dtype=np.int32) % 3
    given = jnp.zeros(0), 0.0, jnp.zeros((len(y), 0)), y, y * 0, 1
    found = jax.grad(jo.marginal_log_likelihood)(jnp.asarray(THRESHOLDS, jnp.float32), *given)
    assert_allclose(found, 2e6 * gradient_by_level(0).sum(0), rtol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_mean_gradient_in_half_precision(dtype):
    y = np.arange(8192) % 3
    expected, thresholds, ones = gradient_by_level(1)[y].mean(0), jnp.asarray(THRESHOLDS, dtype), jnp.ones(8192, dtype)
    found = jax.grad(lambda at: jo.log_prob(at, ones, y).mean())(thresholds)
    assert found.dtype == jo.log_prob(thresholds, ones, y).dtype == dtype
    assert_allclose(np.asarray(found, float), expected, atol=2e-3)
    assert_allclose(expected, [0.202, 0.052], atol=1e-3)
    total = jax.grad(jo.log_likelihood)(thresholds, ones[:1], ones[:, None], y)
    assert_allclose(np.asarray(total, float) / 8192, expected, atol=2e-3)

    head = jo.Head.init([1, 2, 1], 1)
    narrow = jax.tree.map(lambda leaf: leaf.astype(dtype), head)
    for weights in (None, ones):
        wide, half = (jax.grad(jo.Head.loss)(own, ones[:, None], y, weights) for own in (head, narrow))
        assert_allclose(np.asarray(half.steps, float), wide.steps, atol=5e-3)
        assert_allclose(np.asarray(half.first, float), wide.first, atol=5e-3)


def test_a_batch_of_nothing_but_padding_has_no_loss_and_no_gradient():
    head, features = jo.Head.init([1, 2, 1], 2, nonparallel=True), jnp.array([[1.0, 2.0], [np.nan, 0]])
    value, gradients = jax.value_and_grad(jo.Head.loss, (0, 1, 3))(head, features, jnp.array([1, -1]), jnp.zeros(2))
    assert value == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))
    assert head.loss(features[:0], jnp.zeros(0, int)) == 0
    assert jnp.isnan(head.loss(jnp.ones((2, 2)), jnp.array([1, 1]), jnp.array([1.0, -1.0])))
