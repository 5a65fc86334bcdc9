"""Each equivalence of docs/coming-from.md, against the numbers that reference/coming_from.R stores."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxordinal as jo

STORED = json.loads((Path(__file__).parent / "reference" / "coming-from.json").read_text())
DATA = pd.DataFrame(STORED["table"]).astype({"holed": float}).assign(minus_o=lambda d: -d.o)
TOOLS = STORED["tools"]
KNOTS = np.quantile(DATA.o, [1 / 3, 2 / 3]).tolist()

# The formula and options here, then the signs of the other program's thresholds and slopes, if its basis is the same.
CALLS = {
    "clm": ("y ~ x + z", {}, 1, 1),
    "polr": ("y ~ x + z", {}, 1, 1),
    "structured": ("y ~ x", {"scale": "z", "thresholds": "equidistant"}, 1, 1),
    "scale_and_offset": ("y ~ x", {"scale": "z", "offset": "o"}, 1, 1),
    "lrm": ("y ~ x + z", {}, -1, 1),
    "orm": ("lab ~ x + z", {}, -1, 1),
    "orm_probit": ("lab ~ x + z", {"link": "probit"}, -1, 1),
    "orm_loglog": ("lab ~ x + z", {"link": "cloglog"}, -1, 1),
    "orm_cloglog": ("lab ~ x + z", {"link": "loglog"}, -1, 1),
    "vglm_nonparallel": ("y ~ x", {"nonparallel": True}, 1, -1),
    "vglm_cumulative": ("y ~ x", {"offset": "minus_o"}, 1, -1),
    "vglm_sratio": ("y ~ x", {"family": "continuation", "offset": "minus_o"}, 1, -1),
    "vglm_acat": ("y ~ x", {"family": "adjacent", "offset": "o"}, -1, 1),
    "vglm_multinomial": ("y ~ x", {"family": "multinomial"}, -1, 1),
    "options": ("y ~ holed", {"weights": "w", "offset": "o", "missing": "drop"}, 1, 1),
    "terms": ("y ~ x + I(x ** 2) + C(w)", {}, 1, 1),
    "locale": ("y ~ C(arm, Treatment('control'))", {}, 1, 1),
    "ordered": ("y ~ C(w, contr.poly)", {}, 1, 1),
    "bs": ("y ~ bs(x, df=5)", {}, 1, 1),
    "nominal": ("y ~ z + x", {"nonparallel": "z"}, 1, np.array([-1, -1, -1, 1])),
    "ns": ("y ~ cr(x, df=3, constraints='center')", {}),
    "ns_with_ties": (f"y ~ cr(o, knots={KNOTS}, constraints='center')", {}),
    "rcs": ("y ~ cr(x, knots=[-0.4, 0.4], lower_bound=-1.5, upper_bound=1.5, constraints='center')", {}),
}


@pytest.mark.parametrize("name", STORED["fits"])
def test_each_fit(name):
    (formula, options, *signs), expected = CALLS[name], STORED["fits"][name]
    fit = jo.fit(formula, DATA, **options)
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-6)
    if signs:
        thresholds, slopes = np.split(fit.params.to_numpy(), [len(fit.levels) - 1])
        assert_allclose([*signs[0] * thresholds, *signs[1] * slopes], expected["coef"], atol=2e-5)


def test_the_differences_that_the_page_warns_of():
    assert jo.fit("y ~ arm", DATA).params.index[3:].tolist() == ["arm[T.control]", "arm[T.placebo]"]
    by_df = jo.fit("y ~ cr(o, df=3, constraints='center')", DATA)
    assert abs(by_df.loglik - STORED["fits"]["ns_with_ties"]["loglik"]) > 1e-3


def test_statsmodels():
    params = jo.fit("y ~ x + z", DATA).params.to_numpy()
    assert_allclose([*params[3:], params[0], *np.log(np.diff(params[:3]))], STORED["statsmodels"], atol=1e-5)


@pytest.mark.parametrize(("name", "nodes"), [("laplace", 1), ("quadrature", 10)])
def test_mixed_models(name, nodes):
    fit, expected = jo.fit("y ~ x + (1 | g)", DATA, quadrature=nodes), TOOLS[name]
    found = [fit.loglik, *fit.params, fit.random_cov["g"].iloc[0, 0], *fit.modes["g"].Intercept]
    assert_allclose(found, [expected["loglik"], *expected["coef"], expected["variance"], *expected["modes"]], atol=1e-3)


def test_errors_and_intervals():
    fit = jo.fit("y ~ x + z", DATA)
    assert_allclose(fit.cov, TOOLS["vcov"], atol=1e-8)
    assert_allclose(fit.confint(method="profile", names=["x", "z"]), TOOLS["confint"], atol=1e-4)
    assert_allclose(fit.update(cluster="g", covariance="sandwich").se, TOOLS["robcov"], rtol=1e-5)
    # Each of the two has a simulation error of about 1.2%.
    assert_allclose(jo.bootstrap(fit, 4000).se, TOOLS["bootcov"], rtol=0.06)


def test_likelihood_ratios():
    plain, crossed = jo.fit("y ~ x + z", DATA), jo.fit("y ~ x * arm + z", DATA)
    assert jo.compare(plain, crossed).statistic[1] == pytest.approx(TOOLS["anova"])
    ratios = jo.term_tests(crossed, "lr").statistic
    assert ratios.to_dict() == pytest.approx(TOOLS["type_2"], abs=1e-5)
    assert ratios[["z", "x:arm"]].to_dict() == pytest.approx(TOOLS["drop1"], abs=1e-5)
    assert_allclose(jo.proportional_odds_test(plain, "lr").statistic[:2], TOOLS["nominal_test"], atol=1e-5)


def test_average_slopes_with_and_without_the_weights():
    fit = jo.fit("y ~ x + z", DATA, weights="w")
    assert_allclose(jo.marginal_effects(fit, "x").estimate, TOOLS["avg_slopes_weighted"], atol=1e-6)
    assert_allclose(jo.marginal_effects(fit, "x", data=DATA.drop(columns="w")).estimate, TOOLS["avg_slopes"], atol=1e-6)
