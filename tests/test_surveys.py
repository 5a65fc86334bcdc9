import json
import pickle
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import assert_same_fit, simulated
from scipy import stats

import jaxordinal as jo

HERE = Path(__file__).parent / "reference"
SVYOLR = json.loads((HERE / "designs.json").read_text())["surveys"]
SCHOOLS, AGES = "grade ~ meals + ell", "age ~ C(race) + female"
EXAMINED = jo.Survey("weight", "stratum", "unit")


def api(sample):
    return pd.read_csv(HERE / "api.csv").query("sample == @sample")


def nhanes():
    people = pd.read_csv(HERE / "nhanes.csv.gz")
    return people.assign(chosen=(people.race == 4) & people.cholesterol.notna())


def delete_one(data, weights, stratum, unit):
    """The table with the jackknife's replicate weights, their names, and their multipliers."""
    strata = data[stratum] if stratum else 0 * data[weights]
    columns, multipliers = {}, []
    for (h, i), _ in data.groupby([strata, data[unit]]):
        n = data[unit][strata == h].nunique()
        columns[f"r{len(columns)}"] = data[weights] * np.where(strata == h, (data[unit] != i) * n / (n - 1), 1)
        multipliers.append((n - 1) / n)
    return data.assign(**columns), list(columns), multipliers


def drawn(seed=0, n=600, levels=4):
    data = simulated(seed, n=n, levels=levels, groups=4, deviation=0.5)
    rng = np.random.default_rng(seed)
    return data.assign(pw=rng.uniform(1, 9, n), fpc=10 + 3 * data.h, inside=rng.random(n) < 0.6)


def assert_as_svyolr(fit, name):
    expected = SVYOLR[name]
    assert_allclose(fit.params, expected["params"], rtol=2e-5, atol=2e-5)
    assert_allclose(fit.se, expected["se"], rtol=1e-4)
    assert_allclose(fit.confint().upper - fit.params, stats.t.ppf(0.975, expected["df"]) * fit.se)


@pytest.mark.parametrize(
    ("name", "sample", "options"),
    [
        ("weights", "stratified", {"survey": jo.Survey("pw")}),
        ("weights", "stratified", {"weights": "pw"}),
        ("weights", "stratified", {"weights": "pw", "robust": True}),
        ("strata", "stratified", {"survey": jo.Survey("pw", "stype")}),
        ("strata_fpc", "stratified", {"survey": jo.Survey("pw", "stype", fpc="fpc")}),
        ("strata_subset", "stratified", {"survey": jo.Survey("pw", "stype", fpc="fpc"), "subset": "award"}),
        ("units", "clustered", {"survey": jo.Survey("pw", psu="dnum")}),
        ("units_fpc", "clustered", {"survey": jo.Survey("pw", psu="dnum", fpc="fpc")}),
    ],
)
def test_schools_agree_with_svyolr(name, sample, options):
    assert_as_svyolr(jo.fit(SCHOOLS, api(sample), **options), name)


def test_nhanes_agrees_with_svyolr():
    people = nhanes()
    assert_as_svyolr(jo.fit(AGES, people, survey=EXAMINED), "nhanes")
    assert_as_svyolr(jo.fit("age ~ female", people, survey=EXAMINED, subset="chosen"), "nhanes_subset")
    assert_as_svyolr(jo.fit("age ~ female + cholesterol", people, survey=EXAMINED, missing="drop"), "nhanes_missing")


def test_replicate_weights_agree_with_svyolr():
    schools, names, _ = delete_one(api("clustered"), "pw", None, "dnum")
    assert_as_svyolr(jo.fit(SCHOOLS, schools, survey=jo.Survey("pw", replicates=names, multiplier="jk1")), "jk1")
    people, names, multipliers = delete_one(nhanes(), "weight", "stratum", "unit")
    assert_as_svyolr(
        jo.fit(AGES, people, survey=jo.Survey("weight", replicates=names, multiplier=multipliers)), "nhanes_jkn"
    )


@pytest.mark.parametrize("model", [{"family": "adjacent"}, {"family": "continuation", "link": "cloglog"}])
def test_any_model_gets_the_linearised_variance(model):
    data = drawn()
    survey = jo.Survey("pw", "h", "g", "fpc")
    fit = jo.fit("y ~ x + z", data, scale="shift", nonparallel="x", survey=survey, subset="inside", **model)

    def by_row(p):
        eta = (p[:3] - np.outer(data.x, p[3:6]) - (p[6] * data.z.to_numpy())[:, None]) / np.exp(
            p[7] * data[["shift"]].to_numpy()
        )
        return (data.pw * data.inside).to_numpy() * oracle.log_probs(eta, data.y.to_numpy(), **model)

    params = fit.params.to_numpy()
    totals = pd.DataFrame(oracle.gradient(by_row, params).T).groupby([data.h, data.g]).sum()
    meat = sum((1 - 4 / (10 + 3 * h)) * 4 * units.cov().to_numpy() for h, units in totals.groupby(level=0))
    bread = np.linalg.inv(oracle.hessian(lambda p: by_row(p).sum(), params))
    assert_allclose(fit.cov, bread @ meat @ bread, rtol=2e-3, atol=1e-7)

    # Korn and Graubard's adjusted Wald test, on 28 units less 7 strata.
    test = jo.term_tests(fit).loc["x"]
    assert test.p_value == pytest.approx(stats.f.sf(test.statistic * 19 / (21 * 3), 3, 19))


@pytest.mark.parametrize("levels", [4, 150])
@pytest.mark.parametrize("design", ["units", "rows", "weights", "replicates"])
def test_streams_and_files_keep_the_design(tmp_path, design, levels):
    data, names, multipliers = delete_one(drawn(n=5000, levels=levels), "pw", "arm", "g")
    data = data.assign(x=data.x.mask(data.index % 50 == 0), pw=data.pw.mask(data.index % 70 == 0, 0))
    survey = {
        "units": jo.Survey("pw", "h", "g", "fpc"),
        "rows": jo.Survey("pw", "arm"),
        "weights": jo.Survey("pw"),
        "replicates": jo.Survey("pw", replicates=names, multiplier=multipliers),
    }[design]
    (tmp_path / "rows").mkdir()
    for number, start in enumerate(range(0, 5000, 2000)):
        data[start : start + 2000].to_parquet(tmp_path / "rows" / f"{number}.parquet")
    fit, streamed = (
        jo.fit("y ~ x + z", rows, survey=survey, subset="inside", missing="drop") for rows in (data, tmp_path / "rows")
    )
    assert_same_fit(streamed, fit, 1e-7)
    assert_allclose(jo.proportional_odds_test(streamed), jo.proportional_odds_test(fit), rtol=1e-5)
    fit.save(tmp_path / "fit.json")
    for copy in (jo.load(tmp_path / "fit.json"), jo.load(tmp_path / "fit.json", data), pickle.loads(pickle.dumps(fit))):
        assert str(copy.summary()) == str(fit.summary())
        assert copy.predict(data[1:4], kind="mean", interval=0.9).equals(
            fit.predict(data[1:4], kind="mean", interval=0.9)
        )


def test_nothing_depends_on_the_scale_of_sampling_weights():
    data = drawn()
    fits = [jo.fit("y ~ x + arm", data.assign(pw=data.pw * scale), weights="pw") for scale in (1e-6, 1, 1e5 / 3)]
    for fit in fits[1:]:
        for tool in (jo.Fit.confint, jo.term_tests, jo.proportional_odds_test, jo.goodness_of_fit):
            assert_allclose(tool(fit), tool(fits[0]), rtol=1e-6)
        assert_allclose(jo.marginal_effects(fit).upper, jo.marginal_effects(fits[0]).upper, rtol=1e-6)
    assert fits[0].n_obs == len(data)
    assert "errors of sampling weights" in " ".join(fits[0].summary().notes)
    assert "AIC" not in str(fits[0].summary())


def test_a_surveys_penalty_does_not_depend_on_the_scale_of_its_weights():
    data, ridge = drawn(), jo.Ridge(50.0)
    expected = jo.fit("y ~ x", data.assign(pw=data.pw / data.pw.mean()), weights="pw", penalty=ridge)
    found = jo.fit("y ~ x", data.assign(pw=data.pw * 1e4), survey=jo.Survey("pw"), penalty=ridge)
    assert_allclose([found.params, found.se], [expected.params, expected.se], rtol=1e-6)


def test_negative_replicate_weights_take_one_step():
    """Departures from the full weights enter linearly, so tripling them and their divisor changes nothing."""
    data, names, _ = delete_one(drawn(), "pw", None, "h")
    tripled = data.assign(**{name: data.pw + 3 * (data[name] - data.pw) for name in names})
    found = jo.fit("y ~ x", tripled, survey=jo.Survey("pw", replicates=names, multiplier=6 / 7 / 9))
    assert_allclose(found.cov, jo.fit("y ~ x", data, survey=jo.Survey("pw", psu="h")).cov)


def test_a_pickle_knows_that_it_lacks_the_rows_outside_its_subset():
    with pytest.raises(jo.DataError, match="data="):
        pickle.loads(pickle.dumps(jo.fit("y ~ x", drawn(), subset="inside"))).update(subset=None)


def test_whole_weights_are_frequencies_unless_a_survey_says_otherwise():
    data = simulated(0)
    repeated = jo.fit("y ~ x", data.loc[data.index.repeat(data.w)])
    assert_same_fit(jo.fit("y ~ x", data, weights="w"), repeated)
    assert_allclose(jo.fit("y ~ x", data.assign(w=data.w * 0.1 / 0.1), weights="w").se, repeated.se)
    assert_allclose(jo.fit("y ~ x", data.assign(w=data.w / 4), weights="w", covariance="model").se, 2 * repeated.se)
    assert_allclose(jo.fit("y ~ x", data, weights="w", covariance="sandwich").se, repeated.update(robust=True).se)
    assert_allclose(
        jo.fit("y ~ x", data, survey=jo.Survey("w")).se, jo.fit("y ~ x", data.assign(w=data.w / 4), weights="w").se
    )


def test_the_design_is_read_as_people_save_it():
    data = drawn()
    options = {"formula": "y ~ x", "survey": jo.Survey("pw", "arm", "g"), "subset": "inside"}
    saved = data.assign(
        arm=data.arm.mask(data.index % 2 == 0, data.arm + " "), inside=data.inside.map({True: "TRUE", False: "FALSE"})
    )
    saved = saved.assign(y=saved.y.where(data.inside)).reindex(range(len(data) + 3))
    for survey in (options["survey"], jo.Survey("pw", "arm"), jo.Survey("pw")):
        assert_same_fit(*(jo.fit(data=rows, **options | {"survey": survey}) for rows in (saved, data)))
    shares = data.assign(fpc=4 / data.fpc)
    assert_same_fit(*(jo.fit("y ~ x", rows, survey=jo.Survey("pw", "h", "g", "fpc")) for rows in (shares, data)))
    assert_same_fit(jo.fit("y ~ x", data, subset="inside"), jo.fit("y ~ x", data[data.inside]))


def test_a_stratum_of_one_unit_must_be_a_certainty():
    data = drawn().query("h != 0 or g == 0")
    with pytest.raises(jo.DataError, match=r"Stratum 0 of 'h' has one unit of 'g'.*Merge it"):
        jo.fit("y ~ x", data, survey=jo.Survey("pw", "h", "g"))
    certain = jo.fit("y ~ x", data.assign(fpc=1.0 * (data.h == 0)), survey=jo.Survey("pw", "h", "g", "fpc"))
    # To split a certain unit changes nothing, as long as all of its parts are certain too.
    split = data.assign(fpc=1.0 * (data.h == 0), g=data.g.mask(data.h == 0, data.index % 2))
    assert_allclose(certain.cov, certain.update(data=split).cov)


@pytest.mark.parametrize("survey", [jo.Survey("pw", "h", "g", "fpc"), jo.Survey("pw", "arm")])
def test_the_bootstrap_follows_the_design(survey):
    fit = jo.fit("y ~ x + z", drawn(n=1000), survey=survey, subset="inside")
    assert_allclose(jo.bootstrap(fit, 1500).se, fit.se, rtol=0.07)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "w", "robust": True}, r"covariance='sandwich'.*survey=jo.Survey\(weights='w'\)"),
        ({"formula": "y ~ x + (1 | g)", "weights": "pw"}, "cannot take sampling weights"),
        ({"formula": "y ~ x + (1 | g)", "weights": "pw", "cluster": "g"}, "cannot take sampling weights"),
        ({"formula": "y ~ x + (1 | g)", "survey": jo.Survey("w")}, "random terms out"),
        ({"survey": jo.Survey("pw"), "cluster": "g"}, "leave cluster= out"),
        ({"cluster": "g", "covariance": "model"}, "against cluster="),
        ({"covariance": "jack"}, "Did you mean 'jackknife'"),
        ({"covariance": "jackknife", "weights": "w"}, "needs cluster="),
        ({"survey": "pw"}, "must be a jo.Survey"),
        ({"survey": jo.Survey()}, "names no column"),
        ({"survey": jo.Survey(psu=["g", "h"])}, "first stage"),
        ({"survey": jo.Survey("pw", "arm", fpc="fpc")}, "varies within stratum"),
        ({"survey": jo.Survey("pw", "h", fpc="fpc")}, "units were drawn"),
        ({"survey": jo.Survey("pw", replicates=["w", "z"])}, "pass multiplier="),
        ({"survey": jo.Survey("pw", "h", replicates=["w", "z"], multiplier=1)}, "stand for the strata"),
        ({"survey": jo.Survey("pw", replicates=["w", "z"], multiplier=[1])}, "one for each of 2"),
        ({"survey": jo.Survey("fpc", replicates=["w", "z"], multiplier="brr")}, "full set of weights"),
        ({"survey": jo.Survey("pw", replicates=["w", "z"], multiplier=[1, [2]])}, "one for each of 2"),
        ({"data": drawn().assign(w=1 / 600), "weights": "w", "covariance": "sandwich"}, "a sandwich needs several"),
        ({"subset": "h"}, "must be true or false"),
    ],
)
def test_designs_that_cannot_be_meant_are_refused(options, message):
    with pytest.raises(jo.DataError, match=message):
        jo.fit(**{"formula": "y ~ x", "data": drawn(), **options})


def test_a_pseudo_likelihood_is_no_likelihood():
    fit = jo.fit("y ~ x", drawn(), survey=jo.Survey("pw"))
    for tool in (lambda: fit.aic, lambda: fit.bic):
        with pytest.raises(jo.DataError, match="pseudo-likelihood"):
            tool()
    for tool in (lambda: jo.compare(fit, fit), lambda: fit.confint(method="profile"), lambda: jo.term_tests(fit, "lr")):
        with pytest.raises(jo.DataError, match="survey errors"):
            tool()
