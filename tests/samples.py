"""Small data sets with known answers, and simulated ones."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

LN2, LN3 = np.log(2), np.log(3)
LINKS = ["logit", "probit", "cloglog", "loglog", "cauchit"]
MODELS = [
    *((family, link) for family in ("cumulative", "continuation") for link in LINKS),
    ("adjacent", "logit"),
    ("multinomial", "logit"),
]


def counts(table):
    """{x: counts of each level} as a frame of x, y and the frequency n."""
    return pd.DataFrame(
        [(float(x), y, n) for x, row in table.items() for y, n in enumerate(row)], columns=["x", "y", "n"]
    )


def rows(table):
    frame = counts(table)
    return frame.loc[frame.index.repeat(frame.n), ["x", "y"]].reset_index(drop=True)


A = {0: (10, 20, 10), 1: (4, 16, 20)}  # parallel: thresholds -+ln 3, slope ln 3
B = {0: (10, 20, 10), 1: (16, 8, 16)}  # slopes -+ln 2, which cross at x = log2(3)
C = {0: (10, 20, 10), 1: (20, 0, 20)}  # the valid optimum has gap 0 at x = 1


def simulated(seed, n=300, levels=4, groups=12, deviation=0.0):
    """Numbers x and z, a factor arm, crossed groups g and h, an offset, weights, and a logistic response."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 3, n),
            "arm": rng.choice(["a", "b", "c"], n),
            "g": rng.integers(groups, size=n),
            "h": rng.integers(7, size=n),
            "shift": rng.normal(size=n) / 3,
            "w": rng.integers(1, 4, n),
        }
    )
    effects = deviation * rng.normal(size=(3, max(groups, 7)))
    latent = 0.8 * frame.x - 0.5 * frame.z + 0.6 * (frame.arm == "b") + rng.logistic(size=n)
    latent += effects[0, frame.g] + 0.7 * effects[1, frame.g] * frame.x + 0.7 * effects[2, frame.h]
    return frame.assign(y=np.searchsorted(np.quantile(latent, np.arange(1, levels) / levels), latent))


def separated(rng):
    """Few rows of full rank, whose levels follow one combination of the columns without error."""
    while True:
        n, p, levels = rng.integers(8, 40), rng.integers(1, 4), rng.integers(2, 5)
        x = np.where(rng.random(p) < 0.5, rng.random((n, p)) < 0.3, rng.normal(size=(n, p)))
        latent = x @ rng.normal(size=p) + 1e-9 * rng.normal(size=n)
        y = np.searchsorted(np.quantile(latent, np.sort(rng.uniform(0.1, 0.9, levels - 1))), latent)
        if np.linalg.matrix_rank(x - x.mean(0)) == p:
            return pd.DataFrame(x).add_prefix("x").assign(y=y)


def assert_same_fit(fit, expected, tolerance=1e-8):
    assert list(fit.params.index) == list(expected.params.index)
    assert (fit.n_obs, fit.n_params) == (expected.n_obs, expected.n_params)
    assert_allclose(fit.loglik, expected.loglik, rtol=1e-3 * tolerance)
    assert_allclose(fit.params, expected.params, rtol=tolerance, atol=tolerance)
    assert_allclose(fit.se, expected.se, rtol=100 * tolerance)
