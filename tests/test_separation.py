import numpy as np
import pytest
from samples import MODELS, counts, rows, simulated

import jaxordinal as jo

SEPARATED = {0: (5, 5, 5), 1: (0, 0, 10)}


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_separation_names_the_column_and_the_penalty_that_mends_it(family, link):
    with pytest.raises(jo.SeparationError, match=r"separated by 'x':.*penalty=jo.Ridge\(1.0\)"):
        jo.fit("y ~ x", rows(SEPARATED), family=family, link=link)
    assert np.isfinite(jo.fit("y ~ x", rows(SEPARATED), family=family, link=link, penalty=jo.Ridge(1.0)).se).all()


def test_only_the_separating_columns_are_named():
    data = simulated(1, n=6000)
    data["top"], data["bottom"] = ((data.y == y) & (data.index < 12) for y in (3, 0))
    with pytest.raises(jo.SeparationError, match="separated by 'top', 'bottom':"):
        jo.fit("y ~ x + top + arm + bottom + z", data)


@pytest.mark.parametrize(("levels", "thresholds"), [(4, "flexible"), (60, "flexible"), (4, "symmetric")])
def test_complete_separation(levels, thresholds):
    data = simulated(2).assign(y=lambda d: np.floor(levels * (d.z - 1) / 2))
    with pytest.raises(jo.SeparationError, match="separated by 'z':"):
        jo.fit("y ~ z + arm", data, thresholds=thresholds)


def test_separation_by_a_combination_of_columns():
    data = simulated(3).assign(y=lambda d: (d.x + d.z > 2).astype(int))
    with pytest.raises(jo.SeparationError, match="separated by 'x', 'z':"):
        jo.fit("y ~ x + z", data)


def test_an_empty_end_level_separates_a_cutpoint_specific_slope(wine):
    with pytest.raises(jo.SeparationError, match=r"separated by 'temp\[T.warm\]':.*make their slopes shared"):
        jo.fit("rating ~ temp + contact", wine, nonparallel="temp")
    assert np.isfinite(
        jo.fit("rating ~ temp + contact", wine, nonparallel="temp", penalty=jo.Ridge(differences=1)).se
    ).all()


def test_a_domain_can_block_the_separating_direction():
    data = rows({0: (10, 10, 10), 1: (0, 10, 10)})
    with pytest.raises(jo.SeparationError):
        jo.fit("y ~ x", data, nonparallel=True)
    assert jo.check_validity(jo.fit("y ~ x", data, nonparallel=True, valid_on={"x": (-1, 1)}), {"x": (-1, 1)}).valid


def test_large_but_finite_slopes_fit():
    data = counts({0: (10**10, 1), 1: (1, 10**10)})
    assert jo.fit("y ~ x", data, weights="n").params["x"] == pytest.approx(2 * np.log(1e10), rel=1e-7)


def test_one_overlapping_pair_makes_the_fit_finite():
    data = simulated(4, n=2000).sort_values("x", ignore_index=True).assign(y=lambda d: (d.index >= 1000).astype(int))
    data.loc[[999, 1000], "y"] = 1, 0
    assert 100 < jo.fit("y ~ x", data).params["x"] < np.inf


def test_separation_in_a_mixed_model():
    data = simulated(5, deviation=1).assign(top=lambda d: (d.y == 3) & (d.index < 40))
    with pytest.raises(jo.SeparationError, match="separated by 'top':"):
        jo.fit("y ~ x + top + (1 | g)", data)
