"""What Laplace's approximation and the default make of users with two binary rows each, as a Markdown table."""

import numpy as np
import pandas as pd

import jaxordinal as jo

USERS = 40_000
DESIGNS = [(200, 0.7, False), (20, 0.7, False), (10, 2, False), (4, 2, True), (2, 1, False), (2, 2, False)]


def simulated(item_rows, item_deviation, nested):
    rng, user = np.random.default_rng(0), np.repeat(np.arange(USERS), 2)
    item = np.arange(len(user)) // item_rows
    item = item if nested else rng.permutation(item)
    x, effects = rng.normal(size=len(user)), rng.normal(size=item.max() + 1)
    latent = x + 2 * rng.normal(size=USERS)[user] + item_deviation * effects[item] / effects.std()
    return pd.DataFrame({"user": user, "item": item, "x": x, "y": latent + rng.logistic(size=len(user)) > 0})


def main():
    print("| Rows an item | Items' deviation | Laplace: users, items, slope of 1 | Default |\n|---|---|---|---|")
    for item_rows, item_deviation, nested in DESIGNS:
        table, cells = simulated(item_rows, item_deviation, nested), []
        for quadrature in (1, "auto"):
            fit = jo.fit("y ~ x + (1 | user) + (1 | item)", table, quadrature=quadrature, progress=False)
            found = [*(fit.random_cov[name].iloc[0, 0] ** 0.5 for name in ("user", "item")), fit.params["x"]]
            cells.append(", ".join(f"{value:.2f}" for value in found))
        print(f"| {item_rows}{', nested' if nested else ''} | {item_deviation} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
