"""Textbook examples of proportional odds and of crossing, worked by hand to four decimals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxordinal as jo

pytestmark = pytest.mark.usefixtures("x64")


def probs(thresholds, slopes, x):
    return np.asarray(jo.category_probs(jo.cumulative_logits(thresholds, slopes, x)))


def odds_above(thresholds, slopes, x):
    below = probs(thresholds, slopes, x).cumsum()[:-1]
    return (1 - below) / below


def test_valid_nonparallel_slopes_at_one_point():
    model = [-1, 1], [[0.5, 1]], [1]
    assert_allclose(jo.cumulative_logits(*model), [-1.5, 0])
    assert_allclose(probs(*model).cumsum(), [0.1824, 0.5, 1], atol=5e-5)
    assert_allclose(probs(*model), [0.1824, 0.3176, 0.5], atol=5e-5)
    assert jo.certify(*model[:2], jo.Points([[1]])).valid


def test_validity_on_a_restricted_range():
    model = [-2, 0], [[0.2, 0.8]]
    x = np.linspace(0, 2, 5)
    assert_allclose(np.diff(jo.cumulative_logits(*model, x[:, None]))[:, 0], 2 - 0.6 * x)
    certificate = jo.certify(*model, jo.Box([0], [2]))
    assert certificate.valid
    assert_allclose([certificate.min_gap, certificate.worst_point[0]], [0.8, 2])
    assert_allclose(jo.cumulative_logits(*model, [2]), [-2.4, -1.6])
    assert_allclose(certificate.probabilities, [0.0832, 0.0848, 0.8320], atol=5e-5)
    assert_allclose(certificate.probabilities.cumsum()[1], 0.1680, atol=5e-5)


def test_a_crossing_makes_a_probability_negative():
    model = [-1, 1], [[1, -1]]
    assert_allclose(jo.cumulative_logits(*model, [-2]), [1, -1])
    assert_allclose(probs(*model, [-2]).cumsum()[:2], [0.7311, 0.2689], atol=5e-5)
    assert_allclose(probs(*model, [-2])[1], -0.4622, atol=1e-4)  # a difference of two rounded figures
    assert probs(*model, [-1])[1] == 0
    for x in (-2, -1.001, -1, 0, 3):
        certificate = jo.certify(*model, jo.Points([[x]]))
        assert certificate.min_gap == pytest.approx(2 + 2 * x)
        assert certificate.valid == (x >= -1)


def test_a_gap_of_three_minus_two_x_is_valid_up_to_one_and_a_half():
    assert jo.certify([0, 3], [[0, 2]], jo.Box(-np.inf, 1.5)).valid
    assert not jo.certify([0, 3], [[0, 2]], jo.Box(-np.inf, 1.501)).valid


@pytest.mark.parametrize(
    ("thresholds", "slopes", "valid"),
    [
        ([-1, 1], [[2, 2], [-1, -1]], True),
        ([1, -1], [[2, 2], [-1, -1]], False),
        ([-1, 1], [[2, 2], [-1, -1.001]], False),
    ],
)
def test_valid_everywhere_only_with_equal_slopes_and_ordered_thresholds(thresholds, slopes, valid):
    assert jo.certify(thresholds, slopes, jo.Box(-np.inf, np.inf)).valid == valid


def test_one_odds_ratio_across_three_thresholds():
    thresholds = [0, np.log(2), 2]
    before, after = odds_above(thresholds, [0.7], [0]), odds_above(thresholds, [0.7], [1])
    assert_allclose(after / before, 2.014, atol=5e-4)
    assert_allclose(before / after, 0.4966, atol=5e-5)
    assert_allclose([before[:2], after[:2]], [[1, 0.5], [2.014, 1.007]], atol=5e-4)


def test_an_odds_ratio_does_not_multiply_probabilities():
    assert_allclose([probs([np.log(2)], [0.7], [x])[1] for x in (0, 1)], [0.3333, 0.5017], atol=5e-5)


def test_four_category_probabilities():
    found = probs([-1, 0.5, 1.5], [0.4], [1])
    assert_allclose(found.cumsum(), [0.1978, 0.5250, 0.7503, 1], atol=5e-5)
    assert_allclose(found, [0.1978, 0.3272, 0.2253, 0.2497], atol=5e-5)
    assert found[2] == pytest.approx(expit(1.1) - expit(0.1))


def test_odds_conditional_on_a_group():
    at_zero, at_one = (odds_above([0.5, 2], [0.7, 0.3], [x, 1])[0] for x in (0, 1))
    assert at_zero == pytest.approx(0.8187, abs=5e-5)
    assert_allclose([at_one, at_one / at_zero], [1.649, 2.014], atol=5e-4)


@pytest.mark.parametrize(("slopes", "ratios"), [([[0.60, 0.65, 0.55]], [1.822, 1.916, 1.733]), ([-0.4], 0.6703)])
def test_odds_ratios_by_threshold(slopes, ratios):
    assert_allclose(odds_above([-1, 0, 1], slopes, [1]) / odds_above([-1, 0, 1], slopes, [0]), ratios, rtol=3e-4)
