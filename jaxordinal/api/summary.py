"""`Fit.summary`: the model, its estimates and its diagnoses, for a terminal or a notebook."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd

from jaxordinal.api import tables
from jaxordinal.api.labels import short_names
from jaxordinal.api.likelihood import default_estimates
from jaxordinal.api.notes import notes
from jaxordinal.api.record import Record, Schema
from jaxordinal.errors import DataError
from jaxordinal.frames.plan import trends_of
from jaxordinal.frames.ranges import KINDS
from jaxordinal.frames.survey import Survey
from jaxordinal.frames.tables.labels import label
from jaxordinal.inference.hypotheses import Hypothesis, wald_test
from jaxordinal.kernels.families import FAMILIES

_WIDTH = 88
_LONGEST_LIST = 20
_MOST_TESTED = 500  # Slopes. The overall test costs their cube.


@dataclass(frozen=True, repr=False)
class Summary:
    """A report. Its tables hold formatted text; the numbers are on the `Fit`."""

    title: str
    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]
    notes: list[str]

    def __repr__(self) -> str:
        indent = max(map(len, self.facts)) + 2
        facts = [_wrapped(value, f"{name}:".ljust(indent)) for name, value in self.facts.items()]
        sections = [
            "\n".join([self.title, *facts]),
            *(f"{name}\n{table.to_string()}" for name, table in self.tables.items()),
        ]
        if self.notes:
            sections.append("\n".join(["Notes", *(_wrapped(note, "- ") for note in self.notes)]))
        return "\n\n".join(sections)

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        facts = "".join(f"<tr>{cell('th', escape(k))}{cell('td', escape(v))}</tr>" for k, v in self.facts.items())
        sections = "".join(f"<h4>{escape(name)}</h4>{table.to_html(border=0)}" for name, table in self.tables.items())
        remarks = "".join(f"<li>{escape(note)}</li>" for note in self.notes)
        # The classes keep MathJax from reading a pair of dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><h3>{escape(self.title)}</h3>'
            f"<table>{facts}</table>{sections}<ul>{remarks}</ul></div>"
        )


def summarize(record: Record, criteria: Mapping[str, float], level: float) -> Summary:
    schema, n_cuts = record.schema, len(record.schema.cutpoints)
    coefficients, selects = default_estimates(record, level), schema.shrinkage.selects
    headings = {"p_value": "p", "lower": f"{50 * (1 - level):.3g}%", "upper": f"{50 * (1 + level):.4g}%"}
    if np.isinf(coefficients.df.dropna()).all():
        coefficients = coefficients.drop(columns="df")
    thresholds = coefficients.iloc[:n_cuts].drop(columns=["z", "p_value"], errors="ignore")
    slopes = coefficients.iloc[n_cuts:]
    if selects:
        thresholds, slopes = thresholds[["estimate"]], slopes.loc[slopes.estimate != 0, ["estimate"]]
    sections = {}
    if schema.blueprint.factors:
        sections["Random effects"] = (
            tables.variance_components(record, level).set_index(["group", "term"]).rename_axis([None, None])
        )
    if len(slopes):
        sections["Slopes"] = slopes.set_axis(short_names(slopes.index, schema))
    if n_cuts <= _LONGEST_LIST:
        sections["Thresholds"] = thresholds
    else:
        sections[f"Thresholds (9 of {n_cuts:,})"] = thresholds.iloc[np.linspace(0, n_cuts - 1, 9).astype(int)]
    formatted = {name: table.apply(_format_column).rename(columns=headings) for name, table in sections.items()}
    link = "" if FAMILIES[schema.options.family].logit_only else f" {schema.options.link}"
    title = f"{schema.options.family.capitalize()}{link}{' mixed' if schema.blueprint.factors else ''} model"
    return Summary(title, _facts(record, criteria), formatted, notes(record))


def _facts(record: Record, criteria: Mapping[str, float]) -> dict[str, str]:
    schema, optimum = record.schema, record.optimum
    options, response = schema.options, schema.blueprint.response
    censoring, weights = response.censoring, options.weight_column
    levels = [
        label(level) if censoring else f"{label(level)} ({count:,.10g})"
        for level, count in zip(response.levels.tolist(), response.counts, strict=True)
    ]
    if len(levels) > _LONGEST_LIST:
        levels = [*levels[:3], f"{len(levels) - 6:,} more", *levels[-3:]]
    weighted = (
        f", with {'sampling ' * optimum.weighted}weights {weights!r} summing to {response.counts.sum():,.10g}"
        if weights
        else ""
    )
    kinds = zip(KINDS, censoring.counts, strict=True) if censoring else ()
    method = (
        "Laplace approximation" if optimum.nodes == 1 else f"adaptive Gauss-Hermite quadrature, {optimum.nodes} nodes"
    )
    if optimum.probes:
        method += f"; iterative solver, {optimum.probes:,} probes"
    error = f" +- {optimum.loglik_error:.2g}" if optimum.probes else ""
    loglik = f"{'pseudo-' if optimum.weighted else ''}log-likelihood {optimum.loglik:.3f}{error}"
    measures = [loglik, f"{record.n_params:,} parameters"]
    facts = {
        "Formula": options.formula,
        "Equation": _equation(schema),
        "Offset": options.offset or "",
        "Thresholds": schema.options.thresholds if schema.options.thresholds != "flexible" else "",
        "Slopes by cutpoint": "; ".join(f"{term}: {scores}" for term, scores in trends_of(options).items()),
        "Responses": ", ".join(f"{count:,.10g} {kind}" for kind, count in kinds if count),
        "Levels" if censoring else "Levels (counts)": (" < " if FAMILIES[schema.options.family].ordered else ", ").join(
            levels
        ),
        "Rows": f"{record.tally.used:,}{weighted}",
        "Groups": ", ".join(f"{factor.name} ({len(factor.keys):,})" for factor in schema.blueprint.factors),
        "Absorbed": _absorbed(record),
        "Errors": _errors(record),
        "Integration": method if schema.blueprint.factors else "",
        "Fit": ", ".join([*measures, *(f"{name} {value:.2f}" for name, value in criteria.items())]),
        "Overall": _overall_test(record),
        "Pseudo-R2": _pseudo_r2(record),
        "Converged": f"in {optimum.passes} passes over the data, to a Newton decrement of {abs(optimum.decrement):.0e}",
    }
    return {name: value for name, value in facts.items() if value}


def _overall_test(record: Record) -> str:
    """Nothing, where the fit's errors cannot support it."""
    schema, optimum = record.schema, record.optimum
    slopes = schema.reported[len(schema.cutpoints) :]
    if not 0 < len(slopes) <= _MOST_TESTED or schema.penalised or np.isnan(optimum.model_covariance.root[slopes]).any():
        return ""
    try:
        test = wald_test(optimum, Hypothesis(1.0 * (slopes[:, None] == np.arange(len(schema.flat_names)))), quiet=True)
    except DataError:
        return ""
    p_value = "p < 0.0001" if test.p_value < 1e-4 else f"p = {test.p_value:.4f}"
    return "" if np.isnan(test.p_value) else f"Wald test of all slopes {test.statistic:.2f} on {test.df} df, {p_value}"


def _pseudo_r2(record: Record) -> str:
    """Against the model that gives every row the levels' shares."""
    response, loglik = record.schema.blueprint.response, record.optimum.loglik
    if response.censoring or len(record.schema.flat_names) == len(record.schema.cutpoints):
        return ""
    counts = response.counts[response.seen]
    null, total = counts @ np.log(counts / counts.sum()), counts.sum()
    nagelkerke = np.expm1(2 * (null - loglik) / total) / np.expm1(2 * null / total)
    return f"McFadden {1 - loglik / null:z.3f}, Nagelkerke {nagelkerke:z.3f}"


def _absorbed(record: Record) -> str:
    if (absorbed := record.schema.blueprint.absorbed) is None:
        return ""
    parts = []
    for name, limits in zip(absorbed.levels, absorbed.limits, strict=True):
        finite = int((limits == 0).sum())
        others = f"; {len(limits) - finite:,} more have no finite effect" if finite < len(limits) else ""
        parts.append(f"{name} ({finite:,} levels, {record.n_obs / finite:,.1f} rows a level{others})")
    return ", ".join(parts)


def _errors(record: Record) -> str:
    optimum, options = record.optimum, record.schema.options
    if optimum.errors == "model":
        return ""
    count, survey = f"{optimum.clusters:,.10g}", options.survey or Survey()
    if optimum.errors == "replicates":
        return f"survey, from {count} replicate weights"
    if optimum.errors == "survey":
        units = f"units of {survey.psu!r}" if survey.psu else "rows"
        strata = f" in the strata of {survey.strata!r}" if survey.strata else ""
        correction = ", with a finite-population correction" if survey.fpc else ""
        return f"survey, linearised over {count} {units}{strata}{correction}"
    name = options.cluster
    units = f"clusters of {name!r}" if name else "groups" if record.schema.blueprint.factors else "observations"
    return f"{optimum.errors} over {count} {units}; intervals and p-values allow for their number"


def _equation(schema: Schema) -> str:
    blueprint = schema.blueprint
    parts = {"alpha_j": True, "x'beta_j" if blueprint.varying.names else "x'beta": blueprint.terms}
    predictor = " - ".join(
        part
        for part, used in (
            parts | {"z'b": blueprint.factors, "absorbed": blueprint.absorbed, "offset": blueprint.offset}
        ).items()
        if used
    )
    predictor = f"({predictor}) / exp(s'gamma)" if blueprint.scale.names else predictor
    effects = ", b ~ N(0, G)" if blueprint.factors else ""
    return f"{FAMILIES[schema.options.family].equation.format(link=schema.options.link)} = {predictor}{effects}"


def _format_column(column: pd.Series) -> pd.Series:
    def text(value: float) -> str:
        if np.isnan(value):
            return "-"
        if column.name == "p_value":
            return "<0.0001" if value < 1e-4 else f"{value:.4f}"
        if column.name == "df":
            return f"{value:.1f}" if value < 1000 else ">999"
        if column.name == "z":
            return f"{value:z.2f}"
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.2e}"

    return column.map(text)


def _wrapped(text: str, lead: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False)
