"""A fit as a pytree: against `predict`, finite differences, and its own export."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import MODELS, simulated
from scipy import special, stats

import jaxordinal as jo

EXTRAS = [
    ("", {"scale": "z", "offset": "shift"}),
    (" + (1 + x | g)", {"quadrature": 1, "scale": "arm"}),
    ("", {"nonparallel": "z", "thresholds": "symmetric"}),
    (" + (1 | g) + (1 | h)", {"quadrature": 1, "nonparallel": "z"}),
    ("", {"absorb": "g"}),
]


def new_rows():
    """With unknown groups, and a missing value."""
    return simulated(99, n=40, groups=15).assign(x=lambda frame: frame.x.mask(frame.index == 3))


def assert_is_predict(fit, data, random="fitted", tolerance=1e-9, **options):
    model, rows = fit.to_jax(), fit.design(data, random, **options)
    expected = fit.predict(data, random, **options).to_numpy()
    assert_allclose(model.probs(rows), expected, atol=tolerance)
    y = np.arange(len(expected)) % expected.shape[1]
    assert_allclose(np.exp(model.log_prob(rows, y)), expected[np.arange(len(y)), y], atol=tolerance)


@pytest.mark.usefixtures("x64", "strict_dtypes")
@pytest.mark.parametrize(("family", "link"), MODELS)
def test_it_is_predict(family, link):
    turn, data = MODELS.index((family, link)), simulated(1, n=500, deviation=0.8)
    terms, options = EXTRAS[0 if link == "cauchit" else turn % 5] if family != "multinomial" else ("", {})
    terms, options = EXTRAS[4] if family == "adjacent" else (terms, options)
    fit = jo.fit("y ~ x + arm + z" + terms, data, family=family, link=link, **options)
    for random in ("fitted", "average", "zero"):
        assert_is_predict(fit, new_rows(), random, on_unknown="nan")


def test_a_loaded_fit_with_an_empty_cell_and_a_level_never_seen(tmp_path):
    data = simulated(2).assign(side=lambda frame: np.where((frame.h > 3) & (frame.arm != "a"), "l", "r"))
    jo.fit("y ~ arm * side + bs(z, df=4)", data, levels=[-1, 0, 1, 1.5, 2, 3]).save(tmp_path / "fit.json")
    fit, new = jo.load(tmp_path / "fit.json"), data.assign(side="l")
    assert fit.predict(new).isna().any(axis=None)
    assert_is_predict(fit, new, tolerance=1e-5)
    assert fit.to_jax().slopes.dtype == np.float32
    assert fit.design(new).x.dtype == np.float64


def test_the_file_of_each_format_version():
    for file in (Path(__file__).parent / "saved").glob("version-*.json"):
        assert_is_predict(jo.load(file), new_rows(), tolerance=1e-5)


@pytest.mark.usefixtures("x64")
def test_the_slopes_go_with_the_columns_in_the_order_of_the_formula():
    data = simulated(3)
    fit = jo.fit("y ~ x + arm + z", data, nonparallel="arm")
    model, x = fit.to_jax(), fit.design().x
    assert model.columns == tuple(dict.fromkeys(name.partition("@")[0] for name in fit.params.index[3:]))
    assert_allclose(x[:, [0, 3]], data[["x", "z"]])
    assert_allclose(jo.category_probs(jo.cumulative_logits(model.thresholds, model.slopes, x)), fit.predict())
    assert_allclose(jax.vmap(model.probs)(x), fit.predict())
    assert_allclose(model.log_prob(x, data.y.to_numpy()).sum(), fit.loglik)
    moved = model.replace(slopes=model.slopes.at[0, 1].add(0.01))
    assert_allclose(moved.probs(x), jo.category_probs(jo.cumulative_logits(moved.thresholds, moved.slopes, x)))


@pytest.fixture(scope="module")
def mixed():
    return jo.fit("y ~ x + z + (1 | g)", simulated(4, deviation=1), scale="z", quadrature=1)


@pytest.mark.usefixtures("x64")
def test_derivatives_in_both_modes_and_batches_of_parameters(mixed):
    model, rows = mixed.to_jax(), mixed.design(new_rows().dropna())
    rng, y = np.random.default_rng(0), np.arange(39) % 4
    move = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), model)

    def outcome(size):
        moved = jax.tree.map(lambda leaf, step: leaf + size * step, model, move)
        return moved.probs(rows)[:, 1].sum() + moved.log_prob(rows, y).sum()

    below, at, above = jax.vmap(outcome)(np.array([-1e-4, 0, 1e-4]))
    assert_allclose(jax.grad(outcome)(0.0), (above - below) / 2e-4, rtol=1e-6)
    assert_allclose(jax.jacfwd(jax.grad(outcome))(0.0), (above - 2 * at + below) / 1e-8, rtol=1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("deviation", [0.01, 3, 200])
def test_an_average_is_the_integral_and_its_log_holds_in_the_tail(mixed, deviation):
    model = mixed.to_jax().replace(scale=jnp.zeros(1), random_cov=(jnp.full((1, 1), deviation**2, float),))
    rows, t = mixed.design(pd.DataFrame({"x": [0.0, 3, 5000], "z": 2}), "average"), np.linspace(-9, 9, 400_001)
    eta = np.asarray(model.thresholds[0] - rows.x @ model.slopes)[:, None] - deviation * t
    expected = special.logsumexp(special.log_expit(eta) + stats.norm.logpdf(t), 1) + np.log(t[1] - t[0])
    near = slice(None if deviation < 5 else 2)
    assert_allclose(model.log_prob(rows, np.zeros(3, int))[near], expected[near], rtol=1e-8)
    assert_allclose(model.probs(rows)[:, 0], np.exp(expected), atol=1e-10)


def test_a_blank_row_spoils_no_gradient(mixed):
    data = simulated(5, n=20)
    model, y = mixed.to_jax(), data.y.to_numpy()
    holed, rest = mixed.design(data.assign(x=data.x.mask(data.index == 0))), mixed.design(data[1:])
    assert np.isnan(model.probs(holed)[0]).all()
    found = jax.grad(lambda model: model.log_prob(holed, y)[1:].sum())(model)
    assert_allclose(found.slopes, jax.grad(lambda model: model.log_prob(rest, y[1:]).sum())(model).slopes, atol=1e-4)


def test_an_export_serves_any_number_of_rows(mixed):
    model, data, (batch,) = mixed.to_jax(), simulated(5, n=2000, groups=15), jax.export.symbolic_shape("n")

    def symbolic(leaf):
        return jax.ShapeDtypeStruct((batch, *leaf.shape[1:]), jnp.asarray(leaf).dtype)

    serve = jax.jit(lambda model, rows, y: (model.probs(rows), model.log_prob(rows, y)))
    shapes = jax.tree.map(symbolic, (mixed.design(data), data.y.to_numpy()))
    exported = jax.export.deserialize(jax.export.export(serve)(model, *shapes).serialize())
    for table in (data[:1], data):
        probs, log_probs = exported.call(model, mixed.design(table), table.y.to_numpy())
        assert_allclose(probs, mixed.predict(table), atol=1e-5)
        assert_allclose(np.exp(log_probs), probs[np.arange(len(table)), table.y.to_numpy()], atol=1e-5)


@pytest.mark.parametrize("upper", [9, np.inf])
def test_a_valid_fit_stays_valid_in_float32(upper):
    edges = {"x": [-7.3, 6.1], "z": [-3.7, 9, min(upper, 1e6)], "shift": [-500, 0.1, 77], "arm": list("abc")}
    corners = pd.MultiIndex.from_product(edges.values(), names=list(edges)).to_frame(index=False)
    touching = 0
    for seed in range(15):
        data, domain = simulated(seed, n=150, levels=5), {"x": (-7.3, 6.1), "z": (-3.7, upper)}
        fit = jo.fit("y ~ x + shift + arm + z", data, nonparallel=["x", "z"], valid_on=domain)
        model, rows = fit.to_jax(), fit.design(corners)
        assert (model.probs(rows) >= 0).all()
        assert not np.isnan(model.log_prob(rows, np.arange(len(corners)) % 5)).any()
        assert_allclose(model.probs(fit.design()), fit.predict(), atol=1e-4)
        touching += jo.check_validity(fit, domain).min_gap < 1e-9
    assert touching > 10


def test_mistakes_are_named(mixed):
    model, rows = mixed.to_jax(), mixed.design()
    for wrong, message in (rows.x, "fit.design"), (new_rows(), "DataFrame"), (rows._replace(x=rows.x[:, :1]), "x has"):
        with pytest.raises(jo.DataError, match=message):
            model.probs(wrong)
    assert np.isnan(model.probs(rows._replace(groups=(np.full(300, 12),)))).all()
    assert np.isnan(model.log_prob(rows, np.full(300, 4))).all()
    data, slope = simulated(4, deviation=1), mixed.params["scale:z"]
    far = jo.fit("y ~ x + z", data.assign(year=data.z + 120 / slope), scale="year")
    with pytest.raises(jo.DataError, match="float32 cannot hold"):
        far.to_jax()
