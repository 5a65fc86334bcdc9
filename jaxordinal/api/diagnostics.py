"""Diagnostics: residuals, observed against fitted, goodness of fit, and scores."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.likelihood import joint_tests, ratio_test
from jaxordinal.api.prediction import read_all_rows, read_rows, sound_rows
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import ConvergenceError, DataError, check_choice, check_count, seeded
from jaxordinal.fitting.status import FitFailure
from jaxordinal.frames.tables.columns import check_complete, holds_numbers, read_labels, read_numbers
from jaxordinal.inference import assessment
from jaxordinal.inference.hypotheses import Hypothesis
from jaxordinal.inference.nesting import spans
from jaxordinal.inference.optimum import maximize
from jaxordinal.inference.prediction import Latent
from jaxordinal.kernels.links import LINKS
from jaxordinal.model.shrinkage import Shrinkage
from jaxordinal.runtime.compilation import in_float64


def residuals(fit: Fit, kind: str = "probability", *, random: str = "average", seed: Any = 0) -> pd.Series:
    """A residual for each fitted row.

    Args:
        kind: "probability" is P(Y < y) - P(Y > y), with mean 0. "surrogate" is a draw of the latent
            error given the response, which follows the link's distribution if the model is right.
            Outside the cumulative family it is the randomised quantile residual on that scale.
    """
    check_choice("kind", kind, ("probability", "surrogate"))
    record = record_of(fit)
    record.require_exact("A residual")
    row = assessment.row_fit(_fitted(record, random), record.problem.y)
    values = row.below - row.above
    if kind == "surrogate":
        link, share = LINKS[record.schema.options.link], seeded(seed).uniform(size=len(values))
        lower, upper = row.below + share * row.at_response, row.above + (1 - share) * row.at_response
        with in_float64():  # The quantile is taken from the smaller tail, which rounding spares.
            values = np.where(lower < upper, link.quantile(lower), -LINKS[link.mirror].quantile(upper))
    return pd.Series(values, record.rows.index, name=f"{kind} residual")


def calibration(fit: Fit, by: str | None = None, *, bins: int = 10, random: str = "average") -> pd.DataFrame:
    """Observed against fitted cumulative proportions, with a row for each bin and cutpoint.

    Args:
        by: any column of the table, such as a covariate or a group. A number with more than `bins`
            values is cut into bins of equal weight. By default, the predicted mean rank is.
    """
    record = record_of(fit)
    check_count("bins", bins, 1)
    record.require_exact("Calibration", "Compare a wider model with jo.compare.")
    latent, y, weights = _fitted(record, random), record.problem.y, record.problem.frequencies
    groups = [
        record.schema.options.cluster,
        *record.schema.options.absorb,
        *(name for factor in record.schema.blueprint.factors for name in factor.members),
    ]
    if by is None:
        index, names = _binned(1 + assessment.row_fit(latent, y).mean, weights, bins)
    else:
        labels = read_labels(record.rows, by).without_unseen().merged()
        check_complete(f"Column {by!r}", labels, record.rows)
        index, names = labels.codes, labels.levels.tolist()
        if len(names) > bins and holds_numbers(record.rows[by]) and by not in groups:
            index, names = _binned(read_numbers(record.rows, by).values, weights, bins)
    totals, observed, fitted = assessment.cumulative_shares(latent, y, weights, index)
    response = record.schema.blueprint.response
    keys = pd.MultiIndex.from_product([names, response.cutpoint_names(True)], names=[by or "mean rank", "cutpoint"])
    columns = {"n": np.repeat(totals, observed.shape[1]), "observed": observed.ravel(), "fitted": fitted.ravel()}
    return pd.DataFrame(columns, keys).reset_index(allow_duplicates=True)


def goodness_of_fit(fit: Fit, groups: int = 10) -> pd.Series:
    """Lipsitz's test: do groups of the predicted mean rank still shift the response?

    It is a likelihood-ratio test of their indicators, or a Wald test if the fit has clusters or sampling weights.
    """
    record = record_of(fit)
    check_count("groups", groups, 2)
    if record.schema.penalised:
        raise DataError("A penalised fit cannot be tested, as shrinkage biases it. Use jo.calibration.")
    if (censoring := record.schema.blueprint.response.censoring) and censoring.loose:
        raise DataError("A wider model may give mass to other values than this fit does. Fit one, and use jo.compare.")
    task, problem, design = record.task(), record.problem, record.problem.design
    index = assessment.equal_bins(
        assessment.row_fit(_fitted(record, "fitted" if design.absorbed else "zero"), problem.y).mean,
        problem.frequencies,
        groups,
    )
    added: list[np.ndarray] = []
    for group in range(1, index.max() + 1):
        if not spans([*design.location, *added], [indicator := 1.0 * (index == group)]):
            added.append(indicator)
    if not added:
        raise DataError("The model already gives each group of predictions its own location. Use jo.calibration.")
    kind = "shared" if task.model.family.ordered else "varying"
    wider = replace(problem, design=replace(design, **{kind: [*getattr(design, kind), *added]}))  # type: ignore[arg-type]
    model = replace(task.model, varying=len(wider.design.varying), shared=len(wider.design.shared))
    try:
        optimum = maximize(replace(task, model=model, rows=wider, penalty=Shrinkage()))
    except FitFailure as failure:
        if failure.supremum is not None and not record.robust:
            return pd.Series(ratio_test(record.optimum, *failure.supremum)._asdict())
        cause = failure.status.name.lower()
        raise ConvergenceError(f"The fit with {index.max() + 1} groups is {cause}. Use fewer groups.") from None
    df = optimum.n_params - record.optimum.n_params
    if not record.robust:
        return pd.Series(ratio_test(record.optimum, optimum.loglik, optimum.n_params)._asdict())
    end, flat = sum(part.size for part in optimum.parameters[:3]), optimum.parameters.flat()
    hypothesis = Hypothesis(np.eye(df, len(flat), end - df))
    return pd.Series(joint_tests(replace(record, optimum=optimum), [hypothesis], "wald")[0]._asdict())


def scores(fit: Fit, data: Any = None, *, random: str = "average") -> pd.Series:
    """How well the fit predicts `data`, or its own rows, which flatter it.

    Returns:
        `ranked_probability`: the mean squared error of the K - 1 cumulative probabilities. `log`:
        the mean of -log P(Y = y). Lower is better for both. `concordance`: the share of pairs with
        different responses that the predicted mean rank orders rightly.
    """
    record = record_of(fit)
    record.require_exact("Scoring", "Use jo.compare.")
    table = record.table(data)
    rows = read_all_rows(record, table, random)
    y = record.problem.y if data is None else record.schema.blueprint.response.codes(table)
    latent, weights = record.latent(rows.design()), record.weights_in(table)
    sound_rows(record.schema, latent, table, "raise")
    if (unknown := np.flatnonzero(~latent.design.estimable)).size:
        raise DataError(f"The fit cannot predict {table.describe(unknown)}, as it had no rows like them. Drop them.")
    row, counted = assessment.row_fit(latent, y), weights > 0
    with np.errstate(divide="ignore"):
        log_score = -np.average(np.log(row.at_response[counted]), weights=weights[counted])
    ranked, concordance = np.average(row.ranked, weights=weights), assessment.concordance(row.mean, y, weights)
    return pd.Series({"ranked_probability": ranked, "log": log_score, "concordance": concordance})


def _fitted(record: Record, random: str) -> Latent:
    return record.latent(read_rows(record, record.rows, random).design())


def _binned(values: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, list[float]]:
    """Each row's bin, and each bin's mean."""
    index = assessment.equal_bins(values, weights, count)
    return index, (np.bincount(index, weights * values) / np.bincount(index, weights)).tolist()
