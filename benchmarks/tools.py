"""Time what is done with a fit, on tables of several sizes. The baseline is the fit itself, in the first row."""

import argparse
import tempfile
import time
from pathlib import Path

from contenders import table
from workloads import Workload, simulate

import jaxordinal as jo

FILE = Path(tempfile.mkdtemp(), "fit.json")
TOOLS = {
    "fit": lambda fit, data: fit.update(),
    "summary": lambda fit, data: str(fit.summary()),
    "predict": lambda fit, data: fit.predict(data),
    "predict, one row": lambda fit, data: fit.predict(data[:1]),
    "predict, intervals": lambda fit, data: fit.predict(data, "average", interval=0.95),
    "simulate": lambda fit, data: jo.simulate(fit, seed=0),
    "odds_ratios, two profiles": lambda fit, data: fit.odds_ratios({"x1": 1}, {"x1": 0}),
    "confint, one profile": lambda fit, data: fit.confint(method="profile", names="x2"),
    "check_validity": lambda fit, data: str(jo.check_validity(fit, {"x1": (-99, 99)})),
    "check_validity, grid": lambda fit, data: jo.check_validity(fit, grid=100),
    "proportional_odds_test": lambda fit, data: jo.proportional_odds_test(fit),
    "term_tests, lr": lambda fit, data: jo.term_tests(fit, "lr"),
    "contrast_test": lambda fit, data: jo.contrast_test(fit, {"x2": 1, "x3": -1}),
    "update and compare": lambda fit, data: jo.compare(fit, fit.update(thresholds="equidistant")),
    "marginal_effects": lambda fit, data: jo.marginal_effects(fit),
    "means, pairwise": lambda fit, data: jo.means(fit, "f", kind="mean", compare="pairwise", adjust="holm"),
    "means, on a grid": lambda fit, data: jo.means(fit, "f", over="grid"),
    "term_tests, type III": lambda fit, data: jo.term_tests(fit, type=3),
    "delta": lambda fit, data: jo.delta(fit, lambda model: model.slopes[0] / model.slopes[1]),
    "table": lambda fit, data: jo.table(fit),
    "bootstrap, 10": lambda fit, data: jo.bootstrap(fit, 10, progress=False),
    "residuals": lambda fit, data: jo.residuals(fit, "surrogate"),
    "calibration": lambda fit, data: jo.calibration(fit),
    "goodness_of_fit": lambda fit, data: jo.goodness_of_fit(fit),
    "scores": lambda fit, data: jo.scores(fit),
    "save and load": lambda fit, data: (fit.save(FILE), jo.load(FILE)),
}


def milliseconds(tool, *given):
    """The first call, and the best later one."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < 0.3 and len(times) < 30):
        start = time.perf_counter()
        tool(*given)
        times.append(1000 * (time.perf_counter() - start))
    return f"{min(times[1:]):,.{int(min(times[1:]) < 10)}f} ({times[0]:,.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[1000, 100_000, 1_000_000])
    parser.add_argument("--library", default="pandas")
    parser.add_argument("--mixed", action="store_true", help="add a random intercept, for groups of about 20")
    settings, columns = parser.parse_args(), []
    for rows in settings.rows:
        random = {"random": "(1 | g)", "groups": (rows // 20,)} if settings.mixed else {}
        workload = Workload(rows, 3, terms="f + bs(s, df=4)", factor=6, library=settings.library, **random)
        data = table(workload, simulate(workload))
        fit = jo.fit(workload.formula, data, nonparallel="x1", progress=False)
        columns.append([milliseconds(tool, fit, data) for tool in TOOLS.values()])
    print(f"| Milliseconds (first call) | {' | '.join(f'{rows:,} rows' for rows in settings.rows)} |")
    print("|---" * (1 + len(columns)) + "|")
    for name, *cells in zip(TOOLS, *columns, strict=True):
        print(f"| {name} | {' | '.join(cells)} |")
    FILE.unlink()
    FILE.parent.rmdir()


if __name__ == "__main__":
    main()
