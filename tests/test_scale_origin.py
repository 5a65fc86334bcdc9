"""Nothing but the stated parameters depends on where a scale column has its origin."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import log_probs
from samples import simulated
from scipy import optimize, stats

import jaxordinal as jo


def heteroskedastic(seed=0, n=500, spread=0.15):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "s": rng.normal(size=n)})
    latent = data.x + 0.3 * data.z + np.exp(spread * data.s) * rng.logistic(size=n)
    return data.assign(y=np.searchsorted([-1, 0.2, 1.3], latent), w=rng.integers(1, 4, n), g=np.arange(n) % 25)


ORIGINS = [pytest.param(170, 9, id="height"), pytest.param(2010, 6, id="year"), pytest.param(-2010, 6, id="negative")]


@pytest.mark.parametrize(("origin", "unit"), ORIGINS)
@pytest.mark.parametrize("options", [{}, {"weights": "w", "cluster": "g"}, {"nonparallel": "z"}])
def test_tests_and_predictions(origin, unit, options, tmp_path):
    data = heteroskedastic()
    moved = data.assign(s=origin + unit * data.s)
    near, far = (jo.fit("y ~ x + z", own, scale="s", **options) for own in (data, moved))
    far.save(tmp_path / "fit.json")
    tools = [
        jo.term_tests,
        lambda fit: fit.summary().tables["Slopes"].z.astype(float),
        lambda fit: jo.contrast_test(fit, {"x": 1, "0|1": 1}).p_value,
        lambda fit: fit.confint().prod(axis=1) > 0,
    ]
    for tool in tools:
        for own in (far, jo.load(tmp_path / "fit.json")):
            assert_allclose(tool(own), tool(near), rtol=1e-5)
    tools = [
        lambda fit: fit.predict(interval=0.9),
        lambda fit: jo.marginal_effects(fit, "x")[["estimate", "se"]],
        lambda fit: jo.proportional_odds_test(fit, "wald"),
        lambda fit: jo.check_validity(fit, {"z": (-12, 12)}, draws=200).crossing_share,
        lambda fit: jo.check_validity(fit, {"z": (-np.inf, np.inf)}).valid,
        *[lambda fit: jo.term_tests(fit, "lr")] * ("cluster" not in options),
    ]
    for tool in tools:
        assert_allclose(tool(far), tool(near), rtol=1e-4)
    assert jo.term_tests(far).p_value["x"] < 1e-9
    unit_at_origin = np.exp(near.params["scale:s"] * origin / unit)
    assert_allclose(far.params[:-1], near.params[:-1] * unit_at_origin, rtol=1e-6)


@pytest.mark.parametrize(("origin", "unit"), ORIGINS)
def test_penalised_and_constrained_fits(origin, unit):
    data = heteroskedastic()
    for options in ({"penalty": jo.Ridge(50.0)}, {"nonparallel": "z", "valid_on": {"z": (-200, 200)}}):
        near, far = (
            jo.fit("y ~ x + z", data.assign(s=s), scale="s", **options) for s in (data.s, origin + unit * data.s)
        )
        assert_allclose(far.predict(), near.predict(), atol=1e-8)
        assert near.loglik < jo.fit("y ~ x + z", data, scale="s", nonparallel=options.get("nonparallel")).loglik - 1e-3


def best_loglik(data, slope=None, offset=0.0, starts=(0.0,)):
    """Of y ~ x with scale s, by plain optimisation at the mean scale. `slope` holds that of x where s is 0."""
    mean, spread = data.s.mean(), data.s.std()

    def loss(point):
        log_unit = point[4] * mean / spread
        own = point[3] if slope is None else slope * np.exp(-log_unit)
        location = own * data.x + offset * np.exp(-log_unit)
        eta = (point[:3] - location.to_numpy()[:, None]) / np.exp(point[4] * (data.s.to_numpy() - mean) / spread)[
            :, None
        ]
        with np.errstate(all="ignore"):
            return np.nan_to_num(-log_probs(eta, data.y.to_numpy()).sum(), nan=1e9, posinf=1e9)

    starts = starts if slope is None else [np.log(abs(slope)) * spread / mean]
    settings = {"method": "Nelder-Mead", "options": {"xatol": 1e-8, "fatol": 1e-9, "maxfev": 9000, "maxiter": 9000}}
    return max(-optimize.minimize(loss, [-1, 0.2, 1.3, 1, start], **settings).fun for start in starts)


@pytest.mark.parametrize(("origin", "unit"), [(3, 1), (170, 9), (2010, 6)])
def test_the_profile_of_a_slope_is_finite_and_right(origin, unit):
    data = heteroskedastic().assign(s=lambda d: origin + unit * d.s)
    fit = jo.fit("y ~ x", data, scale="s")
    for end in fit.confint(method="profile", names="x").iloc[0]:
        assert 2 * (fit.loglik - best_loglik(data, end)) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)
    assert_allclose(
        np.log(fit.confint(names="x")), np.log(fit.confint(method="profile", names="x")), rtol=0.2, atol=0.1
    )


@pytest.mark.parametrize("spread", [0, 0.4, -0.4])
def test_an_offset_beside_a_year(spread):
    data = heteroskedastic(1, spread=spread).assign(s=lambda d: 2010 + 6 * d.s, known=lambda d: 0.3 * d.z)
    fit = jo.fit("y ~ x", data, scale="s", offset="known")
    assert fit.loglik == pytest.approx(best_loglik(data, offset=data.known, starts=(1e-4, 0.3)), abs=1e-5)
    assert -500 * jo.scores(fit).log == pytest.approx(fit.loglik)


@pytest.mark.parametrize("sign", [1, -1])
def test_estimates_beyond_any_float_are_an_error(sign):
    data = heteroskedastic(spread=sign * 0.8).assign(year=lambda d: 2010 + 2 * d.s)
    with pytest.raises(jo.DataError, match="Centre the scale terms"):
        jo.fit("y ~ x", data, scale="year")
    assert jo.fit("y ~ x", data, scale="center(year)").params.iloc[-1] == pytest.approx(sign * 0.4, abs=0.1)


def test_the_score_test_of_a_mixed_model_has_no_origin():
    data = simulated(3, n=400, deviation=1)
    fits = (jo.fit("y ~ x + (1 | g)", data.assign(z=data.z + shift), scale="z", quadrature=1) for shift in (0, 30))
    assert_allclose(*map(jo.proportional_odds_test, fits), rtol=1e-6)
