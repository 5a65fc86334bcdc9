"""`proportional_odds_test`: do the slopes agree across cutpoints?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.failures import explain
from jaxordinal.api.likelihood import joint_tests, ratio_test, require_likelihood
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.api.table_to_record import refit
from jaxordinal.errors import DataError, SeparationError, check_choice, listing
from jaxordinal.fitting.aliasing import Aliases
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.frames.options import ParsedTerms
from jaxordinal.frames.plan import trends_of
from jaxordinal.inference import wald
from jaxordinal.inference.hypotheses import Hypothesis
from jaxordinal.inference.parallelism import brant_tests, even_bins, score_tests
from jaxordinal.sources.stream import Stream

_MOST_LEVELS, _BINS = 12, 5


def proportional_odds_test(fit: Fit, method: str = "score") -> pd.DataFrame:
    """Test that each shared term, and all of them ("overall"), have the same slope at every cutpoint.

    A fit with no shared term is taken as the alternative, and all its terms are tested. In a mixed
    model the slopes are conditional on the group. With `cluster=`, the tests are cluster-robust.
    With more than 12 levels, slopes are compared between fifths of the response, where the test has power.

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
    _check_testable(record, method)
    blueprint, response = record.schema.blueprint, record.schema.blueprint.response
    tested = blueprint.shared if blueprint.shared.names else blueprint.varying
    terms = [str(term) for term in tested.names]
    sets = [*([term] for term in terms), terms]
    bins = even_bins(response.counts[response.seen], _BINS) if record.schema.n_categories > _MOST_LEVELS else None
    # Merged levels of a cumulative model follow the same model. Other families keep theirs, and compare stretches.
    models = _Models(record, bins if record.schema.options.family == "cumulative" else None)
    stretches = None if bins is None or models.bins is not None else bins[:-1]
    free = [str(term) for term in blueprint.varying.names] if tested is blueprint.shared else []
    if method == "wald":
        tests = _wald(models.freeing([*free, *terms]), sets, stretches)
    elif method == "lr":
        tests = _likelihood_ratios(models, free, sets)
    else:
        tests = _without_refit(models.freeing(free), sets, method, stretches)
    return pd.DataFrame(tests, pd.Index([*terms, "overall"], name="term"))


def _check_testable(record: Record, method: str) -> None:
    schema = record.schema
    if schema.options.family == "multinomial":
        raise DataError("The multinomial family shares no slope. Fit family='adjacent', and test that.")
    if len(schema.cutpoints) == 1 or not schema.blueprint.terms:
        raise DataError("There is nothing to test: that takes a predictor, and at least three levels.")
    if schema.penalised:
        raise DataError("A penalised fit cannot be tested, as shrinkage biases it. Fit without the penalty.")
    if trends_of(schema.options) and schema.n_categories > _MOST_LEVELS:
        raise DataError(
            f"With over {_MOST_LEVELS} levels the test merges them, which would undo the scores. Use jo.compare."
        )
    if censoring := schema.blueprint.response.censoring:
        if censoring.loose or schema.n_categories > _MOST_LEVELS:
            raise DataError(
                f"For a response in ranges, the test needs at most {_MOST_LEVELS} levels, each of them some row's "
                "whole range. Compare a model with scale= terms instead, with jo.compare."
            )
        if method in ("score", "brant"):
            record.require_exact(f"method={method!r}", "Use method='lr' or method='wald'.")
    if method == "brant" and record.optimum.errors in ("survey", "replicates"):
        raise DataError("Brant's test does not allow for a survey's design. Use method='score'.")


@dataclass(frozen=True)
class _Models:
    """The variants of a fit that its tests compare. `bins` merges its response's levels."""

    record: Record
    bins: np.ndarray | None

    def freeing(self, terms: Sequence[str]) -> Record:
        """The fit in which just these terms are cutpoint-specific."""
        blueprint = self.record.schema.blueprint
        if self.bins is None and set(terms) == set(map(str, blueprint.varying.names)):
            return self.record
        trends = trends_of(self.record.schema.options)
        chosen = ParsedTerms(frozenset(term for term in blueprint.terms if str(term) in terms), trends)
        changes: dict[str, Any] = {"nonparallel": chosen, "quadrature": self.record.optimum.nodes}
        if self.bins is not None:
            changes["thresholds"] = "flexible"
        return refit(self.record, changes, bins=self.bins)


def _wald(full: Record, sets: Sequence[Sequence[str]], stretches: np.ndarray | None) -> list[wald.Test]:
    if full.optimum.active:
        raise DataError(
            "The fit with cutpoint-specific slopes lies on a validity constraint, where a Wald test of their "
            "equality is unreliable. Use method='lr' or method='score'."
        )
    whole, hypotheses = full.schema.complete, []
    n_cuts = len(whole.cutpoints)
    means = np.eye(n_cuts) if stretches is None else (np.unique(stretches)[:, None] == stretches) * 1.0
    steps = np.diff(means / means.sum(1, keepdims=True), axis=0)
    for terms in sets:
        places = np.concatenate([whole.term_positions[term] for term in terms]).reshape(-1, n_cuts)
        rows = np.concatenate(steps @ (places[..., None] == np.arange(len(whole.flat_names))))
        hypotheses.append(Hypothesis(full.schema.aliases.testable_part(rows)))
    return joint_tests(full, hypotheses, "wald")


def _likelihood_ratios(models: _Models, free: Sequence[str], sets: Sequence[Sequence[str]]) -> list[wald.Test]:
    require_likelihood(models.record, "A likelihood-ratio test", "Use method='score'.")
    null = models.freeing(free)
    tests: dict[tuple[str, ...], wald.Test] = {}
    for terms in dict.fromkeys(map(tuple, sets)):
        try:
            freed = models.freeing([*free, *terms]).optimum
            tests[terms] = ratio_test(null.optimum, freed.loglik, freed.n_params)
        except SeparationError as error:
            if error._supremum is None:
                raise
            tests[terms] = ratio_test(null.optimum, *error._supremum)
    return [tests[tuple(terms)] for terms in sets]


def _without_refit(
    null: Record, sets: Sequence[Sequence[str]], method: str, stretches: np.ndarray | None
) -> list[wald.Test]:
    schema, whole = null.schema, null.schema.blueprint.complete
    owners = [
        str(term) for encoding in (whole.varying, whole.shared) for term, names in encoding.names.items() for _ in names
    ]
    columns = [[at for at, owner in enumerate(owners) if owner in terms] for terms in sets]
    aliases = Aliases.none(len(owners)) if schema.blueprint.dependence is None else schema.blueprint.dependence
    n_varying, n_shared = len(schema.blueprint.varying.column_names), len(schema.blueprint.shared.column_names)
    if method == "score":
        if null.optimum.active:
            instead = "Test a fit that no constraint binds." if null.robust else "Use method='lr'."
            raise DataError(f"The fit lies on a validity constraint, so its score is not 0. {instead}")
        if schema.blueprint.factors and isinstance(null.data, Stream) and not null.robust:
            raise DataError("A mixed model's score test needs its rows in memory. Use method='wald' or method='lr'.")
        spans = [aliases.span(tested)[n_varying : n_varying + n_shared] for tested in columns]
        return score_tests(null.task(), null.optimum, spans, stretches)
    if schema.blueprint.factors or schema.blueprint.absorbed:
        raise DataError("Brant's test would treat the rows of a group as independent. Use method='score'.")
    options = schema.options
    plain = (options.family, options.link, options.thresholds) == ("cumulative", "logit", "flexible")
    if not plain or schema.blueprint.scale.names:
        raise DataError("Brant's test is for the plain cumulative logit model. Use method='score'.")
    try:
        contrasts = [
            aliases.testable_part(np.eye(len(aliases.dropped))[tested])[:, : n_varying + n_shared] for tested in columns
        ]
        return brant_tests(null.task(), null.optimum, contrasts)
    except FitFailure as failure:
        if failure.status is not Status.SEPARATED:
            raise explain(failure, schema, null.tally) from None
        names = listing(schema.blueprint.column_names[at] for at in failure.culprits)
        raise SeparationError(
            f"A logistic regression of Brant's test is separated by {names}. Use method='score'."
        ) from None
