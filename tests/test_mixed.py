"""Random effects, against a dense Laplace approximation and brute-force integration."""

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import rows, simulated
from scipy import integrate, linalg, special, stats

import jaxordinal as jo


class Dense:
    """A fit of y ~ x + z with three levels as a function of its parameters, with all effects in one matrix."""

    def __init__(self, fit, data, options):
        self.data, self.options, self.n_fixed = data, options, len(fit.params)
        self.model = {key: options[key] for key in ("family", "link") if key in options}
        self.factors, roots = [], []
        for name, cov in fit.random_cov.items():
            labels = data[name.split(":")].astype(str).agg(":".join, axis=1)
            members = labels.to_numpy()[:, None] == fit.modes[name].index.astype(str).to_numpy()
            z = data.assign(Intercept=1.0)[cov.columns].to_numpy()
            free = np.tril(cov.to_numpy() != 0)
            self.factors.append((members, z, free))
            roots.append(np.linalg.cholesky(cov)[free])
        self.params = np.concatenate([fit.params, *roots])

    def roots(self, params):
        entries = iter(params[self.n_fixed :])
        return [np.array([[next(entries) if f else 0 for f in row] for row in free]) for _, _, free in self.factors]

    def row_log_probs(self, p):
        x, z, offset, w = (self.data[name].to_numpy() for name in ("x", "z", "shift", "w"))
        p, rich = p[: self.n_fixed], "scale" in self.options
        cuts = p[:2] - x[:, None] * p[2] - z[:, None] * p[3 : 4 + rich] - rich * offset[:, None]
        scale = np.exp(rich * p[-1] * x)[:, None]
        return lambda shift: (
            w**rich * oracle.log_probs((cuts - shift[..., None]) / scale, self.data.y.to_numpy(), **self.model)
        )

    def laplace(self, params):
        pairs = zip(self.factors, self.roots(params), strict=True)
        design = np.hstack(
            [(members[:, :, None] * (z @ root)[:, None]).reshape(len(z), -1) for (members, z, _), root in pairs]
        )
        return oracle.dense_laplace(self.row_log_probs(params), design)

    def exact(self, params, points):
        ((members, z, _),), (root,) = self.factors, self.roots(params)
        with np.errstate(divide="ignore"):
            log_probs = self.row_log_probs(params)
            return oracle.integrated(
                lambda shift: np.maximum(log_probs(shift), -1e3), z @ root, members.argmax(1), points
            )


def check_optimum(fit, loglik, params, tolerance):
    assert fit.loglik == pytest.approx(loglik(params), abs=tolerance)
    covariance = np.linalg.inv(-oracle.hessian(loglik, params, 4e-3))
    assert_allclose(covariance @ oracle.gradient(loglik, params, 1e-3), 0, atol=3e-4)
    assert_allclose(fit.se, np.sqrt(np.diag(covariance))[: len(fit.se)], rtol=3e-3)
    assert fit.n_params == len(params)
    return covariance


RICH = {"nonparallel": "z", "scale": "x", "offset": "shift", "weights": "w"}


@pytest.fixture(scope="module")
def data():
    frame = simulated(21, n=240, levels=3, groups=10, deviation=0.9)
    frame["part"] = np.where(np.random.default_rng(0).uniform(size=240) < 0.25 + 0.25 * frame.y, 1, 0) ^ (frame.g % 2)
    return frame


@pytest.mark.parametrize(
    ("random", "options"),
    [
        ("(1 + x | g)", {"link": "probit", **RICH}),
        ("(1 + x || g)", {"family": "adjacent"}),
        ("(0 + x | g)", {"family": "continuation", "link": "cloglog"}),
        ("(1 | g/part) + (0 + x | g)", {}),
        ("(1 | h) + (1 + x | g)", RICH),
        ("(1 | g) + (1 | h) + (1 | g:part)", {}),
    ],
)
def test_laplace_matches_a_dense_one(data, random, options):
    fit = jo.fit(f"y ~ x + z + {random}", data, quadrature=1, **options)
    dense = Dense(fit, data, options)
    check_optimum(fit, lambda params: dense.laplace(params)[0], dense.params, 1e-6)

    _, u, covariance = dense.laplace(dense.params)
    roots = zip(dense.factors, dense.roots(dense.params), strict=True)
    to_b = linalg.block_diag(*(np.kron(np.eye(m.shape[1]), root) for (m, _, _), root in roots))
    assert_allclose(np.concatenate([m.to_numpy().ravel() for m in fit.modes.values()]), to_b @ u, atol=1e-5)
    variances = np.concatenate([v.to_numpy().ravel() for v in fit.mode_variances.values()])
    assert_allclose(variances, np.diag(to_b @ covariance @ to_b.T), atol=1e-5)


@pytest.mark.parametrize("pair_cost", [0, 10**6])
def test_three_crossed_factors_and_a_factor_nested_in_all(data, pair_cost, monkeypatch):
    monkeypatch.setattr("jaxordinal.sources.crossed._PAIR_COST", pair_cost)
    rng = np.random.default_rng(6)
    data = data.assign(g=data.g % 5, h=data.h % 4, part=data.index % 3)
    data["cell"] = data.groupby(["g", "h", "part"]).ngroup()
    latent = sum(np.cos(2.0 * data[name]) * 1.5 for name in ("cell", "g", "h", "part"))
    data["y"] = np.digitize(latent + rng.logistic(size=len(data)), [-1, 2])
    fit = jo.fit("y ~ x + z + (1 | part) + (1 | cell) + (1 | h) + (1 | g)", data, quadrature=1)
    dense = Dense(fit, data, {})
    assert fit.loglik == pytest.approx(dense.laplace(dense.params)[0], abs=1e-6)
    assert_allclose(oracle.gradient(lambda params: dense.laplace(params)[0], dense.params, 1e-3), 0, atol=1e-3)


@pytest.mark.parametrize(
    ("random", "options", "points"), [("(1 | g)", {"link": "loglog", **RICH}, 301), ("(1 + x | g)", {}, 41)]
)
def test_quadrature_matches_brute_force(data, random, options, points):
    fit = jo.fit(f"y ~ x + z + {random}", data, quadrature=11, **options)
    dense = Dense(fit, data, options)
    covariance = check_optimum(fit, lambda params: dense.exact(params, points), dense.params, 1e-5)
    deviation, error = dense.params[dense.n_fixed], np.sqrt(covariance[dense.n_fixed, dense.n_fixed])
    # The intercept, and x if it has a random slope, each take one group from their own variance.
    critical = stats.t.ppf(0.975, data.g.nunique() - 1)
    expected = deviation * np.exp(np.array([0, -critical, critical]) * error / deviation)
    assert_allclose(fit.variance_components().iloc[0, 2:].astype(float), expected, rtol=2e-3)


def test_the_default_recovers_a_large_deviation_from_pairs():
    rng = np.random.default_rng(1)
    pairs = pd.DataFrame({"g": np.repeat(np.arange(2000), 2), "x": rng.normal(size=4000)})
    pairs["y"] = np.digitize(pairs.x + 2 * rng.normal(size=2000)[pairs.g] + rng.logistic(size=4000), [-1, 1])
    laplace, default = (jo.fit("y ~ x + (1 | g)", pairs, **options) for options in ({"quadrature": 1}, {}))
    assert laplace.variance_components().estimate[0] < 1.85
    assert default.variance_components().estimate[0] == pytest.approx(2, abs=0.15)
    assert default.quadrature > 1
    assert "adaptive Gauss-Hermite quadrature" in str(default.summary())


def test_a_variance_of_zero_is_reached_and_flagged():
    fit = jo.fit("y ~ (1 | x)", rows(dict.fromkeys(range(10), (1, 2, 1))))
    assert fit.random_cov["x"].iloc[0, 0] == 0
    assert_allclose(fit.se, 0.3651, atol=5e-5)
    assert "on the boundary, as the variance of 'Intercept' is 0" in " ".join(fit.summary().notes)
    assert (fit.modes["x"] == 0).all(axis=None)


def test_a_correlation_of_one_is_reached_and_flagged():
    data = simulated(2, n=600, levels=3).assign(x=lambda d: d.z - 2)
    effect = np.linspace(-1.5, 1.5, 12)[data.g] * (1 + data.x)
    data["y"] = np.digitize(effect + np.random.default_rng(5).logistic(size=600), [-1, 1])
    fit = jo.fit("y ~ x + (1 + x | g)", data, quadrature=1)
    assert fit.variance_components().estimate[2] == 1
    assert np.isfinite(fit.se).all()
    assert "rank 1 of 2" in " ".join(fit.summary().notes)


def test_one_huge_group_among_tiny_ones():
    data = simulated(3, n=3060, levels=3).assign(g=np.append(np.zeros(3000, int), np.repeat(np.arange(1, 31), 2)))
    data.loc[3000:3019, "y"] = np.repeat([0, 2], 10)
    fit = jo.fit("y ~ x + z + (1 | g)", data, quadrature=10)
    params, deviation = fit.params.to_numpy(), np.sqrt(fit.random_cov["g"].iloc[0, 0])
    total = 0.0
    for group, own in data.groupby("g"):
        b = fit.modes["g"].iloc[group, 0] + np.sqrt(fit.mode_variances["g"].iloc[group, 0]) * np.linspace(-12, 12, 241)
        eta = params[:2] - (own[["x", "z"]].to_numpy() @ params[2:])[:, None] - b[:, None, None]
        terms = oracle.log_probs(eta, own.y.to_numpy()).sum(1) - (b / deviation) ** 2 / 2
        total += special.logsumexp(terms) + np.log((b[1] - b[0]) / deviation / np.sqrt(2 * np.pi))
    assert fit.loglik == pytest.approx(total, abs=1e-4)


def test_groups_split_among_chunks_in_any_order_and_under_any_labels():
    data = simulated(4, n=3000, levels=3, groups=150, deviation=1)
    fit = jo.fit("y ~ x + z + (1 | g)", data, quadrature=1)
    dense = Dense(fit, data, {})
    assert fit.loglik == pytest.approx(dense.laplace(dense.params)[0], abs=1e-5)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(-data.g, "D")
    for labels in ("id" + data.g.astype(str), pd.Categorical(data.g, range(200, -1, -1)), days):
        relabelled = data.assign(g=labels)
        other = jo.fit("y ~ x + z + (1 | g)", relabelled.sample(frac=1, random_state=0), quadrature=1)
        assert_allclose(other.predict(relabelled), fit.predict(), atol=1e-6)
        assert_allclose(other.modes["g"].loc[relabelled.g], fit.modes["g"].loc[data.g], atol=1e-5)


def test_the_order_of_terms_does_not_matter(data):
    one, other = (
        jo.fit(f"y ~ {terms}", data, **RICH) for terms in ("x + z + (1 | h) + (1 + x | g)", "(x | g) + z + (1 | h) + x")
    )
    for group in "gh":
        pd.testing.assert_frame_equal(one.random_cov[group], other.random_cov[group], atol=1e-7)


def test_a_factor_as_a_slope_equals_its_dummies(data):
    by_name = jo.fit("y ~ x + (1 + arm | g)", data, quadrature=1)
    by_hand = jo.fit("y ~ x + (0 + a + b + c | g)", data.join(pd.get_dummies(data.arm, dtype=float)), quadrature=1)
    assert by_name.random_cov["g"].columns.tolist() == ["Intercept", "arm[T.b]", "arm[T.c]"]
    assert by_name.loglik == pytest.approx(by_hand.loglik, abs=1e-7)


def test_valid_on_with_random_effects(data):
    fit = jo.fit("y ~ x + z + (1 | g)", data, quadrature=1, valid_on={"z": (-200, 200)}, **RICH)
    dense = Dense(fit, data, RICH)
    assert 0 <= jo.check_validity(fit, {"z": (-200, 200)}).min_gap < 1e-9
    edge = jo.check_validity(fit, {"z": (-200, 200)}).worst_point["z"]
    slope = oracle.gradient(lambda params: dense.laplace(params)[0], dense.params, 1e-3)
    assert slope[0] > 0
    assert_allclose(slope, slope[4] / edge * np.array([1, -1, 0, -edge, edge, 0, 0]), atol=1e-3)


def test_predictions_for_known_and_new_groups(data):
    fit = jo.fit("y ~ x + z + (1 | h) + (1 + x | g)", data, **RICH)
    new = pd.DataFrame({"x": 2.0, "z": 1.5, "shift": 0.3, "g": ["3", "3", "new", None], "h": [1, 99, 99, 1]})
    p, z = fit.params.to_numpy(), np.array([1, 2.0])
    by_g, by_h = z @ fit.random_cov["g"] @ z, fit.random_cov["h"].iloc[0, 0]

    def expected(shift, variance):
        def at(t):
            eta = (p[:2] - 2 * p[2] - 1.5 * p[3:5] - 0.3 - shift - np.sqrt(variance) * t) / np.exp(2 * p[5])
            return oracle.probabilities(eta) * np.exp(-t * t / 2) / np.sqrt(2 * np.pi)

        return integrate.quad_vec(at, -10, 10)[0]

    mode = fit.modes["g"].loc[3] @ z
    fitted = [
        expected(mode + fit.modes["h"].loc[1].item(), 0),
        expected(mode, by_h),
        expected(0, by_g + by_h),
        [np.nan] * 3,
    ]
    assert_allclose(fit.predict(new), fitted, atol=1e-9)
    assert_allclose(fit.predict(new.drop(columns=["g", "h"]), random="average"), [fitted[2]] * 4, atol=1e-9)
    assert_allclose(fit.predict(new.drop(columns=["g", "h"]), random="zero"), [expected(0, 0)] * 4, atol=1e-9)

    groups = new.iloc[[2] * 20_000].assign(g=np.arange(20_000) // 2, h=np.arange(20_000) // 2)
    drawn = jo.simulate(fit, groups, seed=0).to_numpy()
    assert_allclose(np.bincount(drawn) / 20_000, fitted[2], atol=0.015)
    assert np.corrcoef(drawn[::2], drawn[1::2])[0, 1] > 0.1


def test_the_summary_gives_the_intraclass_correlation(wine):
    fit = jo.fit("rating ~ temp + contact + (1 | judge)", wine)
    variance = fit.random_cov["judge"].iloc[0, 0]
    assert f"judge {variance / (variance + np.pi**2 / 3):.3f}" in " ".join(fit.summary().notes)
    assert "conditional on the group" in str(fit.odds_ratios())


@pytest.mark.parametrize(
    ("random", "options", "message"),
    [
        ("(1 | row)", {}, "has one row, so the variance"),
        ("(1 | same)", {}, "only one level of the response"),
        ("(1 | one)", {}, "has one level"),
        ("(1 | g) + (x | g)", {}, "each effect once"),
        ("(1 | g) + (1 | h)", {"quadrature": 200}, "limit of 150 for 1 effects a group and several"),
        ("(x + z + shift | g)", {"quadrature": 3}, "at most three effects"),
        ("(1 | g)", {"quadrature": 0}, "must be 'auto'"),
        ("(1 | g)", {"link": "cauchit"}, "several modes"),
        ("(1 | g)", {"family": "multinomial"}, "reference"),
        ("(1 | g + h)", {}, "must be a column"),
        ("(1 | g):z", {}, "must be added"),
        ("(0 | g)", {}, "no effects"),
        ("1 | g", {}, "needs brackets"),
        ("(1 | gg)", {}, "no column 'gg'"),
    ],
)
def test_refusals(data, random, options, message):
    with pytest.raises(jo.DataError, match=message):
        jo.fit(f"y ~ x + {random}", data.assign(row=data.index, same=data.y, one=1), **options)


def test_a_crossed_model_beyond_the_memory_is_refused(data, monkeypatch):
    monkeypatch.setattr("jaxordinal.runtime.devices.memory_limit", lambda: 50_000)
    with pytest.raises(jo.DataError, match=r"Crossed random effects on \d+ rows would take"):
        jo.fit("y ~ x + (1 | g) + (1 | h)", data)


@pytest.mark.parametrize("deviation", [0.0, 0.15, 1.0])
def test_a_start_from_some_groups_ends_at_the_same_optimum(deviation, monkeypatch):
    monkeypatch.setattr("jaxordinal.sources.sizes.most_rows", lambda *_: 1024)
    data = simulated(12, n=9000, groups=600, deviation=deviation)
    fit = jo.fit("y ~ x + (1 | g)", data, quadrature=1)
    monkeypatch.setattr("jaxordinal.fitting.starts._MANY_BATCHES", 10**6)
    expected = jo.fit("y ~ x + (1 | g)", data, quadrature=1)
    assert_allclose(fit.params, expected.params, atol=1e-8)
    assert_allclose(fit.random_cov["g"], expected.random_cov["g"], atol=1e-8)


def test_one_compiled_program_serves_every_hermite_rule(compilations):
    data = simulated(5, levels=3, groups=100, deviation=2)
    jo.fit("y ~ x + z + (1 | g)", data, quadrature=1)
    compilations.clear()
    assert jo.fit("y ~ x + z + (1 | g)", data).quadrature > 1
    jo.fit("y ~ x + z + (1 | g)", data, quadrature=150)
    assert not compilations


@pytest.mark.parametrize("quadrature", [1, 7])
def test_a_fit_by_gradients_is_that_of_the_exact_hessian(quadrature, monkeypatch):
    tables = [simulated(seed, levels=3, groups=10 * seed, deviation=seed / 4) for seed in range(1, 9)]
    fits = [jo.fit("y ~ x + z + (1 | g)", data, quadrature=quadrature) for data in tables]
    monkeypatch.setattr("jaxordinal.fitting.maximize.quickest", lambda task: task.model)
    for data, fit in zip(tables, fits, strict=True):
        exact = jo.fit("y ~ x + z + (1 | g)", data, quadrature=quadrature)
        assert_allclose(fit.params, exact.params, atol=1e-9)
        assert_allclose(fit.se, exact.se, rtol=2e-6)
        assert_allclose(fit.mode_variances["g"], exact.mode_variances["g"], rtol=1e-5, atol=1e-12)
