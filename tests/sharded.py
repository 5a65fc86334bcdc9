"""Checks that need a process of their own, since the devices are fixed when JAX starts.

`python sharded.py CHECK FOLDER` simulates four CPU devices. With `PORT HOST` it is one of two hosts, with two each.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import C, assert_same_fit, rows, simulated

import jaxordinal as jo
from jaxordinal.sources import resident


def fits(mesh, folder):
    data = simulated(1, n=41_003)
    options = {"nonparallel": "x", "valid_on": {"x": (-200, 200)}, "weights": "w", "cluster": "g"}
    used, add_round = [], resident._step_on_mesh
    resident._step_on_mesh = lambda *given: used.append(given[-2].y.sharding.device_set) or add_round(*given)
    assert_same_fit(*(jo.fit("y ~ x + arm", data, mesh=own, **options) for own in (mesh, None)))
    assert used[0] == set(mesh.local_devices)
    assert_same_fit(*(jo.fit("y ~ x", rows(C), nonparallel=True, mesh=own) for own in (mesh, None)))


def designs(mesh, folder):
    """A censored survey of many levels, from a table and from files, whose sparse sums pass between hosts."""
    data, own = simulated(4, n=9001, levels=200), folder / f"survey-{jax.process_index()}"
    data = data.assign(hi=data.y.mask(data.z > 2.5, float("inf")), inside=data["shift"] > -0.3)
    own.mkdir()
    for number in range(3):
        data[number::3].to_parquet(own / f"{number}.parquet")
    for options in ({"survey": jo.Survey("z", "arm", "g"), "subset": "inside"}, {"cluster": "g"}):
        expected = jo.fit("interval(y, hi) ~ x", data, **options)
        for rows_given in (data, own):
            assert_same_fit(jo.fit("interval(y, hi) ~ x", rows_given, mesh=mesh, **options), expected, 1e-7)


def mixed(mesh, folder):
    data = simulated(2, n=4001, groups=301, deviation=1)
    with jax.set_mesh(mesh):  # as a program that shards its own arrays would have it
        sharded, single = (jo.fit("y ~ x + (1 | g)", data, quadrature=1, mesh=own) for own in (mesh, None))
    assert_same_fit(sharded, single)
    assert_allclose(sharded.modes["g"], single.modes["g"], atol=1e-8)


def crossed(mesh, folder):
    data = simulated(2, deviation=1)
    assert_same_fit(*(jo.fit("y ~ x + (1 | g) + (1 | h)", data, mesh=own) for own in (mesh, None)))
    data = simulated(2, n=9000, groups=3000, deviation=1).assign(h=lambda d: d.index % 2000, k=lambda d: d.index % 30)
    sharded, single = (jo.fit("y ~ x + (1 | g) + (1 | h)", data, quadrature=1, mesh=own) for own in (mesh, None))
    assert sharded.loglik_error > 0
    assert_same_fit(sharded, single, 1e-5)
    data = simulated(2, n=70_001, groups=30).assign(k=lambda d: d.index % 50)
    assert_same_fit(
        *(jo.fit("y ~ x * C(g)", data, absorb=["h", "k"], cluster="k", mesh=own) for own in (mesh, None)), 1e-6
    )


def streams(mesh, folder):
    data, host, n_hosts = simulated(3, n=9001).sort_values("arm"), jax.process_index(), jax.process_count()
    parts = [data[:4000], data[4000:4100], data[4100:]]
    own, everything = folder / f"own-{host}", folder / f"all-{host}"
    for place in (own, everything):
        place.mkdir()
    for number, part in enumerate(parts):
        part.to_parquet(everything / f"{number}.parquet")
        if number % n_hosts == host:
            part.to_parquet(own / f"{number // n_hosts}.parquet")
    formula, options = "y ~ center(x) + bs(z, df=4) + arm", {"cluster": "g", "nonparallel": "center(x)"}
    for source in (own, everything):
        assert_same_fit(jo.fit(formula, source, mesh=mesh, **options), jo.fit(formula, data, **options), 1e-7)
    if host == n_hosts - 1:
        (own / "0.parquet").write_bytes(b"damaged")
    with pytest.raises(jo.DataError, match=f"own-{n_hosts - 1}/0.parquet"):
        jo.fit("y ~ x", own, mesh=mesh)
    if n_hosts > 1:
        with pytest.raises(jo.DataError, match="different tables"):
            jo.fit("y ~ x", parts[host], mesh=mesh)
        for option, column in (("offset", data.z * host), ("cluster", data.index % (7 + host))):
            with pytest.raises(jo.DataError, match="different tables"):
                jo.fit("y ~ x", data.assign(own=column), mesh=mesh, **{option: "own"})
        with pytest.raises(jo.DataError, match="cannot stream on several hosts"):
            jo.fit("y ~ x + (1 | g)", everything, mesh=mesh)
        with pytest.raises(jo.DataError, match="different options"):
            jo.fit(["y ~ x", "y ~ z"][host], everything, mesh=mesh)


def sweeps(mesh, folder):
    rng = np.random.default_rng(0)
    thresholds, slopes = np.array([-1.0, 0, 1]), rng.normal(size=(4, 3)) / 2
    grid = jo.Grid(*(np.linspace(-1, 1, count) for count in (7, 13, 11, 9)))
    for *model, options in (
        (thresholds, slopes, grid, {"map_axes": (0, 3)}),
        (thresholds, slopes, jo.Points(rng.normal(size=(1001, 4))), {}),
        (lambda x: thresholds - jnp.tanh(x) @ slopes, grid, {"map_axes": (1, 2)}),
    ):
        sharded, single = (jo.sweep(*model, first=700, mesh=own, **options) for own in (mesh, None))
        assert 0 < single.n_invalid == sharded.n_invalid < single.n_points
        assert sharded.min_gap == pytest.approx(single.min_gap, rel=1e-6)
        assert_array_equal(sharded.worst_point, single.worst_point)
        assert_array_equal(sharded.invalid_points, single.invalid_points)
        if options:
            assert_allclose(sharded.gap_map, single.gap_map, atol=1e-6)


def estimates(mesh, folder):
    jax.config.update("jax_enable_x64", True)
    data = simulated(4, n=1003)
    x, y = data[["x", "z"]].to_numpy(), data.y.to_numpy()

    def outcome(weights, strength, x, y, mesh):
        fit = jo.estimate(x, y, 4, weights, penalty=jo.Ridge(strength), mesh=mesh)
        return fit.slopes[0] + fit.loglik / 1000

    derivatives = jax.jit(jax.value_and_grad(outcome, (0, 1)), static_argnums=4)
    for count in (1003, 1000):
        given = np.ones(count), 5.0, x[:count], y[:count]
        expected = derivatives(*given, None)
        if count == 1000:  # arrays that the caller has sharded already
            given = *given[:2], *jax.device_put(given[2:], jax.NamedSharding(mesh, jax.P(mesh.axis_names)))
        for ours, theirs in zip(*map(jax.tree.leaves, (derivatives(*given, mesh), expected)), strict=True):
            assert_allclose(ours, theirs, atol=1e-10)

    options = {"nonparallel": True, "valid_on": jo.Box(-40.0, 40.0), "errors": True, "covariance": "sandwich"}
    options |= {"clusters": np.arange(1003) % 30, "num_clusters": 30}
    alone, sharded = (jo.estimate(x, y, 4, **options, mesh=own) for own in (None, mesh))
    assert sharded.converged
    assert 0 <= jo.certify(sharded.thresholds, sharded.slopes, options["valid_on"]).min_gap < 1e-6
    assert_allclose(sharded.slopes, alone.slopes, atol=1e-7)
    assert_allclose(sharded.cov, alone.cov, atol=1e-7)


def compositions(mesh, folder):
    """With the explicit axes that `jax.make_mesh` gives."""
    jax.config.update("jax_enable_x64", True)
    data, split = simulated(5, n=200), jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    x, y, head = data[["x", "z"]].to_numpy(), data.y.to_numpy(), jo.Head.init(np.ones(4), 2)

    def slope(weights, mesh=None):
        return jo.estimate(x[:199], y[:199], 4, weights, mesh=mesh).slopes[0]

    weights = np.random.default_rng(0).poisson(1.0, (8, 199)) * 1.0
    expected = jax.grad(slope)(weights[0]), jax.vmap(slope)(weights), jax.grad(jo.Head.loss)(head, x, y).slopes
    assert_allclose(jax.jacfwd(slope)(weights[0], mesh), expected[0], atol=1e-10)
    with jax.set_mesh(mesh):
        assert_allclose(jax.grad(slope)(weights[0], mesh), expected[0], atol=1e-10)
        assert_allclose(jax.vmap(slope)(jax.device_put(weights, split)), expected[1], atol=1e-10)
        assert_allclose(jax.grad(jo.Head.loss)(head, *jax.device_put((x, y), split)).slopes, expected[2], atol=1e-10)


if __name__ == "__main__":
    checks, folder, *cluster = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(
            address, 2, int(cluster[1]), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    for check in checks.split(","):
        globals()[check](jax.make_mesh((2, 2), ("hosts", "devices")), Path(folder))
