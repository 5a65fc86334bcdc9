"""How often the default test rejects a true null, and how often 95% intervals cover the truth."""

import argparse

import numpy as np
import pandas as pd
from scipy import special

import jaxordinal as jo

THRESHOLDS, SLOPES = np.array([-1.0, 0.2, 1.3]), {"x": 0.5, "treated": 0.7}
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(60)

# name: clusters, rows in each, the copula's correlation, the random intercept's deviation, and the fit's options
DESIGNS = {
    "500 independent rows": (500, 1, 0.0, 0.0, {}),
    "100 independent rows": (100, 1, 0.0, 0.0, {}),
    "40 clusters of 20, copula": (40, 20, 0.4, 0.0, {"cluster": "g"}),
    "200 clusters of 20, copula": (200, 20, 0.4, 0.0, {"cluster": "g"}),
    "60 groups of 10, random intercept": (60, 10, 0.0, 1.0, {"formula": "y ~ x + treated + (1 | g)"}),
    "15 groups of 8, random intercept": (15, 8, 0.0, 1.0, {"formula": "y ~ x + treated + (1 | g)"}),
}


def simulate(rng, clusters, size, correlation, deviation):
    """Treatment goes by cluster. A copula keeps the marginal odds proportional; a random intercept does not."""
    g = np.repeat(np.arange(clusters), size)
    x, treated = rng.normal(size=len(g)), g % 2 == 1
    normal = np.sqrt(correlation) * rng.normal(size=clusters)[g] + np.sqrt(1 - correlation) * rng.normal(size=len(g))
    latent = SLOPES["x"] * x + SLOPES["treated"] * treated + deviation * rng.normal(size=clusters)[g]
    y = np.searchsorted(THRESHOLDS, latent + special.logit(special.ndtr(normal)))
    return pd.DataFrame({"y": y, "x": x, "treated": treated, "g": g})


def true_effects(data, deviation):
    """The population-averaged effects of x and of treatment on the top level, at these rows."""

    def top(x, treated):
        location = (SLOPES["x"] * x + SLOPES["treated"] * treated).to_numpy()[:, None] + deviation * NODES
        return (special.expit(location - THRESHOLDS[-1]) @ NODE_WEIGHTS).mean() / NODE_WEIGHTS.sum()

    slope = (top(data.x + 1e-5, data.treated) - top(data.x - 1e-5, data.treated)) / 2e-5
    return np.array([slope, top(data.x, 1) - top(data.x, 0)])


def trial(rng, clusters, size, correlation, deviation, options):
    data = simulate(rng, clusters, size, correlation, deviation)
    fit = jo.fit(**{"formula": "y ~ x + treated", "data": data, "progress": False, **options})
    naive = fit.update(cluster=None) if correlation else None
    effects = jo.marginal_effects(fit).query("level == 3")
    bounds = pd.concat([fit.confint().loc[list(SLOPES)], effects[["lower", "upper"]]])
    truth = np.append(list(SLOPES.values()), true_effects(data, deviation))
    rejections = [jo.proportional_odds_test(own).p_value["overall"] < 0.05 if own else np.nan for own in (fit, naive)]
    return [*rejections, *((bounds.lower <= truth) & (truth <= bounds.upper))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--designs", type=int, nargs="*", default=range(len(DESIGNS)), help="counted from 0")
    settings = parser.parse_args()
    covered = [f"{what} of {name}" for what in ("Slope", "Effect") for name in SLOPES]
    print(f"| Design | Default test | Naive test | {' | '.join(covered)} |\n" + "|---" * 7 + "|")
    for number in settings.designs:
        (name, design), rng = list(DESIGNS.items())[number], np.random.default_rng(number)
        shares = np.mean([trial(rng, *design) for _ in range(settings.trials)], axis=0)
        print(f"| {name} | {' | '.join('' if np.isnan(share) else f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
