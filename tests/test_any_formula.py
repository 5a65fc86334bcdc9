"""Proofs and constraints for terms that are not polynomials, and out to infinity."""

import os

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxordinal as jo
from jaxordinal.api.result import record_of
from jaxordinal.frames.domains.extents import read_extents
from jaxordinal.frames.domains.safe_ranges import Gaps

TRIALS = int(os.environ.get("FUZZ", 150)) // 15
INFINITY = np.inf


def table(seed, n=200, levels=3):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=n), rng.uniform(0, 3, n)
    latent = 0.8 * x + 0.3 * z + rng.logistic(size=n)
    y = np.searchsorted(np.quantile(latent, np.arange(1, levels) / levels), latent)
    return pd.DataFrame({"x": x, "z": z, "w": 1 + rng.lognormal(size=n), "arm": rng.choice(["a", "b"], n), "y": y})


def prover_of(terms, domain):
    """From a gap's intercept and slope differences to what is found. The fit only supplies the formula's state."""
    fit = jo.fit(f"y ~ {terms}", table(0, 600), nonparallel=True, penalty=jo.Ridge(5.0))
    blueprint = record_of(fit).schema.blueprint
    extents = read_extents(blueprint, domain)
    return lambda at_zero, slopes: Gaps(blueprint, np.array([at_zero]), np.array(slopes)[:, None], 1).smallest(extents)


def random_terms(rng):
    def of(name):
        forms = ["np.log({0} + 4)", "np.sqrt({0} + 3)", "np.exp(-{0})", "np.abs({0} - 1)", "I({0} > 0.7)", "{0}"]
        forms += ["np.clip({0}, 0.2, 1.5)", "I(1 / (1 + {0} ** 2))", "np.log1p({0} ** 2)", "I(({0} + 3) ** 1.5)"]
        return rng.choice(forms).format(name)

    return f"{of('x')} + {of('z')}:{rng.choice(['arm', of('x')])} + np.tanh(x * z)"


@pytest.mark.parametrize(
    "terms",
    [
        "arm * np.log1p(z) + np.sqrt(z) + x",
        "bs(np.log(z + 1), df=4, lower_bound=0, upper_bound=2) + cr(x, df=3, constraints='center'):np.exp(-z)",
        "C(x > 0.5) * I(z.clip(upper=2) ** 0.5) + I((x >= 0.5) * x)",
        "np.where(arm == 'a', np.log(z + 1), np.abs(x)) + poly(np.exp(x), 2)",
        "scale(np.log(z + 0.1)) + cc(x, df=3, constraints='center')",
        *(random_terms(np.random.default_rng(seed)) for seed in range(max(TRIALS // 4, 2))),
    ],
)
def test_the_bracket_holds_the_minimum_of_a_search(terms):
    domain, rng = {"x": (-2, 2), "z": (0, 3)}, np.random.default_rng(1)
    prove, spec = prover_of(terms, domain), model_matrix(terms, table(0, 600)).model_spec
    axes = [np.linspace(-2, 2, 201), np.linspace(0, 3, 121), ["a", "b"]]
    grid = pd.MultiIndex.from_product(axes, names=["x", "z", "arm"]).to_frame(index=False)
    design = spec.get_model_matrix(grid).to_numpy(float)[:, 1:]
    for _ in range(TRIALS):
        slopes = rng.normal(size=design.shape[1])
        gaps = -design @ slopes
        best = grid.iloc[[gaps.argmin()] * 1000]
        near = best.assign(**{n: (best[n] + rng.uniform(-0.03, 0.03, 1000)).clip(*domain[n]) for n in domain})
        least = min(gaps.min(), -(spec.get_model_matrix(near).to_numpy(float)[:, 1:] @ slopes).max())
        found = prove(0.0, slopes)
        assert not found.searched
        assert found.bound <= least
        assert found.bound <= found.gap < found.bound + 1e-4


def test_a_dip_a_millionth_of_the_domain_wide():
    prove = prover_of("np.log(z + 1) + I(z + np.exp(-((z - 1.2345678) / 1e-6) ** 2)) + z", {"z": (0, 3)})
    assert prove(1.0, [0, 0.99, -0.99]).bound == pytest.approx(0.01, abs=1e-8)
    found = prove(1.0, [0, 1.01, -1.01])
    assert (found.gap, found.point["z"]) == pytest.approx((-0.01, 1.2345678), abs=1e-8)


@pytest.mark.parametrize(
    ("terms", "cases"),
    [
        ("np.log(w)", [([-1], 1), ([1e-3], -INFINITY), ([0], 1)]),
        ("np.log(w) + w", [([2, -1], 3 - 2 * np.log(2)), ([-9, 1e-6], -INFINITY), ([1, -1e-9], 2 - np.log(1e9))]),
        ("np.sqrt(w) + np.log1p(w)", [([1e-4, -50], -INFINITY), ([-1, 0], 2)]),
        ("I(w / (1 + w)) + np.exp(-w)", [([0.5, 0], 0.5), ([0, -1], 1)]),
        ("np.exp(w / 30) + I(w ** 2)", [([1e-3, -1], -INFINITY), ([-1, 0], 1 + np.exp(1 / 30))]),
        ("np.minimum(w, 5) + I(w > 9)", [([1, -1], -4), ([0.1, 1], -0.5)]),
        ("np.log(w):z + z", [([-1, -1], 1), ([-1, 1e-3], -INFINITY)]),
    ],
)
def test_infinite_ends_are_decided_by_limits(terms, cases):
    prove = prover_of(terms, {"w": (1, INFINITY), **({"z": (0, INFINITY)} if "z" in terms else {})})
    for slopes, least in cases:
        found = prove(1.0, slopes)
        assert found.gap == pytest.approx(least, abs=1e-5)
        assert least - 1e-4 <= found.bound <= least


@pytest.mark.parametrize("term", ["np.exp(year - 2020)", "I(2 ** (year - 2020))", "I(1 / (1 + np.exp(2022 - year)))"])
def test_a_term_that_underflows_where_the_domain_begins(term):
    data = table(0, 600).assign(year=lambda d: 2017 + d.z)
    blueprint = record_of(jo.fit(f"y ~ {term}", data, nonparallel=True)).schema.blueprint
    gaps, extents = Gaps(blueprint, np.ones(1), np.full((1, 1), 2.0), 1), {"year": (0.0, INFINITY)}
    found = gaps.smallest(extents)
    assert found.bound <= found.gap < -0.99
    assert found.point["year"] > 2020
    ((_, edge),) = gaps.safe_intervals(extents, "year")
    assert model_matrix(term, pd.DataFrame({"year": [edge]})).iloc[0, 1] == pytest.approx(0.5)


def test_a_logarithm_that_would_cross_far_out_is_constrained():
    seed = next(s for s in range(20) if not jo.check_validity(free_log(s), {"w": (1, INFINITY)}))
    report = jo.check_validity(free_log(seed), {"w": (1, INFINITY)})
    assert (report.proven, report.min_gap) == (True, -INFINITY)
    fit = free_log(seed).update(valid_on={"w": (1, INFINITY)})
    assert fit.loglik == pytest.approx(jo.fit("y ~ np.log(w)", table(seed)).loglik, abs=1e-6)
    assert jo.check_validity(fit, {"w": (1, INFINITY)})
    assert (fit.predict({"w": [1, 1e9, 1e99]}) >= 0).all(axis=None)
    assert "and on the domain of valid_on" in " ".join(str(fit.summary()).split())


def free_log(seed):
    return jo.fit("y ~ np.log(w)", table(seed), nonparallel=True)


def test_a_function_of_the_callers_is_only_searched():
    def squashed(column):
        return column / (1 + column)

    fit = jo.fit("y ~ squashed(w) + np.log(z)", table(1), nonparallel=True, valid_on={"w": (1, 50)})
    report = jo.check_validity(fit, {"w": (1, 50)})
    assert (bool(report), report.proven, report.min_gap >= 0, report.lower_bound) == (False, False, True, -INFINITY)
    assert "searched, not proven, as a term in w" in str(report)
    assert "not proven valid on the domain" in " ".join(str(fit.summary()).split())


def test_a_function_that_hides_a_known_one_is_not_trusted():
    def log(column):
        return np.log(column) + 5 * (abs(column - 2.3456) < 1e-7)

    assert not jo.check_validity(jo.fit("y ~ log(w)", table(1), nonparallel=True)).valid


@pytest.mark.parametrize(
    ("terms", "domain"),
    [
        ("poly(x, 2) + z", {"x": (-INFINITY, INFINITY), "z": (0, INFINITY)}),
        ("poly(x, 3)", {"x": (-3000, 3000)}),
        ("x + I(x ** 2) + I(x ** 3)", {"x": (-1e6, 1e6)}),
        ("arm * poly(x, 3)", {"x": (-3, INFINITY)}),
        ("np.log(w) + w", {"w": (1, INFINITY)}),
    ],
)
def test_constrained_fits_do_not_fail(terms, domain):
    far = np.append(0, 10.0 ** np.arange(-1, 40, 0.25))
    points = {name: np.append(far, -far).clip(*ends) for name, ends in domain.items()}
    for seed in range(23, 23 + TRIALS):
        fit = jo.fit(f"y ~ {terms}", table(seed, levels=3 + seed % 3), nonparallel=True, valid_on=domain)
        assert jo.check_validity(fit, domain)
        assert (fit.predict(pd.DataFrame({"arm": "b", **points})) >= 0).all(axis=None)


def test_the_constrained_maximum_is_that_of_a_free_parameterisation():
    """A gap is valid on that domain just when it is (a + b x)^2 + c^2 + d^2 z."""
    for seed in range(TRIALS):
        data = table(seed)
        x, z, y = data.x.to_numpy(), data.z.to_numpy(), data.y.to_numpy()

        def loss(p, x=x, z=z, y=y):
            first = p[0] + p[1] * x + p[2] * x**2 + p[3] * z
            second = first + (p[4] + p[5] * x) ** 2 + p[6] ** 2 + p[7] ** 2 * z
            curves = np.stack([0 * x, special.expit(first), special.expit(second), 1 + 0 * x])
            return -np.log(np.diff(curves, axis=0)[y, np.arange(len(y))]).sum()

        best = optimize.minimize(loss, [-0.5, -0.5, 0, 0, 0.8, 0.1, 0.8, 0.2], method="BFGS", tol=1e-7)
        domain = {"x": (-INFINITY, INFINITY), "z": (0, INFINITY)}
        fit = jo.fit("y ~ poly(x, 2) + z", data, nonparallel=True, valid_on=domain)
        assert fit.loglik == pytest.approx(-best.fun, abs=1e-5)


def test_draws_of_a_bootstrap_or_a_table():
    fit = jo.fit("y ~ np.log(w) + x", table(2), nonparallel="np.log(w)")
    replicates, ends = jo.bootstrap(fit, 50), np.log([1, 500])
    draws = replicates.draws
    gaps = np.min(
        [draws["1|2"] - draws["0|1"] - end * (draws["np.log(w)@1|2"] - draws["np.log(w)@0|1"]) for end in ends], 0
    )
    for given in (replicates, draws.iloc[:, ::-1], draws.to_dict("list")):
        report = jo.check_validity(fit, {"w": (1, 500)}, draws=given)
        assert 0 < report.crossing_share == (gaps < 0).mean()
        assert_allclose(report.gap_interval, np.quantile(gaps, [0.025, 0.975], method="inverted_cdf"), atol=1e-3)
    for given, message in ((draws.iloc[:, 1:], "lack '0|1'"), (draws.shift(), "not all finite")):
        with pytest.raises(jo.DataError, match=message):
            jo.check_validity(fit, draws=given)
