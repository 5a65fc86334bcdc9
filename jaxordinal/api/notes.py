"""What a reader of a summary must know beyond its tables."""

from collections.abc import Iterator

import numpy as np

from jaxordinal.api.record import Record
from jaxordinal.errors import listing
from jaxordinal.kernels.families import FAMILIES
from jaxordinal.kernels.links import LINKS

_SPARSE = 5  # observations in a level


def notes(record: Record) -> list[str]:
    return [*_reading(record), *_rows(record), *_random_effects(record), *_validity(record), *_missing_errors(record)]


def _reading(record: Record) -> Iterator[str]:
    model, family = record.model, FAMILIES[record.model.family]
    if model.blueprint.terms:
        direction = "moves mass to higher levels" if family.ordered else "favours its level over the first"
        conditional = " Slopes are conditional on the group." if model.blueprint.factors else ""
        yield f"A positive slope {direction}. Intervals and p-values are Wald's.{conditional}"
    if model.penalised:
        yield (
            f"Penalised by {model.penalty}. The log-likelihood leaves the penalty out. Errors come from the "
            "penalised information, and ignore the bias of shrinkage."
        )


def _rows(record: Record) -> Iterator[str]:
    tally, response = record.tally, record.model.blueprint.response
    reasons = {"with missing values": tally.incomplete, "of weight 0": tally.zero_weight, "empty": tally.empty}
    if any(reasons.values()):
        yield f"Rows dropped: {', '.join(f'{count:,} {reason}' for reason, count in reasons.items() if count)}."
    if not response.seen.all():
        unseen = listing(response.levels[~response.seen].tolist())
        yield f"Levels never observed: {unseen}. They are left out of the model, and predicted with probability 0."
    sparse = response.seen & (response.counts < _SPARSE)
    if sparse.any():
        yield (
            f"Sparse levels, with fewer than {_SPARSE} observations: {listing(response.levels[sparse].tolist())}. "
            "The thresholds beside them are poorly determined."
        )


def _random_effects(record: Record) -> Iterator[str]:
    model, optimum = record.model, record.optimum
    factors = model.blueprint.factors
    for factor, matrix, effects in zip(factors, optimum.parameters.random, optimum.effects, strict=True):
        if effects.singular:
            zero = [effect for effect, variance in zip(factor.effects, np.diag(matrix), strict=True) if variance == 0]
            cause = f"the variance of {listing(zero)} is 0" if zero else "its effects are perfectly correlated"
            yield (
                f"Singular fit: {factor.name!r} is on the boundary, as {cause}. The other errors still hold; "
                "a simpler random term fits as well."
            )
    intercepts_only = all(factor.effects == ["Intercept"] for factor in factors)
    if factors and intercepts_only and model.family == "cumulative" and not model.blueprint.scale.names:
        variances = [float(matrix[0, 0]) for matrix in optimum.parameters.random]
        total = sum(variances) + LINKS[model.link].variance
        shares = ", ".join(f"{f.name} {variance / total:.3f}" for f, variance in zip(factors, variances, strict=True))
        yield f"Latent intraclass correlation (each factor's share of the latent variance): {shares}."
    if factors and model.quadrature == "auto":
        if optimum.nodes > 1:
            yield "Quadrature was used because it moved an estimate by over a quarter of its error from Laplace's."
        elif len(factors) == 1 and len(factors[0].effects) <= 3:
            yield "Quadrature would move no estimate by a quarter of its error, so Laplace's was kept."
        else:
            yield "Quadrature cannot check this model. Laplace's method understates variances when groups are tiny."


def _validity(record: Record) -> Iterator[str]:
    model, optimum = record.model, record.optimum
    if not model.can_cross:
        return
    scope = "" if model.valid_on is None else " and on the domain of valid_on"
    yield f"The probabilities are valid at every observed row{scope}. jo.check_validity answers for any other domain."
    places = "at an observed row", "on the domain of valid_on"
    for region, pair in sorted(optimum.active):
        yield (
            f"Active constraint: {model.cutpoints[pair + 1]} touches {model.cutpoints[pair]} {places[region]}, "
            f"where level {model.level_between(pair)} has probability 0."
        )
    if optimum.active:
        yield "With an active constraint the errors are approximate: they are those of the unconstrained information."


def _missing_errors(record: Record) -> Iterator[str]:
    unknown = np.flatnonzero(np.isnan(record.optimum.covariance.variances()))
    if unknown.size:
        cause = "the constraints determine them" if record.optimum.active else "they lie in a wide gap between the rows"
        yield f"No standard error exists for {listing(record.model.flat_names[at] for at in unknown)}: {cause}."
