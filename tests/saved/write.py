"""Write the saved fits that the tests open.

    PYTHONPATH=tests python tests/saved/write.py current
    PYTHONPATH=tests:<a checkout of 0.1.0> python tests/saved/write.py release

The first writes the file of the present format version, which must not change once that version is
released. The second writes a fit of every kind of transform, with that release's own predictions.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from formulaic.transforms import stateful_transform
from samples import simulated

import jaxordinal as jo

HERE = Path(__file__).parent
RELEASED = {
    "standardized": ("y ~ center(x) + scale(z) + standardize(shift) + scale(h, center=3, scale=2, ddof=0)", {}),
    "polynomials": ("y ~ poly(x, 3) + poly(z, 2, raw=True) + poly(shift):arm", {"scale": "poly(h, 2)"}),
    "b-splines": ("y ~ bs(x, df=5) + bs(z, knots=knots, degree=2, lower_bound=0, upper_bound=4)", {}),
    "unsorted-knots": ("y ~ bs(x, knots=[0.5, -0.5])", {}),
    "cubic-splines": (
        "y ~ cr(x, df=3, constraints='center') + cs(z, knots=[2], constraints=[1, 0, 0])"
        " + cc(shift, df=3, constraints='center') + cr(h, df=3):x",
        {"penalty": jo.Ridge(1)},
    ),
    "contrasts": (
        "y ~ C(arm, Treatment('b')) + C(h, contr.sum) + C(w, contr.poly) + C(x > 0, levels=[True, False])",
        {},
    ),
    "nested": (
        "y ~ bs(scale(x), df=4) + I(center(z) ** 2) + center(np.log(z)) + scale(poly(shift, 2)) + (center(x) || g)",
        {"quadrature": 1},
    ),
    "by-column": ("y ~ scale({'a': x, 'b': z})", {}),
    "quoted": ("y ~ bs(`dose (mg)`, df=4) + center(`2nd`) + Q('x') + poly(`größe`, 2) + C(`the arm`, Sum)", {}),
    "callers": ("y ~ from_lowest(x) + center(from_lowest(`dose (mg)`))", {}),
    "streamed": ("y ~ poly(x, 2) + scale(shift) + bs(z, df=4) + cr(h, df=2, constraints='center')", {}),
    "long-floats": ("y ~ x + (1 | serial)", {"quadrature": 1}),
}


@stateful_transform
def from_lowest(column, _state=None):
    return column - _state.setdefault("lowest", float(np.min(np.asarray(column), initial=np.inf)))


def table():
    rows = simulated(1, n=400, deviation=1)
    quoted = {"dose (mg)": rows.z**2, "2nd": rows["shift"], "größe": rows.h, "the arm": rows.arm}
    return rows.assign(**quoted, serial=2.0**60 + 2.0**20 * rows.g)


def write_current():
    from jaxordinal.api.saving.file import VERSION

    options = {"nonparallel": "x", "weights": "w", "offset": "shift", "cluster": "g"}
    jo.fit("y ~ x + center(z) + arm + (1 | g)", table(), **options).save(HERE / f"version-{VERSION}.json")


def write_release():
    folder, rows, predictions = HERE / "release-0.1.0", table(), {}
    knots = [1.5, 2.5]  # noqa: F841
    with tempfile.TemporaryDirectory() as parquet:
        rows.to_parquet(f"{parquet}/rows.parquet")
        for name, (formula, options) in RELEASED.items():
            fit = jo.fit(formula, parquet if name == "streamed" else rows, **options)
            fit.save(folder / f"{name}.json")
            predictions[name] = fit.predict(rows[:5]).to_numpy().tolist()
    (folder / "predictions.json").write_text(json.dumps(predictions, indent=1) + "\n")


if __name__ == "__main__":
    {"current": write_current, "release": write_release}[sys.argv[1]]()
