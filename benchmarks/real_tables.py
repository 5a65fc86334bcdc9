"""Time fits and their tools on tables from R's packages, to which nothing was tuned, beside R's own fit.

Each table is timed in a new process, so that its first calls include compilation.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import jaxordinal as jo


class Case(NamedTuple):
    """R code for a table whose response `y` holds integers; a formula; and R code for the peer's fit of `f` to `d`."""

    table: str
    formula: str
    peer: str


_CLMM = "ordinal::clmm(f, data = d)"
_VERBAL = "transform(lme4::VerbAgg, y = as.integer(resp), anger = scale(Anger)[, 1])"
_SCHOOLS = (
    "transform(as.data.frame(nlme::MathAchieve), y = findInterval(MathAch, 5 * 1:4), school = paste0('s', School))"
)
CASES = {
    "soup": Case("transform(ordinal::soup, y = as.integer(SURENESS))", "y ~ PROD * DAY + (1 | RESP)", _CLMM),
    "pbcseq": Case("transform(survival::pbcseq, y = stage, year = day / 365)", "y ~ year + sex + (1 | id)", _CLMM),
    "VerbAgg": Case(_VERBAL, "y ~ anger + Gender + btype + (1 | id) + (1 | item)", _CLMM),
    "VerbAgg, slopes": Case(_VERBAL, "y ~ Gender + mode + (1 + mode | id) + (1 + Gender | item)", _CLMM),
    "MathAchieve": Case(_SCHOOLS, "y ~ SES + Sex + Minority + school", "ordinal::clm(f, data = d)"),
}
TOOLS = {
    "summary": lambda fit, data: str(fit.summary()),
    "predict": lambda fit, data: fit.predict(data),
    "proportional_odds_test": lambda fit, data: jo.proportional_odds_test(fit),
    "term_tests, lr": lambda fit, data: jo.term_tests(fit, "lr"),
    "marginal_effects": lambda fit, data: jo.marginal_effects(fit),
    "calibration": lambda fit, data: jo.calibration(fit),
    "bootstrap, 10": lambda fit, data: jo.bootstrap(fit, 10, progress=False),
}


def timed(job, *given):
    """A job's result, and its time as "later (first)"."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        result = job(*given)
        times.append(time.perf_counter() - start)
    return result, f"{times[1]:.2g} ({times[0]:.2g})"


def row(name, rscript):
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        code = f"""d <- {case.table}; write.csv(d, commandArgs(TRUE), row.names = FALSE); d$y <- ordered(d$y)
            f <- {case.formula}; loadNamespace('ordinal') -> p; time <- system.time(fit <- {case.peer})
            cat(time[['elapsed']], format(as.numeric(logLik(fit)), digits = 12))"""
        output = subprocess.run([rscript, "-e", code, path], stdout=subprocess.PIPE, check=True).stdout
        data, (seconds, loglik) = pd.read_csv(path), map(float, output.split())
    fit, own = timed(lambda: jo.fit(case.formula, data, progress=False))
    tools = [timed(tool, fit, data)[1] for tool in TOOLS.values()]
    gain = jo.fit(case.formula, data, progress=False, **({"quadrature": 1} if fit.random_cov else {})).loglik - loglik
    return f"| {name} | {seconds:.2g} | {own} | {gain:+.4f} | {' | '.join(tools)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES)
    parser.add_argument("--rscript", default="Rscript")
    settings = parser.parse_args()
    if settings.case:
        print(row(settings.case, settings.rscript), flush=True)
        return
    heads = ["Seconds (first call)", "R's fit", "fit", "Log-likelihood over R's", *TOOLS]
    print(f"| {' | '.join(heads)} |\n" + "|---" * len(heads) + "|", flush=True)
    for name in CASES:
        subprocess.run([sys.executable, __file__, name, "--rscript", settings.rscript], check=True)


if __name__ == "__main__":
    main()
