import itertools
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxordinal as jo


@pytest.mark.parametrize("shape", [(7,), (3, 5, 4), (40, 3, 50), (9, 7, 11, 13), (70, 2300), (20_000, 2, 33)])
@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.usefixtures("x64")
def test_agrees_with_brute_force(shape, as_function):
    rng = np.random.default_rng(sum(shape))
    axes = [rng.normal(size=length) for length in shape]
    thresholds, slopes = np.array([-1, 0, 1.5, 1.6]), 0.4 * rng.normal(size=(len(shape), 4))
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    gaps = np.diff(thresholds - points @ slopes)
    smallest, map_axes = gaps.min(-1), (len(shape) - 1, 0) if len(shape) > 1 else ()

    model = (lambda x: jo.cumulative_logits(thresholds, slopes, x),) if as_function else (thresholds, slopes)
    found = jo.sweep(*model, jo.Grid(*axes), first=700, map_axes=map_axes)
    assert (found.n_points, found.n_invalid, found.valid) == (smallest.size, (smallest < 0).sum(), gaps.min() >= 0)
    assert found.min_gap == pytest.approx(gaps.min())
    assert found.pair == np.unravel_index(gaps.argmin(), gaps.shape)[-1]
    assert_allclose(found.worst_point, points[smallest == smallest.min()][0])
    assert_allclose(found.invalid_points, points[smallest < 0][:700])
    if map_axes:
        assert_allclose(found.gap_map, smallest.min(tuple(range(1, len(shape) - 1))).T, atol=1e-12)
    listed = jo.sweep(*model, jo.Points(points.reshape(-1, len(shape))), first=3)
    assert listed.n_invalid == found.n_invalid
    assert_allclose(listed.invalid_points, found.invalid_points[:3])


def test_a_gap_of_exactly_zero_is_valid():
    axes = [np.arange(8)] * 4
    for threshold, expected in ((28, 0), (27, 1), (14, sum(sum(p) > 14 for p in itertools.product(*axes)))):
        found = jo.sweep([0, threshold], [[0, 1]] * 4, jo.Grid(*axes))
        assert (found.n_invalid, found.min_gap) == (expected, threshold - 28)


def test_counts_past_two_to_the_31_from_float32_in_flat_memory():
    axis = np.arange(300, dtype=np.float32)
    model = np.array([0, 10.5], np.float32), np.array([[0, 1]] * 4, np.float32)
    tracemalloc.start()
    found = jo.sweep(*model, jo.Grid(*[axis] * 4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    valid = 14 * 13 * 12 * 11 // 24  # the ways for four counts to sum to at most 10
    assert (found.n_points, found.n_invalid) == (300**4, 300**4 - valid)
    assert found.n_invalid > 2**32
    assert peak < 50e6


def test_a_network_with_one_output_a_cutpoint():
    def network(x):
        return jnp.array([0.0, 1.0]) - jnp.array([0.0, 1.0]) * (x @ x)

    axis = np.linspace(-2, 2, 200)
    found = jo.sweep(network, jo.Grid(axis, axis))
    assert found.n_invalid == (axis[:, None] ** 2 + axis**2 > 1).sum()
    assert found.min_gap == pytest.approx(-7)


@pytest.mark.parametrize("model", [([0, np.nan], [1, 1]), ([np.nan], [1, 1]), (lambda x: jnp.log(x - 100),)])
def test_nan_is_never_valid(model):
    found = jo.sweep(*model, jo.Grid(np.arange(40), np.arange(40)))
    assert (found.valid, found.n_invalid) == (False, 1600)
    assert np.isnan(found.min_gap)


def test_shared_slopes_and_two_categories():
    grid = jo.Grid(np.arange(40), np.arange(40))
    assert (jo.sweep([0, 1], [5, 5], grid).min_gap, jo.sweep([1, 0], [5, 5], grid).n_invalid) == (1, 1600)
    binary = jo.sweep([0], [5, 5], grid)
    assert (binary.valid, binary.min_gap, binary.pair) == (True, np.inf, -1)


def test_a_long_scan_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr("jaxordinal.runtime.progress._QUIET_SECONDS", 0)
    jo.sweep([0, 1], [1], jo.Grid([0]), progress=False)
    assert not capsys.readouterr().err
    jo.sweep([0, 1], [1], jo.Grid([0]))
    assert "sweep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jo.Grid([0, np.nan]), "finite"),
        (lambda: jo.Grid([]), "non-empty"),
        (lambda: jo.sweep([0, 1], [1, 1], jo.Grid([0])), "2 slopes"),
        (lambda: jo.sweep([0, 1], [1], jo.Box(0, 1)), "certify"),
        (lambda: jo.sweep([0, 1], [1], jo.Grid([0]), map_axes=(0, 1)), "two different axes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jo.DataError, match=message):
        call()


@pytest.mark.parametrize("length", [5, 300, 3000])
def test_nan_is_invalid_in_a_tile_of_any_size(length):
    first = np.linspace(-1, 1, 41)
    grid, undefined = jo.Grid(first, np.linspace(0, 1, length)), first < -0.01
    found = jo.sweep(lambda x: jnp.arange(4.0) * (1 + jnp.sqrt(x[0] + 0.01)), grid, map_axes=(0, 1), first=3)
    assert found.n_invalid == undefined.sum() * length
    assert np.isnan(found.min_gap)
    assert (np.isnan(found.gap_map) == undefined[:, None]).all()
    assert not jo.certify([0.0, 1], [[0.0, 0]], jo.Points(np.append(np.zeros(41 * length), np.nan)[:, None])).valid


@pytest.mark.parametrize("shape", [(400,), (3, 300), (40, 50), (150, 2, 5), (12, 13, 14), (3,) * 7])
def test_draws_are_swept_as_brute_force_would(shape):
    """Eighths make every sum exact, and put many points on a tie."""
    rng = np.random.default_rng(len(shape))
    axes = [rng.integers(-24, 24, size) / 8 for size in shape]
    thresholds = np.arange(4.0) * 4 + rng.integers(-16, 16, (60, 4)) / 8
    slopes = rng.integers(-4, 5, (60, len(shape), 4)) / 8 * rng.integers(0, 4, (60, 1, 1))
    thresholds[3, -1] = np.inf
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))
    gaps = (np.diff(thresholds)[:, None] - points @ np.diff(slopes)).min(2)
    map_axes = (len(shape) - 1, 0) if len(shape) > 1 else ()
    found = jo.sweep(thresholds, slopes, jo.Grid(*axes), map_axes=map_axes)
    for each in (found, jo.sweep(thresholds, slopes, jo.Points(points))):
        assert each.n_invalid.tolist() == (gaps < 0).sum(1).tolist()
        assert each.min_gap.tolist() == gaps.min(1).tolist()
        at_worst = np.diff(thresholds) - np.einsum("dp,dpk->dk", each.worst_point, np.diff(slopes))
        assert at_worst[np.arange(60), each.pair].tolist() == gaps.min(1).tolist()
    assert 0 < found.valid.sum() < 60
    if map_axes:
        cells = gaps.reshape(60, shape[0], -1, shape[-1]).min(2).swapaxes(1, 2)
        assert found.gap_map.tolist() == cells.min(0).tolist()
        assert found.crossing_share.tolist() == (cells < 0).mean(0).tolist()


def test_a_draw_of_nan_is_invalid_everywhere_and_spoils_no_other():
    found = jo.sweep([[0, 1], [np.nan, 1]], np.zeros((2, 2, 2)), jo.Grid([0, 1], [0, 1, 2]), map_axes=(0, 1))
    assert (found.n_invalid.tolist(), found.min_gap[0], found.crossing_share.max()) == ([0, 6], 1, 0.5)
    with pytest.raises(jo.DataError, match="same number"):
        jo.sweep(np.zeros((2, 2)), np.zeros((3, 1, 2)), jo.Grid([0]))


def test_a_fine_grid_is_counted_by_blocks():
    """With whole numbers below n, a + b + c + d > 3 (n - 1) or d < a - (n - 2) holds at so many points."""
    n = 300
    slopes = np.cumsum([[0, 1, 1], [0, 1, 0], [0, 1, 0], [0, 1, -1]], axis=1)
    found = jo.sweep(np.cumsum([0, 3 * (n - 1), n - 2]), slopes, jo.Grid(*[np.arange(n)] * 4))
    assert found.n_invalid == (n + 2) * (n + 1) * n * (n - 1) // 24 + n * n
