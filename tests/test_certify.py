import itertools
from fractions import Fraction

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

import jaxordinal as jo

pytestmark = pytest.mark.usefixtures("x64", "strict_dtypes")


def random_model(rng, p=4):
    return np.cumsum(rng.uniform(0, 3, 4)), 0.25 * rng.normal(size=(p, 4)) * (rng.uniform(size=(p, 1)) < 0.8)


def check_consistent(certificate, thresholds, slopes, candidates):
    """The certificate has the smallest gap of the candidates, and its own point has that gap."""
    eta = thresholds - np.asarray(certificate.worst_point) @ slopes
    assert_allclose(certificate.min_gap, np.diff(thresholds - candidates @ slopes).min(), atol=1e-9)
    assert_allclose(certificate.min_gap, np.diff(eta)[int(certificate.pair)], atol=1e-12)
    assert_allclose(certificate.probabilities, oracle.probabilities(eta), atol=1e-12)
    assert certificate.valid == (certificate.min_gap >= 0)


def test_boxes_and_points_agree_with_brute_force():
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(100):
        model, (lower, upper) = random_model(rng), np.sort(rng.normal(size=(2, 4)), axis=0)
        grid = np.array(list(itertools.product(*np.linspace(lower, upper, 3).T)))
        certificate = jo.certify(*model, jo.Box(lower, upper))
        check_consistent(certificate, *model, grid)
        assert ((lower <= certificate.worst_point) & (certificate.worst_point <= upper)).all()
        points = rng.normal(size=(9, 4))
        on_points = jo.certify(*model, jo.Points(points))
        check_consistent(on_points, *model, points)
        assert on_points.worst_point.tolist() in points.tolist()
        verdicts.add(bool(certificate.valid))
    assert verdicts == {True, False}


def test_polytopes_agree_with_their_vertices():
    rng = np.random.default_rng(1)
    for _ in range(15):
        model = random_model(rng, p=3)
        a, b = np.vstack([np.eye(3), -np.eye(3), rng.normal(size=(4, 3))]), rng.uniform(0.5, 2, 10)
        faces = [
            list(rows) for rows in itertools.combinations(range(10), 3) if np.linalg.matrix_rank(a[list(rows)]) == 3
        ]
        corners = np.array([np.linalg.solve(a[rows], b[rows]) for rows in faces])
        certificate = jo.certify(*model, jo.Polytope(a, b))
        check_consistent(certificate, *model, corners[(corners @ a.T <= b + 1e-9).all(1)])
        assert (a @ np.asarray(certificate.worst_point) <= b + 1e-9).all()


@pytest.mark.parametrize("domain", [jo.Box([0, -np.inf], np.inf), jo.Polytope([[-1, 0]], [0])])
def test_unbounded_domains(domain):
    rising = jo.certify([0, 1], [[0, -1], [2, 2]], domain)
    assert (rising.valid, rising.min_gap) == (True, 1)
    for slopes in (np.array([[0, 1e-12], [2, 2]]), np.array([[0, -1], [2, 1.5]])):
        falling = jo.certify([0, 1], slopes, domain)
        assert (falling.valid, falling.min_gap) == (False, -np.inf)
        assert falling.worst_point[0] >= 0
        assert falling.probabilities[1] < 0


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        (jo.Polytope([[1], [-1]], [0, -1]), "empty"),
        (jo.Polytope([[np.nan]], [0]), "NaN"),
        (jo.Polytope([[1, 2]], [0]), "shape"),
        (jo.Box([1], [0]), "reversed"),
        (jo.Box([np.nan], [0]), "NaN"),
        (jo.Box([0, 0], [1, 1]), "one bound for each slope"),
        (jo.Points(np.zeros((0, 1))), "no rows"),
        (jo.Grid([0, 1]), "sweep"),
    ],
)
def test_bad_domains(domain, message):
    with pytest.raises(jo.DataError, match=message):
        jo.certify([0, 1], [[0, 1]], domain)


@pytest.mark.parametrize("domain", [jo.Box(0, 0), jo.Box(-np.inf, np.inf), jo.Points([[0]]), jo.Polytope([[1]], [0])])
@pytest.mark.parametrize("model", [([0, np.nan], [1]), ([0, 1], [np.nan]), ([0, 1], [[0, np.nan]]), ([np.nan], [1])])
def test_nan_parameters_are_never_valid(model, domain):
    assert not jo.certify(*model, domain).valid


def test_two_categories_cannot_cross():
    certificate = jo.certify([0.0], [[3.0]], jo.Box(-np.inf, np.inf))
    assert (certificate.valid, certificate.min_gap, certificate.pair) == (True, np.inf, -1)


def test_thousands_of_draws_in_one_call():
    rng = np.random.default_rng(2)
    thresholds, slopes = (
        np.array(part, np.float32) for part in zip(*(random_model(rng) for _ in range(2000)), strict=True)
    )
    box = jo.Box(-np.ones(4, np.float32), np.ones(4, np.float32))
    found = jax.jit(jax.vmap(jo.certify, (0, 0, None)))(thresholds, slopes, box)
    assert found.min_gap.dtype == np.float32
    assert_allclose(found.min_gap, (np.diff(thresholds) - np.abs(np.diff(slopes)).sum(1)).min(1), atol=1e-5)


@pytest.mark.parametrize("domain", [jo.Box([-1, -np.inf], [2, np.inf]), jo.Points([[-1, 7], [2, 0]])])
def test_the_smallest_gap_is_differentiable(domain):
    def gap(thresholds, slopes):
        return jo.certify(thresholds, slopes, domain).min_gap

    by_thresholds, by_slopes = jax.grad(gap, (0, 1))(np.array([0.0, 1, 5]), np.array([[0, 0.25, 0.25], [1, 1, 1]]))
    assert_allclose(by_thresholds, [-1, 1, 0])
    assert_allclose(by_slopes, [[2, -2, 0], [0, 0, 0]])


def test_float64_input_is_not_narrowed_under_default_settings():
    with jax.enable_x64(False):
        assert jo.certify([0, 1], [[0, 1]], jo.Points(np.array([[3_000_000_000]]))).min_gap == 1 - 3e9
        assert not jo.certify([0, 1], [[1, 1 + 1e-9]], jo.Box(-np.inf, np.inf)).valid
        assert not jo.certify([0, 1], [[0, 1], [0, 1e-11]], jo.Polytope([[1, 0], [-1, 0]], [0.5, 0])).valid
        assert not jax.jit(lambda: jo.certify([0, 1 - 1e-9], [[0, 1]], jo.Box(0, 1)).valid)()


def test_a_polytope_with_tiny_entries_is_not_falsely_proven():
    sheared = jo.Polytope([[1, -1e-9], [-1, 0], [0, 1], [0, -1]], [1, 0, 1e9, 0])
    found = jo.certify([0, 1.0], [[0, 0.75], [0, 0]], sheared)
    assert not found.valid
    assert_allclose([found.min_gap, *found.worst_point], [-0.5, 2, 1e9])
    strip = jo.Polytope([[1, 0], [-1, 0], [0, -1]], [1, 0, 0])
    for domain in (strip, jo.Box(np.zeros(2), np.array([1, np.inf]))):
        found = jo.certify([0, 1.0], [[0, 0.5], [0, 1e-11]], domain)
        assert found.min_gap == -np.inf
        assert found.worst_point @ [0.5, 1e-11] > 2


def exact_maximum(c, a, b):
    """Over the vertices of a bounded polygon, in fractions."""
    c, a, b = (np.vectorize(Fraction, otypes=[object])(part) for part in (c, a, b))
    values = []
    for i, j in itertools.combinations(range(len(a)), 2):
        if determinant := a[i, 0] * a[j, 1] - a[i, 1] * a[j, 0]:
            vertex = np.array([b[i] * a[j, 1] - a[i, 1] * b[j], a[i, 0] * b[j] - b[i] * a[j, 0]]) / determinant
            values += [c @ vertex] if (a @ vertex <= b).all() else []
    return float(max(values))


@pytest.mark.parametrize("seed", range(60))
def test_badly_scaled_polygons_agree_with_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)

    def wild(*shape):
        return rng.normal(size=shape) * 10.0 ** rng.integers(-12, 12, shape)

    a, b, tilt = np.vstack([wild(3, 2), np.eye(2), -np.eye(2)]), np.abs(wild(7)), wild(2)
    found = jo.certify([0, 0.0], np.column_stack([0 * tilt, tilt]), jo.Polytope(a, b))
    assert found.min_gap == pytest.approx(-exact_maximum(tilt, a, b), rel=1e-9, abs=0)


@pytest.mark.parametrize("reach", [1e6, 1e15, 1e18])
@pytest.mark.parametrize("excess", [4e-15, 2e-16, 0, -2e-16, -4e-15])
def test_a_slope_within_rounding_of_a_long_face_is_weighed_by_its_length(excess, reach):
    tilt, a, b = np.array([1, -1 + excess]), np.array([[1.0, -1], [0, -1], [0, 1]]), np.array([0.5, 0, reach])
    found = jo.certify([0, 1.0], np.column_stack([0 * tilt, tilt]), jo.Polytope(a, b))
    assert found.min_gap == pytest.approx(1 - exact_maximum(tilt, a, b), rel=1e-9)
    endless = jo.certify([0, 1.0], np.column_stack([0 * tilt, tilt]), jo.Polytope(a[:2], b[:2]))
    assert endless.min_gap == (-np.inf if excess > 0 else 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_ordinary_large_polytopes_need_no_exact_simplex(seed, monkeypatch):
    monkeypatch.setattr("jaxordinal.validity.polytopes._MOST_EXACT_WORK", 0)
    rng, size = np.random.default_rng(seed), 60
    box, faces = np.vstack([np.eye(size), -np.eye(size)]), rng.normal(size=(200, size))
    weights, vertex = rng.uniform(0.1, 1, size), rng.normal(size=size)
    sparse = faces[0] * (weights > 0.5)
    room = np.append(np.zeros(size), np.full(200 - size, 1.0))
    # Each maximum follows from multipliers that are known.
    for tilt, a, b, maximum in [
        (weights @ faces[:size], faces, faces @ vertex + room, weights @ faces[:size] @ vertex),
        (weights @ faces[:size], faces[:size], faces[:size] @ vertex, weights @ faces[:size] @ vertex),
        (sparse, 3 * box, np.ones(2 * size), np.abs(sparse).sum() / 3),
        (0.3 * faces[0], np.vstack([faces[0], box]), np.append(1, np.full(2 * size, 10)), 0.3),
        (
            weights[:5] @ faces[:5],
            np.vstack([faces[:5], box]),
            np.append(np.ones(5), np.full(2 * size, 10)),
            weights[:5].sum(),
        ),
        (np.full(size, 0.7), np.full((1, size), 3.0), np.ones(1), 0.7 / 3),
        (0.7 * weights, np.vstack([weights, -np.eye(size)]), np.append(1, np.zeros(size)), 0.7),
    ]:
        for at_zero in (1.0, maximum):
            found = jo.certify([0, at_zero], np.column_stack([0 * tilt, tilt]), jo.Polytope(a, b))
            assert found.min_gap == pytest.approx(at_zero - maximum, abs=1e-9)


def test_ties_among_decimal_slopes_need_no_exact_simplex(monkeypatch):
    """Over -1 <= x_n <= ... <= x_1 <= 1, every vertex is some ones followed by minus ones."""
    monkeypatch.setattr("jaxordinal.validity.polytopes._MOST_EXACT_WORK", 0)
    unit = np.eye(40)
    domain = jo.Polytope(np.vstack([np.diff(unit, axis=0), unit, -unit]), np.append(np.zeros(39), np.ones(80)))
    for seed in range(100):
        tilt = np.random.default_rng(seed).normal(size=40).round(1)
        maximum = 2 * np.cumsum([0, *tilt]).max() - tilt.sum()
        found = jo.certify([0, 1.0], np.column_stack([0 * tilt, tilt]), domain)
        assert found.min_gap == pytest.approx(1 - maximum, abs=1e-12)
