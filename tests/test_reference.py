"""Agreement with R's ordinal, VGAM and marginaleffects. reference/generate.R writes the answers."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxordinal as jo

ANSWERS = json.loads((Path(__file__).parent / "reference" / "answers.json").read_text())
INFERENCE = json.loads((Path(__file__).parent / "reference" / "inference.json").read_text())


@pytest.mark.parametrize("case", ANSWERS.values(), ids=ANSWERS)
def test_agrees_with_r(case):
    fit = jo.fit(case["formula"], getattr(jo.datasets, case["data"])(), **case["options"])
    for field, expected in case["expect"].items():
        found = fit.random_cov["judge"].iloc[0] if field == "judge_variance" else getattr(fit, field)
        assert_allclose(found, expected, rtol=0, atol=case["tolerance"], err_msg=field)


def test_profile_intervals_agree_with_r(wine):
    fit = jo.fit("rating ~ temp + contact", wine)
    assert_allclose(fit.confint(method="profile").iloc[4:], INFERENCE["profile"], atol=1e-4)
    mixed = fit.update(formula="rating ~ temp + contact + (1 | judge)", quadrature=1)
    found = mixed.confint(method="profile", names="sd(Intercept | judge)")
    assert_allclose(found.iloc[0], INFERENCE["deviation_profile"], atol=2e-3)


def test_likelihood_ratios_agree_with_r(wine):
    fit, expected = jo.fit("rating ~ temp + contact", wine), list(INFERENCE["contact_nonparallel"].values())
    assert_allclose(jo.term_tests(fit, "lr").statistic, INFERENCE["term_ratios"], atol=1e-6)
    assert_allclose(
        jo.compare(fit, fit.update(nonparallel="contact")).loc[1, ["statistic", "p_value"]].astype(float),
        expected,
        atol=1e-6,
    )
    by_term = jo.proportional_odds_test(fit, "lr")
    assert_allclose(by_term.loc["contact", ["statistic", "p_value"]], expected, atol=1e-6)


def test_marginal_effects_agree_with_r(wine):
    fit = jo.fit("rating ~ temp * hour + I(hour ** 2)", wine.assign(hour=wine.judge))
    by_temp = jo.marginal_effects(fit, "hour", by="temp").sort_values(["level", "temp"])
    for found, name in ((jo.marginal_effects(fit, ["hour", "temp"]), "effects"), (by_temp, "effects_by_temp")):
        expected = pd.DataFrame(INFERENCE[name]).sort_values(["term", "group"], kind="stable")
        assert_allclose(found.estimate, expected.estimate, atol=1e-6)
        assert_allclose(found.se, expected["std.error"], rtol=1e-3)
