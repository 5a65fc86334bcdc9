"""`proportional_odds_test`: do the slopes agree across cutpoints?"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxordinal.api.failures import explain
from jaxordinal.api.fitter import refit
from jaxordinal.api.likelihood import joint_tests, ratio_test, require_likelihood
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError, SeparationError, check_choice, listing, warn
from jaxordinal.estimation.problem import FitFailure
from jaxordinal.inference import wald
from jaxordinal.inference.parallelism import brant_tests, score_tests


def proportional_odds_test(fit: Fit, method: str = "score") -> pd.DataFrame:
    """Test that each shared term, and all of them ("overall"), have the same slope at every cutpoint.

    A fit with no shared term is taken as the alternative, and all its terms are tested. In a mixed
    model the slopes are conditional on the group. With `cluster=`, the tests are cluster-robust.

    Args:
        method: "score" needs no second fit. "wald" and "lr" fit the cutpoint-specific slopes.
            "brant" fits a logistic regression at each cutpoint.

    Returns:
        Columns `statistic`, `df` and `p_value`.

    >>> import jaxordinal as jo
    >>> fit = jo.fit("rating ~ temp + contact", jo.datasets.wine())
    >>> jo.proportional_odds_test(fit).df.to_dict()
    {'temp': 3, 'contact': 3, 'overall': 6}
    """
    check_choice("method", method, ("score", "wald", "lr", "brant"))
    record = record_of(fit)
    _check_testable(record)
    blueprint = record.model.blueprint
    tested = blueprint.shared if blueprint.shared.names else blueprint.varying
    terms = [str(term) for term in tested.names]
    sets = [*([term] for term in terms), terms]
    if method == "wald":
        tests = _wald(record if tested is blueprint.varying else _freeing(record, terms), sets)
    else:
        null = record if tested is blueprint.shared else _refit(record, [])
        tests = _likelihood_ratios(null, sets) if method == "lr" else _without_refit(null, sets, method)
    return pd.DataFrame(tests, pd.Index([*terms, "overall"], name="term"))


def _check_testable(record: Record) -> None:
    model = record.model
    if model.family == "multinomial":
        raise DataError("The multinomial family shares no slope. Fit family='adjacent', and test that.")
    if len(model.cutpoints) == 1 or not model.blueprint.terms:
        raise DataError("There is nothing to test: that takes a predictor, and at least three levels.")
    if model.penalised:
        raise DataError("A penalised fit cannot be tested, as shrinkage biases it. Fit without the penalty.")


def _refit(record: Record, nonparallel: Sequence[str]) -> Record:
    codes = {str(term): code for term, code in record.model.blueprint.term_codes.items()}
    return refit(record, {"nonparallel": [codes[term] for term in nonparallel], "quadrature": record.optimum.nodes})


def _freeing(record: Record, terms: Sequence[str]) -> Record:
    return _refit(record, [*map(str, record.model.blueprint.varying.names), *terms])


def _wald(full: Record, sets: Sequence[Sequence[str]]) -> list[wald.Test]:
    if full.optimum.active:
        raise DataError(
            "The fit with cutpoint-specific slopes lies on a validity constraint, where a Wald test of their "
            "equality is unreliable. Use method='lr' or method='score'."
        )
    model, hypotheses = full.model, []
    for terms in sets:
        places = np.concatenate([model.term_positions[term] for term in terms]).reshape(-1, len(model.cutpoints))
        rows = np.diff(1.0 * (places[..., None] == np.arange(len(model.flat_names))), axis=1)
        hypotheses.append((np.concatenate(rows), np.zeros(rows[..., 0].size)))
    return joint_tests(full, hypotheses, "wald")


def _likelihood_ratios(null: Record, sets: Sequence[Sequence[str]]) -> list[wald.Test]:
    require_likelihood(null, "A likelihood-ratio test", "Use method='score'.")
    tests: dict[tuple[str, ...], wald.Test] = {}
    for terms in dict.fromkeys(map(tuple, sets)):
        try:
            freed = _freeing(null, terms).optimum
        except SeparationError:
            warn(f"Freeing {listing(terms)} has no finite fit, so its test is NaN. method='score' needs none.")
            tests[terms] = wald.Test(np.nan, np.nan, np.nan)
        else:
            tests[terms] = ratio_test(null.optimum, freed)
    return [tests[tuple(terms)] for terms in sets]


def _without_refit(null: Record, sets: Sequence[Sequence[str]], method: str) -> list[wald.Test]:
    model, shared = null.model, null.model.blueprint.shared
    owners = [str(term) for term, names in shared.names.items() for _ in names]
    columns = [[at for at, owner in enumerate(owners) if owner in terms] for terms in sets]
    if method == "score":
        if null.optimum.active:
            raise DataError("The fit lies on a validity constraint, so its score is not 0. Use method='lr'.")
        return score_tests(null.task(), null.optimum, columns)
    if model.blueprint.factors:
        raise DataError("Brant's test would treat the rows of a group as independent. Use method='score'.")
    if (model.family, model.link, model.thresholds) != (
        "cumulative",
        "logit",
        "flexible",
    ) or model.blueprint.scale.names:
        raise DataError("Brant's test is for the plain cumulative logit model. Use method='score'.")
    try:
        return brant_tests(null.task(), null.optimum.clusters, columns)
    except FitFailure as failure:
        if failure.kind != "separated":
            raise explain(failure, model, null.tally) from None
        names = listing(model.blueprint.column_names[at] for at in failure.culprits)
        raise SeparationError(
            f"A logistic regression of Brant's test is separated by {names}. Use method='score'."
        ) from None
