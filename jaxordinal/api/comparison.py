"""`compare`: information criteria and likelihood-ratio tests of several fits."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxordinal.api.likelihood import require_likelihood
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.api.table_to_record import refit
from jaxordinal.errors import DataError
from jaxordinal.frames.formula.syntax import parse
from jaxordinal.frames.plan import trends_of
from jaxordinal.frames.ranges import read_ranges
from jaxordinal.inference.hypotheses import Hypothesis, ratio_reference
from jaxordinal.inference.nesting import is_nested, likelihood_ratio_p

_QUANTILES = 1000


def compare(*fits: Fit) -> pd.DataFrame:
    """Compare fits of the same rows. The table runs from fewest to most parameters, indexed by argument position.

    Each fit is tested `against` the nearest earlier one that is a special case of it, if there is
    one. `boundary` says that it adds a variance, for which the p-value is corrected. Mixed fits
    that used different quadrature are refitted with the same. A column `options` shows any that differ.
    If the iterative solver made some fit, a column `loglik_error` gives its standard error, and the p-values allow
    for that.

    >>> import jaxordinal as jo
    >>> small = jo.fit("rating ~ temp", jo.datasets.wine())
    >>> round(float(jo.compare(small, small.update(formula="rating ~ temp + contact")).statistic[1]), 2)
    11.04
    """
    records = [record_of(fit) for fit in fits]
    if len(records) < 2:
        raise DataError("compare takes at least two fits.")
    for number, record in enumerate(records):
        require_likelihood(record, "compare", "Use jo.term_tests, or jo.scores on held-out rows.")
        _check_same_rows(records[0], record, number)
    records = _on_common_nodes(records)
    order = sorted(range(len(records)), key=lambda number: _size(records[number]))

    rows = []
    for place, number in enumerate(order):
        record, fit = records[number], Fit(records[number])
        row = {"formula": record.schema.options.formula, "n_params": fit.n_params, "loglik": fit.loglik}
        row |= {"loglik_error": fit.loglik_error, "aic": fit.aic, "bic": fit.bic}
        if (inner := next((at for at in reversed(order[:place]) if _nested(records[at], record)), None)) is not None:
            small = records[inner].optimum
            ratio, df = max(2 * (fit.loglik - small.loglik), 0.0), _size(record) - _size(records[inner])
            boundary = sum(map(len, record.optimum.parameters.random)) > sum(map(len, small.parameters.random))
            if (added := _added_slopes(records[inner], record)) is None or len(added.rows) != df:
                tail = partial(likelihood_ratio_p, df=df, boundary=boundary)
            else:
                tail = partial(ratio_reference(record.optimum, added).ratio_p_value, count=df)
            p_value = _blurred(tail, ratio, 2 * _error_between(records[inner], record))
            row |= {"against": inner, "statistic": ratio, "df": df, "p_value": p_value, "boundary": boundary}
        rows.append(row)
    columns = ["formula", "n_params", "loglik", "aic", "bic", "against", "statistic", "df", "p_value", "boundary"]
    if any(record.optimum.probes for record in records):
        columns.insert(3, "loglik_error")
    table = pd.DataFrame(rows, pd.Index(order, name="fit"), columns)
    if any(differences := _differences(records)):
        table.insert(1, "options", pd.Series(differences))
    return table.astype({"against": "Int64", "df": "Int64", "boundary": "boolean"})


def _differences(records: list[Record]) -> list[str]:
    """For each fit, the options in which the fits are not all alike."""

    def stated(record: Record) -> dict[str, str]:
        options, blueprint = record.schema.options, record.schema.blueprint.complete
        terms = {"nonparallel": blueprint.varying.names, "scale": blueprint.scale.names}
        terms["absorb"] = blueprint.absorbed.levels if blueprint.absorbed else {}
        shown = {name: getattr(options, name) for name in ("family", "link", "thresholds", "offset")}
        shown["valid_on"] = options.valid_on if isinstance(options.valid_on, dict | None) else "a table"
        shown |= {name: " + ".join(map(str, listed)) for name, listed in terms.items()}
        shown["scores"] = "; ".join(f"{term}: {scores}" for term, scores in trends_of(options).items())
        return {name: f"{name}={value or None}" for name, value in shown.items()}

    every = [*map(stated, records)]
    differing = [name for name in every[0] if len({own[name] for own in every}) > 1]
    return [", ".join(own[name] for name in differing) for own in every]


def _error_between(first: Record, second: Record) -> float:
    """Of the difference of two log-likelihoods. Fits that share their probes err alike, so it is at most this."""
    return float(np.hypot(first.optimum.loglik_error, second.optimum.loglik_error))


def _blurred(tail: Callable[[float], float], ratio: float, error: float) -> float:
    """The chance that a ratio and its normal error together reach the one observed, over even quantiles of that."""
    errors = error * ndtri((np.arange(_QUANTILES) + 0.5) / _QUANTILES) if error else np.zeros(1)
    return float(np.mean([tail(part if part > 1e-8 else 0) for part in ratio - errors]))


def _size(record: Record) -> int:
    """The parameters, with the cutpoints that a fit to ranges merged. They were free, and came out equal."""
    censoring = record.schema.blueprint.response.censoring
    return record.n_params + (censoring.merged if censoring else 0) * (1 + len(record.optimum.parameters.varying))


def _added_slopes(small: Record, large: Record) -> Hypothesis | None:
    """What takes a mixed model to a smaller one, if it has all that one's slopes by name. The groups then count."""
    inner, outer = (
        {record.schema.flat_names[at]: at for at in record.schema.reported[len(record.schema.cutpoints) :]}
        for record in (small, large)
    )
    if not large.schema.blueprint.factors or not inner.keys() < outer.keys():
        return None
    positions = np.array([at for name, at in outer.items() if name not in inner])
    return Hypothesis(1.0 * (positions[:, None] == np.arange(len(large.schema.flat_names))))


def _responses(record: Record) -> np.ndarray:
    """Each row's own, whatever levels the fit made of them."""
    response, options = record.schema.blueprint.response, record.schema.options
    if response.censoring is None:
        return response.seen_levels.to_numpy()[record.problem.y]
    ranges = read_ranges(parse(options.formula).ends, options.levels, record.rows, response.name)
    return ranges.levels.to_frame().to_numpy()[ranges.codes]


def _same_codes(first: Record, second: Record) -> bool:
    if first.schema.blueprint.response.censoring or second.schema.blueprint.response.censoring:
        return np.array_equal(_responses(first), _responses(second))
    return np.array_equal(first.problem.y, second.problem.y)


def _check_same_rows(first: Record, other: Record, number: int) -> None:
    same_rows = first.rows.index.equals(other.rows.index)
    if not (same_rows and np.array_equal(first.problem.frequencies, other.problem.frequencies)):
        dropped = "levels with infinite effects" if first.tally.infinite + other.tally.infinite else "incomplete rows"
        raise DataError(
            f"Fit {number} has other rows or weights, or another order, than fit 0 ({other.tally.used:,} rows against "
            f"{first.tally.used:,}), so their likelihoods cannot be compared. Drop {dropped} before fitting."
        )
    if not (_same_codes(first, other) or np.array_equal(_responses(first), _responses(other))):
        raise DataError(f"Fit {number} has another response than fit 0, so their likelihoods cannot be compared.")


def _on_common_nodes(records: list[Record]) -> list[Record]:
    mixed = [record for record in records if record.schema.blueprint.factors]
    nodes = min([max((r.optimum.nodes for r in mixed), default=1), *(r.task().model.most_nodes for r in mixed)])
    return [
        refit(r, {"quadrature": nodes}) if r.schema.blueprint.factors and r.optimum.nodes != nodes else r
        for r in records
    ]


def _nested(small: Record, large: Record) -> bool:
    # A constraint that binds only the larger fit can keep the smaller one outside its model.
    reachable = large.optimum.loglik >= small.optimum.loglik - 1e-6 - 4 * _error_between(small, large)
    return (
        reachable
        and _size(small) < _size(large)
        and (large.schema.options.family == "multinomial" or _same_codes(small, large))
        and is_nested(small.task(), large.task())
    )
