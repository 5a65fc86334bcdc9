"""Is Firth's fit finite under separation, and how often do its profile intervals cover at 30 rows?"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from samples import separated

import jaxordinal as jo

TABLES, ROWS = 1000, 30


def coverage(levels, slope, rng):
    """Of a treatment's slope, beside a number."""
    covered = 0
    for _ in range(TABLES):
        arm, x = np.arange(ROWS) % 2, rng.normal(size=ROWS)
        y = np.searchsorted(np.linspace(-1, 2, levels - 1), slope * arm + 0.5 * x + rng.logistic(size=ROWS))
        lower, upper = (
            jo.fit("y ~ arm + x", {"y": y, "arm": arm, "x": x}, penalty=jo.Firth()).confint(names="arm").iloc[0]
        )
        covered += lower < slope < upper
    return covered / TABLES


def main():
    rng = np.random.default_rng(0)
    fits = (jo.fit("y ~ .", separated(rng), penalty=jo.Firth()) for _ in range(TABLES))
    print(f"Finite on {sum(np.isfinite([fit.params, fit.se]).all() for fit in fits)} of {TABLES} separated tables")
    for levels, slope in ((2, 1.0), (4, 1.0), (4, 3.0)):
        print(f"{levels} levels, a slope of {slope}: {coverage(levels, slope, rng):.1%} cover", flush=True)


if __name__ == "__main__":
    main()
