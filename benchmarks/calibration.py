"""How often 95% intervals miss the truth, and how often the default test of proportional odds rejects a true null."""

import argparse
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import jaxordinal as jo

THRESHOLDS, SLOPES = np.array([-1.0, 0.2, 1.3]), {"x": 0.5, "treated": 0.7}
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
UNEVEN = (8, 60)


class Design(NamedTuple):
    """Clusters that a copula correlates, which keeps the marginal odds proportional, or a random intercept's groups.

    Attributes:
        sizes: the fewest and the most rows of a cluster. Sizes are drawn evenly on the log scale.
        treated: how many clusters are. By default, half.
    """

    clusters: int
    sizes: tuple[int, int]
    correlation: float = 0.0
    deviation: float = 0.0
    treated: int | None = None


DESIGNS = {
    "500 independent rows": Design(500, (1, 1)),
    "100 independent rows": Design(100, (1, 1)),
    **{f"{count} uneven clusters": Design(count, UNEVEN, correlation=0.25) for count in (6, 10, 15, 40)},
    **{f"20 uneven clusters, {count} treated": Design(20, UNEVEN, 0.25, treated=count) for count in (1, 2, 3)},
    "200 clusters of 20": Design(200, (20, 20), correlation=0.4),
    **{f"{count} uneven groups": Design(count, UNEVEN, deviation=1.0) for count in (6, 10, 15, 40)},
    "10 uneven groups, deviation 0.3": Design(10, UNEVEN, deviation=0.3),
    "15 groups of 8": Design(15, (8, 8), deviation=1.0),
}


def simulate(rng, design):
    """Treatment goes by cluster."""
    count, correlation = design.clusters, design.correlation
    g = np.repeat(np.arange(count), np.rint(np.exp(rng.uniform(*np.log(design.sizes), count))).astype(int))
    x, treated = rng.normal(size=len(g)), g < (design.treated or count // 2)
    normal = np.sqrt(correlation) * rng.normal(size=count)[g] + np.sqrt(1 - correlation) * rng.normal(size=len(g))
    latent = SLOPES["x"] * x + SLOPES["treated"] * treated + design.deviation * rng.normal(size=count)[g]
    y = np.searchsorted(THRESHOLDS, latent + special.logit(special.ndtr(normal)))
    return pd.DataFrame({"y": y, "x": x, "treated": treated, "g": g})


def true_effects(data, deviation):
    """The population-averaged effects of x and of treatment on the top level, at these rows."""

    def top(x, treated):
        location = (SLOPES["x"] * x + SLOPES["treated"] * treated).to_numpy()[:, None] + deviation * NODES
        return (special.expit(location - THRESHOLDS[-1]) @ NODE_WEIGHTS).mean() / NODE_WEIGHTS.sum()

    slope = (top(data.x + 1e-5, data.treated) - top(data.x - 1e-5, data.treated)) / 2e-5
    return np.array([slope, top(data.x, 1) - top(data.x, 0)])


def trial(rng, design):
    """Whether each interval misses, which a NaN does not; whether the test rejects; and an interval's width."""
    data = simulate(rng, design)
    formula, cluster = "y ~ x + treated" + " + (1 | g)" * bool(design.deviation), "g" if design.correlation else None
    try:
        fit = jo.fit(formula, data, cluster=cluster, progress=False)
    except jo.SeparationError:
        return [np.nan] * 6
    effects, slopes = jo.marginal_effects(fit).query("level == 3"), fit.confint().loc[list(SLOPES)]
    bounds = pd.concat([slopes, effects[["lower", "upper"]]])
    truth = np.append(list(SLOPES.values()), true_effects(data, design.deviation))
    plain = fit.update(covariance="sandwich").confint().upper - fit.params if cluster else special.ndtri(0.975) * fit.se
    width = ((slopes.upper - fit.params) / plain)["treated"]
    try:
        rejects = jo.proportional_odds_test(fit).p_value["overall"] < 0.05
    except jo.DataError:
        rejects = np.nan
    return [*((truth < bounds.lower) | (bounds.upper < truth)), rejects, width]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--designs", type=int, nargs="*", default=range(len(DESIGNS)), help="counted from 0")
    settings = parser.parse_args()
    missed = [f"{what} of {name}" for what in ("Slope", "Effect") for name in SLOPES]
    print(f"| Design | {' | '.join(missed)} | Test | Width |\n" + "|---" * 7 + "|")
    for number in settings.designs:
        (name, design), rng = list(DESIGNS.items())[number], np.random.default_rng(number)
        trials = pd.DataFrame([trial(rng, design) for _ in range(settings.trials)], dtype=float)
        cells = [*(f"{share:.1%}" for share in trials.mean()[:5]), f"{trials[5].median():.3f}"]
        print(f"| {name} | {' | '.join('' if 'nan' in cell else cell for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
