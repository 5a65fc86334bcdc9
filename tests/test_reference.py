"""Agreement with R's ordinal and VGAM. reference/generate.R writes the answers."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import jaxordinal as jo

ANSWERS = json.loads((Path(__file__).parent / "reference" / "answers.json").read_text())


@pytest.mark.parametrize("case", ANSWERS.values(), ids=ANSWERS)
def test_agrees_with_r(case):
    fit = jo.fit(case["formula"], getattr(jo.datasets, case["data"])(), **case["options"])
    for field, expected in case["expect"].items():
        found = fit.random_cov["judge"].iloc[0] if field == "judge_variance" else getattr(fit, field)
        assert_allclose(found, expected, rtol=0, atol=case["tolerance"], err_msg=field)
