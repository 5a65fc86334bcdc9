"""A failed fit in the user's words: the symptom, its likely cause, and what to change."""

from jaxordinal.api.record import Schema
from jaxordinal.errors import ConvergenceError, DataError, OrdinalError, SeparationError, listing
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.frames.groups import GroupFactor
from jaxordinal.frames.tables.selection import Tally

_RIDGE = "penalty=jo.Ridge(1.0)"


def explain(failure: FitFailure, schema: Schema, tally: Tally) -> OrdinalError:
    if failure.status in (Status.DEGENERATE_GROUPS, Status.CONFOUNDED, Status.RUNAWAY, Status.UNSETTLED):
        return _of_random_effects(failure, schema.blueprint.factors[failure.culprits[0]], tally)
    if failure.status is Status.UNSOLVED:
        return ConvergenceError(
            f"The crossed factors have too many effects for the exact solver, and the iterative one failed: "
            f"{failure.detail}. That happens when they are nearly nested and a variance is huge, or the data barely "
            "tell two variances apart. Remove a random term, or fit fewer groups."
        )
    if failure.status is Status.OVERFLOWING:
        return DataError(
            f"Thresholds and slopes are stated where the scale terms are 0, and there they are exp({failure.detail}) "
            "times their size in the data, which no float holds. Centre the scale terms: scale='center(year)'."
        )
    by_column = failure.status in (Status.COLLINEAR, Status.SEPARATED)
    known = schema.blueprint.column_names if by_column else schema.flat_names
    names = list(dict.fromkeys(known[at] for at in failure.culprits))
    if failure.status is Status.COLLINEAR:
        return DataError(_collinear(names, failure.culprits[-1], schema, tally))
    if failure.status is Status.SEPARATED:
        specific = set(names) & set(schema.blueprint.varying.column_names) and schema.options.family != "multinomial"
        sharing = "make their slopes shared, " if specific else ""
        if set(names) & set(schema.blueprint.scale.column_names):
            sharing += "remove them from scale too, "
        has_firth = not (
            schema.can_cross or schema.blueprint.scale.names or schema.blueprint.factors or schema.penalised
        )
        has_firth &= not (schema.options.absorb or schema.blueprint.response.censoring or schema.options.cluster)
        has_firth &= not (schema.options.robust or schema.options.survey)
        remedy = (
            f"penalty=jo.Firth() gives a finite fit with its intervals, or use {_RIDGE}"
            if has_firth
            else f"{_RIDGE} gives a finite fit"
        )
        remedy = (
            "The penalty would give a finite fit if they were not exempt" if schema.shrinkage.bounds_slopes else remedy
        )
        return SeparationError(
            f"The levels of {schema.blueprint.response.name!r} are separated by {listing(names)}: the likelihood keeps "
            f"rising as those slopes grow, so they have no finite estimate. {remedy}; or "
            f"{sharing}merge sparse levels, or remove the columns.",
            failure.supremum,
        )
    if failure.status is Status.UNIDENTIFIED and schema.options.absorb:
        return _of_absorbed(names, schema)
    if failure.status is Status.UNIDENTIFIED:
        return DataError(
            f"The data cannot tell these parameters apart, so they are not identified: {listing(names, 12)}. "
            "Remove a term from the formula, nonparallel, scale or the random effects."
        )
    moving = f" Still moving: {listing(names)}." if names else ""
    if schema.options.absorb:
        return ConvergenceError(
            f"The fit did not converge: {failure.detail}.{moving} With few rows a level, the absorbed effects and the "
            "slopes can together separate the responses. Use a random effect in place of absorb=."
        )
    if any(name.startswith("scale:") for name in names):
        return ConvergenceError(
            f"The fit did not converge: {failure.detail}.{moving} A scale runs off to 0 or infinity where some rows "
            "hold only one level, or only the two ends. Remove that term from scale."
        )
    return ConvergenceError(
        f"The fit did not converge: {failure.detail}.{moving} If an estimate is running off to infinity, simplify "
        f"the model or pass {_RIDGE}; otherwise raise max_steps."
    )


def _of_absorbed(names: list[str], schema: Schema) -> OrdinalError:
    factors, slopes = listing(schema.options.absorb), [name for name in names if name not in schema.cutpoints]
    if not slopes:
        return SeparationError(
            f"The effects of {factors} separate the responses, as when no level has some both below and above a middle "
            "one, so they and the thresholds have no finite estimates. Merge levels of the response, or use a random "
            "effect."
        )
    return DataError(
        f"The absorbed effects of {factors} can stand in for {listing(slopes, 12)}, so that is not identified. If it "
        "is constant within their levels, or all but, remove it or use a random effect. If it separates the "
        f"responses within them, {_RIDGE} gives a finite fit."
    )


def _of_random_effects(failure: FitFailure, factor: GroupFactor, tally: Tally) -> OrdinalError:
    group = factor.name
    if failure.status is Status.DEGENERATE_GROUPS:
        if len(factor.keys) < 2:
            return DataError(f"The grouping factor {group!r} has one level, so its variance is not identified.")
        cause = "has one row" if len(factor.keys) == tally.used else "has only one level of the response"
        return DataError(
            f"Every group of {group!r} {cause}, so the variance of its random intercept is not identified. "
            "Remove that random term."
        )
    if failure.status is Status.CONFOUNDED:
        return DataError(
            f"The random effects of {group!r} can give each row of a group a value of its own, so they cannot be told "
            "from the noise, and no slope is identified. Remove a random slope, or use more rows in each group."
        )
    if failure.status is Status.RUNAWAY:
        return ConvergenceError(
            f"The likelihood keeps rising as the variance of {group!r} grows to dwarf the noise, so neither it "
            "nor the slopes can be estimated. That happens when no group's responses contradict the model's order. "
            f"Use cluster={group!r} in place of the random term, for slopes averaged over the population."
        )
    return ConvergenceError(
        f"{failure.detail}, which happens when the groups of {group!r} are tiny and a variance is huge. "
        "Simplify the random terms, or choose quadrature= yourself and compare the fits."
    )


def _collinear(names: list[str], position: int, schema: Schema, tally: Tally) -> str:
    *partners, last = names
    if (
        partners
        and len({name.rpartition("[")[0] for name in names}) == 1
        and last.startswith(("cr(", "cs(", "cc(", "bs("))
    ):
        return (
            f"The columns of {last.rpartition('[')[0]} add up to a constant, which the thresholds already are. Give "
            "cr() or cc() constraints='center', and leave include_intercept out of bs()."
        )
    n_slopes = len(schema.blueprint.varying.column_names) + len(schema.blueprint.shared.column_names)
    cause = f"is a linear combination of {listing(partners)}" if partners else "is constant"
    crowded = f" There are {n_slopes} columns for only {tally.used} rows." if n_slopes >= tally.used else ""
    remedy = f", or pass {_RIDGE}" if position < n_slopes and not schema.shrinkage.bounds_slopes else ""
    if last.startswith("scale:") and "[T." in last:
        remedy = ", or choose reference levels whose cell has rows, as with C(x, Treatment('level'))"
    return f"Column {last!r} {cause}, so its slope is not identified.{crowded} Remove it{remedy}."
