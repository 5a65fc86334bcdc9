"""An accelerator's sizes, run on whatever device there is: equal answers, small transfers, bounded temporaries."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import assert_same_fit, simulated

import jaxordinal as jo
from jaxordinal.inference import prediction
from jaxordinal.runtime import tuning
from jaxordinal.runtime.devices import Devices
from jaxordinal.sources import resident
from jaxordinal.validity.sweep import scanning

PROGRAMS = [
    (resident, "_large_step"),
    (resident, "_small_step"),
    (resident, "_small_step_in_place"),
    (resident, "_large_step_in_place"),
    (prediction, "_probabilities"),
    (prediction, "_crossed_pairs"),
    (scanning, "_pytree_tile"),
    (scanning, "_least_by_codes"),
    (scanning, "_first_invalid"),
]


@pytest.fixture
def use(monkeypatch):
    return lambda sizes: monkeypatch.setitem(tuning.BY_PLATFORM, jax.default_backend(), sizes)


class Calls:
    """The calls of the programs that pass over rows, each of which must lower for CUDA."""

    def __init__(self):
        self.count, self.temporaries = 0, {}

    def watched(self, program):
        def call(*given, **words):
            self.count += 1
            key = program, str(jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), given)), str(words)
            if key not in self.temporaries:
                traced = program.trace(*given, **words)
                traced.lower(lowering_platforms=("cuda",))
                self.temporaries[key] = traced.lower().compile().memory_analysis().temp_size_in_bytes
            return program(*given, **words)

        return call

    def assert_within(self, budget):
        assert 0 < max(self.temporaries.values()) <= budget


@pytest.fixture
def calls(monkeypatch):
    found = Calls()
    for module, name in PROGRAMS:
        monkeypatch.setattr(module, name, found.watched(getattr(module, name)))
    return found


@pytest.fixture
def sent(monkeypatch):
    """The bytes of each transfer of rows to a device."""
    sizes, put = [], Devices.put

    def counted(self, tree, *spec):
        sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(tree)))
        return put(self, tree, *spec)

    monkeypatch.setattr(Devices, "put", counted)
    return sizes


def wide_table(n_rows, n_columns=20):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n_rows, n_columns))).add_prefix("x")
    return table.assign(y=np.searchsorted([-1, 0, 1], table.x0 + rng.logistic(size=n_rows)))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + z + arm", {"nonparallel": "x", "valid_on": {"x": (-300, 300)}, "cluster": "g", "weights": "w"}),
        ("y ~ x + arm", {"family": "adjacent", "scale": "z", "offset": "shift", "robust": True}),
        ("y ~ x + (1 | g)", {"cluster": "g"}),
        ("y ~ x + (x | g)", {"quadrature": 3, "family": "continuation"}),
        ("fine ~ x + z", {"link": "probit", "cluster": "h"}),
        ("y ~ x * C(g % 40)", {}),
        ("y ~ x + z", {"absorb": ["h", "arm"], "robust": True}),
    ],
    ids=["constrained", "scale", "refined", "slopes", "levels", "coded", "absorbed"],
)
def test_fits_and_predictions_agree_within_a_budget(use, request, formula, options):
    data = simulated(1, n=30_011, groups=10_000, deviation=1.5)
    data["fine"] = (10 * (data.y + data["shift"])).round()
    use(tuning.CPU)
    expected = jo.fit(formula, data, **options)
    predicted = expected.predict(data, "average")

    # A smaller budget makes a table of this size meet it, as one of millions of rows would meet the real one.
    use(sizes := replace(tuning.ACCELERATOR, budget=2**24, prediction_numbers=2**17))
    calls = request.getfixturevalue("calls")
    fit = jo.fit(formula, data, **options)
    assert_same_fit(fit, expected, 1e-6)
    assert fit.quadrature == expected.quadrature
    assert (fit.quadrature > 1) == ("|" in formula)
    assert_allclose(fit.predict(data, "average"), predicted, atol=1e-7)
    calls.assert_within(sizes.budget)


def test_crossed_factors_and_the_bootstrap_agree(use, request):
    data, results = simulated(2, n=5000, groups=60, deviation=1), []
    for sizes in (tuning.CPU, tuning.ACCELERATOR):
        use(sizes)
        results.append((jo.fit("y ~ x + (1 | g) + (1 | h)", data), jo.bootstrap(jo.fit("y ~ x", data), 12).draws))
        calls = request.getfixturevalue("calls")
    assert_same_fit(results[1][0], results[0][0])
    assert_allclose(results[1][1], results[0][1], atol=1e-8)
    calls.assert_within(tuning.ACCELERATOR.budget)


def test_the_iterative_solver_lowers_for_an_accelerator(use, calls):
    use(tuning.ACCELERATOR)
    data = simulated(3, n=30_000, groups=6000, deviation=1).assign(h=lambda d: d.index % 3000)
    assert jo.fit("y ~ x + (1 | g) + (1 | h)", data, quadrature=3).loglik_error > 0
    calls.assert_within(tuning.ACCELERATOR.budget)


def test_a_large_table_is_sent_once_and_predicted_in_one_call(use, sent, calls):
    use(tuning.ACCELERATOR)
    table = wide_table(600_000)
    fit = jo.fit("y ~ .", table, nonparallel="x0", robust=True)
    assert 1 <= sum(sent) / (8 * 20 * len(table)) <= 1.25
    calls.count = 0
    fit.predict(table)
    assert calls.count == 2  # One looks for crossings.
    calls.assert_within(tuning.ACCELERATOR.budget)


def test_a_pass_over_a_stream_sends_little_more_than_its_design(use, sent, monkeypatch, tmp_path):
    table, passes, fold = wide_table(200_000), [], resident.Streamed.fold
    for number, rows in enumerate([slice(150_001), slice(150_001, 153_000), slice(153_000, None)]):
        table[rows].to_parquet(tmp_path / f"{number}.parquet")
    use(tuning.CPU)
    expected = jo.fit("y ~ .", table)

    def counted(*given):
        sent.clear()
        result = fold(*given)
        passes.append(sum(sent) / (8 * 20 * len(table)))
        return result

    use(tuning.ACCELERATOR)
    monkeypatch.setattr(resident.Streamed, "fold", counted)
    assert_same_fit(jo.fit("y ~ .", tmp_path), expected)
    assert 1 <= min(passes) <= max(passes) <= 1.25


def network(weights, point):
    hidden = jnp.tanh(jnp.tanh(point @ weights[0]) @ weights[1])
    return jnp.array([0.0, 0.3, 0.6]) + hidden @ weights[2]


def wide_network(width):
    rng = np.random.default_rng(0)
    shapes = (4, width), (width, width), (width, 3)
    return jax.tree_util.Partial(network, [jnp.asarray(rng.normal(size=s) / s[0] ** 0.5, "float32") for s in shapes])


def test_a_sweep_of_a_wide_network_keeps_to_the_budget(use, calls, monkeypatch):
    use(tuning.ACCELERATOR)
    evaluate = scanning._pytree_tile

    def first_tile_only(*given):
        evaluate(*given)
        raise StopIteration

    monkeypatch.setattr(scanning, "_pytree_tile", first_tile_only)
    with pytest.raises(StopIteration):
        jo.sweep(wide_network(1024), jo.Grid(*[np.linspace(-1, 1, 100, dtype="float32")] * 4))
    calls.assert_within(tuning.ACCELERATOR.budget)


@pytest.mark.usefixtures("calls")
def test_sweeps_agree(use):
    grid = jo.Grid(*(np.linspace(-2, 2, count, dtype="float32") for count in (17, 23, 19, 21)))
    slopes = np.random.default_rng(0).normal(size=(4, 3)) / 4
    for model in ((wide_network(16),), (np.array([-1.0, 0, 1]), slopes)):
        results = []
        for sizes in (tuning.CPU, tuning.ACCELERATOR):
            use(sizes)
            results.append(jo.sweep(*model, grid, first=50, map_axes=(3, 0)))
        assert 0 < results[0].n_invalid == results[1].n_invalid < results[0].n_points
        assert_array_equal(results[0].invalid_points, results[1].invalid_points)
        assert_allclose(results[0].gap_map, results[1].gap_map, atol=1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("mixed", [False, True])
def test_mapped_estimates_agree_and_lower_for_cuda(use, mixed):
    data = simulated(3, n=400, deviation=1)
    groups = {"groups": data.g.to_numpy(), "num_groups": 12} if mixed else {}
    weights = np.random.default_rng(0).poisson(1.0, (3, 400)) * 1.0

    def fit(weights):
        return jo.estimate(data[["x", "z"]].to_numpy(), data.y.to_numpy(), 4, weights, **groups).slopes

    use(tuning.ACCELERATOR)
    mapped = jax.jit(jax.vmap(fit)).trace(weights)
    assert "cusolver" in mapped.lower(lowering_platforms=("cuda",)).as_text()
    formula, found = "y ~ x + z" + " + (1 | g)" * mixed, mapped.lower().compile()(weights)
    expected = [jo.fit(formula, data.assign(w=own), weights="w", quadrature=1).params[3:] for own in weights]
    assert_allclose(found, expected, atol=1e-7)


def test_the_sizes_follow_the_device_of_the_work(monkeypatch):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert Devices().tuning is tuning.ACCELERATOR
    assert Devices(jax.sharding.Mesh([cpu], ("rows",))).tuning is tuning.CPU
    with jax.default_device(cpu):
        assert Devices().tuning is tuning.CPU


def test_running_out_of_memory_is_an_error_with_a_remedy(monkeypatch):
    def exhausting(*_, **__):
        return jnp.zeros((2**24, 2**24)).block_until_ready()

    data = simulated(1)
    fit = jo.fit("y ~ x", data)
    monkeypatch.setattr(resident, "_small_step", exhausting)
    monkeypatch.setattr(prediction, "_probabilities", exhausting)
    monkeypatch.setattr(scanning, "_pytree_tile", exhausting)
    for job in (lambda: jo.fit("y ~ x", data), fit.predict, lambda: jo.sweep(wide_network(4), jo.Grid(*[[0.0]] * 4))):
        with pytest.raises(jo.OrdinalError, match=r"ran out of memory.*mesh="):
            job()
