"""`fit` and `estimate` are one engine, so they agree on estimates and on the verdict. FUZZ makes this longer."""

import os
import pickle
from dataclasses import fields
from inspect import signature

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import assert_same_fit, simulated

import jaxordinal as jo
from jaxordinal.fitting.search import Search
from jaxordinal.frames.options import Options
from jaxordinal.runtime.messages import from_message, to_message
from jaxordinal.sources import resident

pytestmark = pytest.mark.usefixtures("x64")
SEEDS = max(int(os.environ.get("FUZZ", 150)) // 50, 1)
ROWS, GROUPS, COLUMNS = 120, 30, ["a", "b", "c"]
NO_MAXIMUM = {jo.Status.UNIDENTIFIED, jo.Status.UNCONVERGED}
VERDICTS = {
    "are separated by": NO_MAXIMUM,
    "cannot tell these parameters apart": NO_MAXIMUM,
    "did not converge": NO_MAXIMUM,
    "so its slope is not identified": {jo.Status.COLLINEAR},
    "Every group of": {jo.Status.DEGENERATE_GROUPS},
    "has one level": {jo.Status.DEGENERATE_GROUPS},
    "cannot be told from the noise": {jo.Status.CONFOUNDED},
}
KINDS = [
    *("ordinary", "separated", "partly separated", "collinear", "constant", "units", "distant origin"),
    *("nearly collinear", "remote row", "contrary remote row", "wide gap", "few rows", "rare level", "rare dummy"),
    *("uniform groups", "one group"),
]


def hard_table(kind, seed):
    """Always of the same shape, so that `estimate` compiles once. Rows of weight 0 are absent."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    x, g, w = rng.normal(size=(ROWS, 3)), np.arange(ROWS) % GROUPS, np.ones(ROWS)
    y = np.searchsorted([-1.2, 0, 1.2], x @ [1, -0.5, 0] + rng.normal(size=GROUPS)[g] + rng.logistic(size=ROWS))
    match kind:
        case "separated":
            y = np.searchsorted([-0.7, 0, 0.7], x[:, 0])
        case "partly separated":
            x[:, 2] = (y == 3) & (rng.random(ROWS) < 0.5)
        case "collinear":
            x[:, 2] = 3 * x[:, 0] - x[:, 1] / 7 + 1
        case "constant":
            x[:, 1] = 0.1
        case "units":
            x *= 10.0 ** rng.integers(-12, 12, 3)
        case "distant origin":
            x += 10.0 ** rng.integers(3, 8, 3)
        case "nearly collinear":
            x[:, 0] = 2000 + rng.integers(8, size=ROWS)
            x[:, 2] = x[:, 0] ** 2
        case "remote row" | "contrary remote row":
            x[0, 0], y[0] = 10.0 ** rng.integers(5, 14), 3 if kind == "remote row" else 0
        case "wide gap":
            upper = rng.random(ROWS) < 0.5
            x[:, 0] += rng.choice([30, 100, 1000]) * upper
            y = 2 * upper + (y > 1)
        case "few rows":
            w[rng.integers(8, 20) :], y[:4] = 0, np.arange(4)
        case "rare level":
            y, w = np.where(y == 1, 2, y), rng.integers(1, 5, ROWS) * 1.0
            y[0] = 1
        case "rare dummy":
            x[:, 2] = np.arange(ROWS) < 2
        case "uniform groups":
            y = g % 4
        case "one group":
            g = 0 * g
    return pd.DataFrame(x, columns=COLUMNS).assign(y=y, g=g, w=w)


def check_agreement(data, estimate, formula, options):
    """Returns the status, or None where a validity constraint sets the two apart."""
    status = jo.Status(int(estimate.status))
    assert bool(estimate.converged) == (status is jo.Status.CONVERGED)
    can_cross = "nonparallel" in options and "family" not in options
    if can_cross and estimate.converged and not estimate.valid:
        return None
    try:
        fit = jo.fit(formula, data, weights="w", **options)
    except jo.OrdinalError as error:
        fit = str(error)
    if isinstance(fit, str):
        (expected,) = (statuses for words, statuses in VERDICTS.items() if words in fit)
        assert status in expected, fit
        return status
    if can_cross and any("Active constraint" in note for note in fit.summary().notes):
        return None
    assert status is jo.Status.CONVERGED
    assert float(estimate.loglik) == pytest.approx(fit.loglik, abs=1e-6)
    slopes = np.asarray(estimate.slopes)
    slopes = [*slopes[0], *slopes[1:, 0]] if "nonparallel" in options else slopes.ravel()
    placed = fit.se.notna().to_numpy()  # A threshold in a wide gap has no one value.
    assert (np.abs(np.append(estimate.thresholds, slopes) - fit.params) / fit.se)[placed].max() < 1e-4
    return status


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"link": "cloglog", "thresholds": "equidistant"},
        {"link": "cauchit"},
        {"link": "probit", "nonparallel": ["a"]},
        {"family": "adjacent", "penalty": jo.Ridge(0.5)},
        {"family": "continuation", "nonparallel": ["a"], "penalty": jo.Ridge(0, 2.0, standardize=False)},
        {"quadrature": 1},
    ],
    ids=str,
)
def test_fit_and_estimate_agree_on_hard_data(options):
    mixed, seen = "quadrature" in options, set()
    for kind in KINDS if mixed else KINDS[:-2]:
        for seed in range(SEEDS):
            data = hard_table(kind, seed)
            extras = {"groups": data.g.to_numpy(), "num_groups": GROUPS} if mixed else {}
            extras |= {"nonparallel": [0]} if "nonparallel" in options else {}
            given = data[COLUMNS].to_numpy(), data.y.to_numpy(), 4, data.w.to_numpy()
            estimate = jo.estimate(*given, max_steps=500, **options | extras)
            try:
                seen.add(check_agreement(data, estimate, "y ~ a + b + c" + " + (1 | g)" * mixed, options))
            except AssertionError as error:
                error.add_note(f"On {kind}, seed {seed}.")
                raise
    assert jo.Status.CONVERGED in seen
    assert seen & NO_MAXIMUM or options["penalty"].slopes


def test_estimate_says_why_it_failed():
    data = hard_table("ordinary", 0)
    x, y, w = data[COLUMNS].to_numpy(), data.y.to_numpy(), data.w.to_numpy()
    statuses = jax.vmap(lambda w: jo.estimate(x, y, 4, w).status)(np.array([w, w * (y != 1), -w]))
    assert statuses.tolist() == [jo.Status.CONVERGED, jo.Status.LACKS_LEVELS, jo.Status.NOT_FINITE]
    t, pair = np.arange(ROWS) % 2, np.arange(ROWS) // 2
    confounded = jo.estimate(t[:, None], y, 4, groups=pair, num_groups=60, z=np.column_stack([w, t]))
    assert confounded.status == jo.Status.CONFOUNDED


def test_a_threshold_in_a_wide_gap_leaves_the_slopes_their_derivatives():
    data = hard_table("wide gap", 0)
    x, y = data[COLUMNS].to_numpy(), data.y.to_numpy()
    slope = jax.jit(lambda w: jo.estimate(x, y, 4, w).slopes[1])
    move = np.random.default_rng(0).normal(size=ROWS)
    expected = (slope(1 + 1e-5 * move) - slope(1 - 1e-5 * move)) / 2e-5
    assert float(jax.grad(slope)(np.ones(ROWS)) @ move) == pytest.approx(float(expected), rel=1e-5)


def test_evaluating_changes_nothing():
    record = jo.fit("y ~ x + (1 | g)", simulated(1, deviation=1), quadrature=1)._record
    objective, params = Search.of(record.task(), record.optimum.scaling).objective, record.optimum.internal
    first = objective(params)
    objective(3 * params, first[1])
    jax.tree.map(assert_array_equal, objective(params), first)


def test_refits_and_tests_reuse_the_packed_rows(monkeypatch):
    data, packed, pack = simulated(1, n=6000), [], resident.pack_rows
    expected = jo.fit("y ~ x + z", data, link="probit")
    monkeypatch.setattr(resident, "pack_rows", lambda *given, **words: packed.append(None) or pack(*given, **words))
    fit = jo.fit("y ~ x + z", data)
    jo.term_tests(fit, "lr"), fit.confint(method="profile", names="x"), jo.proportional_odds_test(fit)
    assert_same_fit(fit.update(link="probit"), expected)
    assert len(packed) == 1


def test_a_refit_moves_columns_as_a_new_fit_would_make_them(tmp_path):
    data, formula = simulated(2, n=900), "y ~ arm + bs(z, df=4) + x + x:arm"
    data.to_parquet(tmp_path / "rows.parquet")
    expected = jo.fit(formula, data, nonparallel=["arm", "x"], family="adjacent")
    for source in (data, tmp_path):
        moved = jo.fit(formula, source, nonparallel="x:arm", family="adjacent").update(nonparallel=["x", "arm"])
        assert_same_fit(moved, expected)
        moved.save(tmp_path / ".fit.json")
        for copy in (pickle.loads(pickle.dumps(moved)), jo.load(tmp_path / ".fit.json")):
            assert_allclose(copy.predict(data), expected.predict(data), atol=1e-9)


def test_the_options_are_the_arguments_of_fit():
    arguments = {name: own.default for name, own in signature(jo.fit).parameters.items() if name != "data"}
    defaults = {field.name: field.default for field in fields(Options)}
    assert defaults | {"formula": None, "penalty": None} == arguments | {"formula": None}


def test_hosts_exchange_arrays_and_no_code():
    sums = {"sums": (np.arange(6.0).reshape(2, 3), np.float32(2), [None, np.inf, b"\xff"]), (1, "a"): {3}}
    np.testing.assert_equal(from_message(to_message(sums)), sums)
    assert from_message(to_message(jo.Ridge(1.0))) == jo.Ridge(1.0)
    with pytest.raises(TypeError, match="cannot be sent"):
        to_message(len)
    forged = b'["record", "jaxordinal.runtime.devices", "Path", "x"]'
    with pytest.raises(TypeError, match="not a record"):
        from_message(len(forged).to_bytes(8) + forged)
