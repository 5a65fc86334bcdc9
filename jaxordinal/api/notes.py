"""What a reader of a summary must know beyond its tables."""

from collections.abc import Iterator, Mapping
from itertools import compress, islice
from typing import Any

import numpy as np

from jaxordinal.api.record import Record
from jaxordinal.api.validity_report import why_unproven
from jaxordinal.errors import listing
from jaxordinal.frames.aliasing import empty_cells
from jaxordinal.frames.domains.extents import describe_point, read_extents
from jaxordinal.frames.domains.safe_ranges import Gaps
from jaxordinal.inference.freedom import Even
from jaxordinal.kernels.families import FAMILIES
from jaxordinal.kernels.links import LINKS
from jaxordinal.model.model import MOST_INTEGRATED_EFFECTS

_SPARSE = 5  # A level with fewer observations gets a note.
_MOST_CELLS = 6
_FEW_ROWS = 100  # For each absorbed effect. The slopes' bias is then about 1%.
_SMALL_GROUPS = 20  # Rows.


def notes(record: Record) -> list[str]:
    return [
        *_reading(record),
        *_sampling(record),
        *_rows(record),
        *_censoring(record),
        *_aliases(record),
        *_absorbed(record),
        *_random_effects(record),
        *_validity(record),
        *_missing_errors(record),
    ]


def _reading(record: Record) -> Iterator[str]:
    schema, family = record.schema, FAMILIES[record.schema.options.family]
    if schema.blueprint.terms:
        direction = "moves mass to higher levels" if family.ordered else "favours its level over the first"
        conditional = " Slopes are conditional on the group." if schema.blueprint.factors else ""
        method = "" if schema.by_firth or schema.shrinkage.selects else " Intervals and p-values are Wald's."
        yield f"A positive slope {direction}.{method}{conditional}"
    if record.optimum.scale_means.any() and not schema.shrinkage.selects:
        yield (
            "Estimates and errors are stated where the scale terms are 0. z and p are taken where they are at their "
            "means, so no origin changes them, and the intervals agree with them."
        )
    if schema.by_firth:
        yield (
            "Penalised by Firth's method. The slopes' intervals and p-values come from the profile of the penalised "
            "likelihood, and se from the expected information. The log-likelihood leaves the penalty out."
        )
    elif schema.shrinkage.selects:
        slopes = record.optimum.parameters.flat()[len(schema.cutpoints) :]
        yield (
            f"Penalised by {schema.options.penalty}. {np.count_nonzero(slopes == 0):,} of {len(slopes):,} slopes are "
            "0, and are not shown. The same data chose the others, so no error or p-value would be valid. The "
            "log-likelihood leaves the penalty out."
        )
    elif schema.penalised:
        yield (
            f"Penalised by {schema.options.penalty}. The log-likelihood leaves the penalty out. Errors come from the "
            "penalised information, and ignore the bias of shrinkage."
        )


def _sampling(record: Record) -> Iterator[str]:
    options, freedom = record.schema.options, record.optimum.covariance.freedom
    if record.optimum.weighted and options.survey is None and record.robust:
        yield (
            f"The weights {options.weights!r} are not whole numbers, so they have the errors of sampling weights. "
            "For frequencies, pass covariance='model'; for strata, a jo.Survey."
        )
    if not isinstance(freedom, Even):
        bias = "the jackknife's excess" if record.robust else "the variances' bias in few groups"
        yield f"Intervals and p-values use each estimate's own degrees of freedom, df, and correct se for {bias}."


def _censoring(record: Record) -> Iterator[str]:
    if (censoring := record.schema.blueprint.response.censoring) is None:
        return
    yield (
        "A range includes both its ends. Where one end is infinite, the response lies strictly beyond the other: "
        "(3, inf) is over 3, and '3 or more' is 3 to the top level."
    )
    if censoring.merged:
        yield f"Values with no estimated mass are merged with a neighbour, which took {censoring.merged:,} thresholds."


def _rows(record: Record) -> Iterator[str]:
    tally, response = record.tally, record.schema.blueprint.response
    reasons = {"with missing values": tally.incomplete, "of weight 0": tally.zero_weight, "empty": tally.empty}
    reasons["outside the subset"] = tally.outside
    reasons["with an infinite absorbed effect"] = tally.infinite
    if any(reasons.values()):
        yield f"Rows dropped: {', '.join(f'{count:,} {reason}' for reason, count in reasons.items() if count)}."
    if not response.seen.all():
        unseen = listing(response.levels[~response.seen].tolist())
        which = "with no estimated mass" if response.censoring else "never observed"
        yield f"Levels {which}: {unseen}. They are left out of the model, and predicted with probability 0."
    sparse = response.seen & (response.counts < _SPARSE)
    if sparse.any() and not (record.optimum.weighted or response.censoring):  # Their counts are not of observations.
        yield (
            f"Sparse levels, with fewer than {_SPARSE} observations: {listing(response.levels[sparse].tolist())}. "
            "The thresholds beside them are poorly determined."
        )


def _aliases(record: Record) -> Iterator[str]:
    schema = record.schema
    if schema.blueprint.dependence is None:
        return
    if cells := [f"({describe_point(cell)})" for cell in islice(empty_cells(schema.blueprint), _MOST_CELLS + 1)]:
        more = ", and more" if len(cells) > _MOST_CELLS else ""
        yield f"Empty cells, with no rows: {', '.join(cells[:_MOST_CELLS])}{more}."
    dropped = compress(schema.blueprint.complete.column_names, schema.blueprint.dependence.dropped)
    yield (
        f"Aliased columns, which the others can make in these rows: {listing(dropped)}. Parameters, predictions and "
        "effects that depend on them are NaN, and tests count only what the data can estimate."
    )


def _absorbed(record: Record) -> Iterator[str]:
    if (absorbed := record.schema.blueprint.absorbed) is None:
        return
    yield "The thresholds are those of a level of average effect. fit.absorbed has the effects."
    if (rows := record.n_obs / max(absorbed.n_free, 1)) < _FEW_ROWS:
        largest = max(absorbed.levels, key=lambda name: len(absorbed.levels[name]))
        yield (
            f"With {rows:.1f} rows for each absorbed effect, the slopes are biased away from 0, by roughly "
            f"{1 / max(rows - 1, 1):.0%}, and their intervals ignore that. A random effect, (1 | {largest}), has no "
            "such bias if the effects are unrelated to the predictors."
        )
    if absorbed.n_free < sum(int((limits == 0).sum()) - 1 for limits in absorbed.limits):
        yield (
            "The absorbed factors fall into parts that share no rows, or one is nested in another. Their effects "
            "can be compared, and added, only within a part."
        )


def _random_effects(record: Record) -> Iterator[str]:
    schema, optimum = record.schema, record.optimum
    factors = schema.blueprint.factors
    for factor, matrix, effects in zip(factors, optimum.parameters.random, optimum.effects, strict=True):
        if effects.singular:
            zero = [effect for effect, variance in zip(factor.effects, np.diag(matrix), strict=True) if variance == 0]
            cause = f"the variance of {listing(zero)} is 0, and " if zero else ""
            yield (
                f"Singular fit: {factor.name!r} is on the boundary, as {cause}its covariance has rank "
                f"{_rank(matrix)} of {len(matrix)}. The other errors take that rank as known."
            )
    intercepts_only = all(factor.effects == ["Intercept"] for factor in factors)
    if factors and intercepts_only and schema.options.family == "cumulative" and not schema.blueprint.scale.names:
        variances = [float(matrix[0, 0]) for matrix in optimum.parameters.random]
        total = sum(variances) + LINKS[schema.options.link].variance
        shares = ", ".join(f"{f.name} {variance / total:.3f}" for f, variance in zip(factors, variances, strict=True))
        yield f"Latent intraclass correlation (each factor's share of the latent variance): {shares}."
    if factors and schema.options.quadrature == "auto":
        if optimum.nodes > 1:
            yield "Quadrature was used, because it did not confirm Laplace's approximation."
        elif all(len(factor.effects) <= MOST_INTEGRATED_EFFECTS for factor in factors):
            yield "Quadrature confirmed Laplace's approximation, so that was kept."
        else:
            yield "Quadrature cannot check this model. Laplace's method misjudges variances when groups are tiny."
    if optimum.nodes > 1 and len(factors) > 1 and record.n_obs < _SMALL_GROUPS * len(factors[1].keys):
        yield (
            f"Both {factors[0].name!r} and {factors[1].name!r} have small groups, and quadrature takes them in turn. "
            "If both deviations are large, they and the slopes are still underestimated."
        )
    if optimum.probes:
        yield (
            "The crossed factors were solved iteratively, to within a tenth of each standard error. The "
            "log-likelihood, AIC and BIC have the error shown."
        )


def _rank(covariance: np.ndarray) -> int:
    """Of a singular covariance, judged from its correlations so that the effects' units do not matter."""
    varies = np.diag(covariance) > 0
    deviations = np.sqrt(np.diag(covariance)[varies])
    eigenvalues = np.linalg.eigvalsh(covariance[np.ix_(varies, varies)] / np.outer(deviations, deviations))
    return min(int((eigenvalues > 1e-10).sum()), len(covariance) - 1)


def _validity(record: Record) -> Iterator[str]:
    schema, optimum = record.schema, record.optimum
    if not schema.can_cross:
        return
    doubt, endless = "", list[str]()
    if isinstance(schema.options.valid_on, Mapping) and schema.region is not None:
        domain: Any = schema.region.region
        extents = read_extents(schema.blueprint, schema.options.valid_on)
        endless = [name for name, extent in extents.items() if not np.array_equal(extent, domain.extents[name])]
        if domain.searched or domain.bracketed:
            finding = Gaps.of(schema.blueprint, optimum.parameters, optimum.log_unit).smallest(domain.extents)
            doubt = "" if finding.bound >= 0 else why_unproven(finding)
    scope = "" if schema.options.valid_on is None or doubt else " and on the domain of valid_on"
    yield f"The probabilities are valid at every observed row{scope}. jo.check_validity answers for any other domain."
    if doubt:
        yield f"They are not proven valid on the domain of valid_on: it was {doubt}."
    if endless:
        yield f"valid_on reaches so far in {listing(endless)} that the fit was made valid out to infinity."
    places = "at an observed row", "on the domain of valid_on"
    for region, pair in sorted(optimum.active):
        yield (
            f"Active constraint: {schema.cutpoints[pair + 1]} touches {schema.cutpoints[pair]} {places[region]}, "
            f"where level {schema.level_between(pair)} has probability 0."
        )
    if optimum.active:
        yield "With an active constraint the errors are approximate: they are those of the unconstrained information."


def _missing_errors(record: Record) -> Iterator[str]:
    optimum = record.optimum
    if record.schema.shrinkage.selects:
        return

    def named(mask: np.ndarray) -> str:
        return listing(compress(record.schema.flat_names, mask))

    loose, errors = np.isnan(optimum.model_covariance.variances()), optimum.covariance.errors()
    if loose.any():
        cause = "the constraints determine them" if optimum.active else "they lie in a wide gap between the rows"
        yield f"No standard error exists for {named(loose)}: {cause}."
    if (unsupported := np.isnan(errors.se) & ~loose).any():
        yield (
            f"No standard error exists for {named(unsupported)}: each rests on a single cluster, as when only one is "
            "treated, so the clusters cannot show how much it would vary."
        )
    if (too_few := np.isnan(errors.reference.df) & ~np.isnan(errors.se)).any():
        yield f"No interval exists for {named(too_few)}: the slopes that go by group leave no group to spare."
