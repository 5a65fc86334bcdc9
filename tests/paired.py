"""Before-and-after ratings, and their exact likelihood by brute force. It shares no code with the package."""

import numpy as np
import pandas as pd
from scipy import optimize, special

CDFS = {"logit": special.expit, "probit": special.ndtr}


def pairs(cells):
    """{(before, after): count} as a table of id, post and y."""
    responses = [y for cell, count in cells.items() for y in cell * count]
    rows = np.arange(len(responses))
    return pd.DataFrame({"id": rows // 2, "post": rows % 2, "y": responses})


def simulated_pairs(seed):
    """12 to 30 pairs with 2 to 5 levels and a deviation of 2 to 10, and their link."""
    rng = np.random.default_rng(seed)
    count, deviation, link = rng.integers(12, 31), rng.uniform(2, 10), ("logit", "probit")[seed % 2]
    noise = rng.logistic if link == "logit" else rng.normal
    latent = deviation * rng.normal(size=(count, 1)) + [0, rng.uniform(0, 1.5)] + noise(size=(count, 2))
    thresholds = np.hypot(deviation, 1) * special.ndtri(np.linspace(0, 1, rng.integers(3, 7))[1:-1])
    y = np.unique(np.searchsorted(thresholds, latent), return_inverse=True)[1].ravel()
    return pd.DataFrame({"id": np.arange(2 * count) // 2, "post": np.arange(2 * count) % 2, "y": y}), link


def loglik(data, link, thresholds, slope, deviation):
    """By the trapezoid rule, with a spacing of a quarter of the noise's scale or less."""
    cells, counts = np.unique(np.unique(data.y, return_inverse=True)[1].reshape(-1, 2), axis=0, return_counts=True)
    u = np.linspace(-8, 8, 1 + int(64 * max(deviation, 1)))
    ends = np.array([-np.inf, *thresholds, np.inf])[:, None] - deviation * u
    before, after = (np.diff(CDFS[link](ends - shift), axis=0) for shift in (0, slope))
    with np.errstate(divide="ignore"):
        return counts @ np.log((before[cells[:, 0]] * after[cells[:, 1]]) @ special.softmax(-u * u / 2))


def profile(data, link, deviation, start=None):
    """The highest log-likelihood at this deviation, and where it is, in units of the latent spread."""
    spread = np.hypot(deviation, 1.5)
    if start is None:
        first, *rest = special.ndtri(np.cumsum(np.unique(data.y, return_counts=True)[1])[:-1] / len(data))
        start = np.array([0, first, *np.log(np.diff([first, *rest]))])

    def loss(point):
        thresholds = np.cumsum([point[1], *np.exp(np.minimum(point[2:], 5))])
        return min(-loglik(data, link, spread * thresholds, spread * point[0], deviation), 1e6)

    found = optimize.minimize(loss, start, method="BFGS", jac="3-point", options={"gtol": 1e-7})
    return -found.fun, found.x


def brute_force(data, link):
    """The highest log-likelihood, and its deviation, which is infinite unless it beats that of 200 by 1e-6."""
    grid, start, points = [0, 0.5, 1, 2, 3, 4.5, 7, 10, 14, 20, 30, 50, 100, 200], None, []
    for deviation in grid:
        value, start = profile(data, link, deviation, start)
        points.append((value, start))
    best = int(np.argmax([value for value, _ in points]))
    if points[best][0] < points[-1][0] + 1e-6:
        return points[best][0], np.inf
    found = optimize.minimize_scalar(
        lambda deviation: -profile(data, link, deviation, points[best][1])[0],
        bounds=(grid[max(best - 1, 0)], grid[best + 1]),
        options={"xatol": 1e-3},
    )
    return -found.fun, found.x
