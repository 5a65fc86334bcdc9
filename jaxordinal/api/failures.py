"""A failed fit in the user's words: the symptom, its likely cause, and what to change."""

from jaxordinal.api.record import Model
from jaxordinal.errors import ConvergenceError, DataError, OrdinalError, SeparationError, listing
from jaxordinal.estimation.problem import FitFailure
from jaxordinal.frames.selection import Tally

_RIDGE = "penalty=jo.Ridge(1.0)"


def explain(failure: FitFailure, model: Model, tally: Tally) -> OrdinalError:
    by_column = failure.kind in ("collinear", "separated")
    known = model.blueprint.column_names if by_column else model.flat_names
    names = list(dict.fromkeys(known[at] for at in failure.culprits))
    if failure.kind == "collinear":
        return DataError(_collinear(names, failure.culprits[-1], model, tally))
    if failure.kind == "separated":
        specific = set(names) & set(model.blueprint.varying.column_names) and model.family != "multinomial"
        sharing = "make their slopes shared, " if specific else ""
        sharing += "remove them from scale too, " * bool(set(names) & set(model.blueprint.scale.column_names))
        return SeparationError(
            f"The levels of {model.blueprint.response.name!r} are separated by {listing(names)}: the likelihood keeps "
            f"rising as those slopes grow, so they have no finite estimate. {_RIDGE} gives a finite fit; or "
            f"{sharing}merge sparse levels, or remove the columns."
        )
    if failure.kind == "unidentified":
        return DataError(
            f"The data cannot tell these parameters apart, so they are not identified: {listing(names, 12)}. "
            "Remove a term from the formula, nonparallel, scale or the random effects."
        )
    moving = f" Still moving: {listing(names)}." if names else ""
    if any(name.startswith("scale:") for name in names):
        return ConvergenceError(
            f"The fit did not converge: {failure.detail}.{moving} A scale runs off to 0 or infinity where some rows "
            "hold only one level, or only the two ends. Remove that term from scale."
        )
    return ConvergenceError(
        f"The fit did not converge: {failure.detail}.{moving} If an estimate is running off to infinity, simplify "
        f"the model or pass {_RIDGE}; otherwise raise max_steps."
    )


def _collinear(names: list[str], position: int, model: Model, tally: Tally) -> str:
    *partners, last = names
    n_slopes = len(model.blueprint.varying.column_names) + len(model.blueprint.shared.column_names)
    cause = f"is a linear combination of {listing(partners)}" if partners else "is constant"
    crowded = f" There are {n_slopes} columns for only {tally.used} rows." if n_slopes >= tally.used else ""
    remedy = f", or pass {_RIDGE}" if position < n_slopes else ""
    return f"Column {last!r} {cause}, so its slope is not identified.{crowded} Remove it{remedy}."
