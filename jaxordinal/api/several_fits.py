"""`pool` and `table`: several fits as one result."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxordinal.api.labels import short_names
from jaxordinal.api.likelihood import default_estimates, require_errors
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError, check_count
from jaxordinal.inference.freedom import Reference
from jaxordinal.inference.pooling import pooled


def pool(fits: Iterable[Fit], *, level: float = 0.95) -> pd.DataFrame:
    """Combine the fits of one model to several imputations, by Rubin's rules.

    The degrees of freedom are Barnard and Rubin's, from those of the fits' own covariances.

    Returns:
        For each of `params`: `estimate`, `se`, `lower`, `upper`, `p_value`, `df` and `missing_information`.
    """
    fits = [fits] if isinstance(fits, Fit) else list(fits)
    records = [*map(record_of, fits)]
    if len(fits) < 2:
        raise DataError("pool needs the fits of two or more imputations.")
    require_errors(records[0], "Pooling")
    meanings = [*map(_meaning, records)]
    for number, meaning in enumerate(meanings):
        for subject in {**meanings[0], **meaning}:
            if not _are_alike(meanings[0].get(subject), meaning.get(subject)):
                raise DataError(
                    f"Fit {number} and fit 0 differ in {subject}, so their parameters mean different things. Give "
                    "every fit the same model, with any knots, centres and levels written out."
                )
    parts = []
    for record in records:
        se, reference = record.optimum.covariance.errors()
        arrays = np.broadcast_arrays(record.optimum.parameters.flat(), se, *reference)
        parts.append(record.schema.as_reported(np.array(arrays)))
    estimates, se, *reference_parts = np.swapaxes(parts, 0, 1)
    estimate, errors, missing = pooled(estimates, se, Reference(*reference_parts))
    margin = errors.margin(level)
    columns = {"estimate": estimate, "se": errors.se, "lower": estimate - margin, "upper": estimate + margin}
    columns |= {"p_value": errors.reference.p_value(estimate / errors.se), "df": errors.reference.df}
    return pd.DataFrame(columns | {"missing_information": missing}, fits[0].params.index)


def _meaning(record: Record) -> dict[str, Any]:
    """All that gives the parameters their meaning."""
    schema = record.schema
    options, blueprint = schema.options, schema.blueprint.complete
    meaning = {f"their {name}": getattr(options, name) for name in ("family", "link", "thresholds", "offset", "absorb")}
    meaning |= {"their penalty": repr(options.penalty), "their kind of errors": record.optimum.errors}
    meaning |= {"their parameters": schema.complete.flat_names, "their response": blueprint.response.name}
    meaning |= {f"the levels of {v.name}": list(v.levels) for v in blueprint.variables.values() if v.levels is not None}
    for encoding in blueprint.encodings:
        environment = encoding.environment
        meaning |= {f"the levels of {code}": levels for code, levels in environment.categories.items()}
        meaning |= {f"what {code} learned from the data": asdict(s) for code, s in environment.states.items()}
        meaning |= {f"the value of {name}": v for name, v in environment.context.items() if not callable(v)}
    return meaning


def _are_alike(first: Any, second: Any) -> bool:
    """To within the rounding that another order of the rows leaves."""

    def agree(one: Any, other: Any) -> bool:
        one, other = np.asarray(one), np.asarray(other)
        if one.dtype.kind == other.dtype.kind == "f" and one.shape == other.shape:
            return np.allclose(one, other, rtol=1e-9, atol=1e-12)
        return np.array_equal(one, other)

    (leaves, layout), (others, other_layout) = jax.tree.flatten(first), jax.tree.flatten(second)
    return str(layout) == str(other_layout) and all(map(agree, leaves, others))


def table(
    *fits: Fit, names: Sequence[str] | None = None, odds_ratios: bool = False, level: float = 0.95, digits: int = 2
) -> pd.DataFrame:
    """Models side by side, as cells of text: each slope with its interval, the deviations, and the fit's size.

    pandas writes the result by `to_markdown`, `to_latex` or `to_html`.

    Args:
        names: of the columns.
        odds_ratios: whether to give those in place of the slopes.

    >>> import jaxordinal as jo
    >>> jo.table(jo.fit("rating ~ temp", jo.datasets.wine()), odds_ratios=True).loc["temp[T.warm]", "(1)"]
    '9.84 (3.60, 26.90)'
    """
    check_count("digits", digits)
    names = [f"({number + 1})" for number in range(len(fits))] if names is None else list(names)
    if not fits or len(set(names)) != len(fits) or len(names) != len(fits):
        raise DataError(f"table needs one or more fits, and a different name for each. It got {len(fits)} and {names}.")

    def cells(estimates: pd.DataFrame) -> dict[str, str]:
        def number(value: float) -> str:
            is_lost = 0 < abs(value) < 10.0**-digits / 2
            return "-" if np.isnan(value) else f"{value:.1e}" if is_lost or abs(value) >= 1e6 else f"{value:.{digits}f}"

        texts = ([*map(number, row)] for row in estimates.to_numpy())
        return {
            name: a if b == c == "-" else f"{a} ({b}, {c})"
            for name, (a, b, c) in zip(estimates.index, texts, strict=True)
        }

    slopes, deviations, facts = [], [], list[dict[str, str]]()
    kinds = [f"{options.family} {options.link}" for options in (record_of(fit).schema.options for fit in fits)]
    for fit in fits:
        record = record_of(fit)
        plain = default_estimates(record, level)[["estimate", "lower", "upper"]].iloc[len(record.schema.cutpoints) :]
        slopes.append(cells(fit.odds_ratios(level=level) if odds_ratios else plain))
        parts = fit.variance_components(level)
        deviations.append(
            cells(
                parts.iloc[:, 2:].set_axis(parts.term.str[:-1] + " | " + parts.group + ")") if len(parts) else plain[:0]
            )
        )
        facts.append({"Model": kinds[len(facts)]} if len(set(kinds)) > 1 else {})
        facts[-1] |= {"Observations": f"{fit.n_obs:,.10g}", "Log-likelihood": f"{fit.loglik:.{digits}f}"}
        facts[-1] |= {} if record.schema.penalised or record.optimum.weighted else {"AIC": f"{fit.aic:.{digits}f}"}
    whole = pd.concat([pd.DataFrame(section, names, dtype=object).T for section in (slopes, deviations, facts)])
    return whole.fillna("").set_axis(short_names(whole.index, *(record_of(fit).schema for fit in fits)))
