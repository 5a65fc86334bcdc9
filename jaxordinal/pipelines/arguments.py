"""The checks that `estimate` can make before it traces anything, and its arguments in the model's order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxordinal.errors import DataError, check_choice, check_count
from jaxordinal.kernels.arrays import as_array, check_parameters, check_shape
from jaxordinal.model.model import MAX_DENSE_PARAMETERS, Model
from jaxordinal.model.penalties import ElasticNet, Ridge, StatedPenalty
from jaxordinal.model.scaling import Parameters
from jaxordinal.model.shrinkage import EXEMPT, Shrinkage
from jaxordinal.runtime.control import is_traced
from jaxordinal.validity.domains import Box, Points, check_bounds

_MOST_CROSSED_CELLS = 2**24  # Each derivative holds several such tables, and one for each parameter.
_START_VARIANCE = 0.25


def plain_marks(marks: Mapping[Any, Any]) -> dict[Any, Any]:
    """A mapping such as `nonparallel` without the keys that it marks as False, and with lists for any arrays."""
    plain = {key: mark.tolist() if hasattr(mark, "tolist") else mark for key, mark in marks.items()}
    chosen = {key: mark for key, mark in plain.items() if mark is not False}
    return {key: list(mark) if isinstance(mark, tuple | range) else mark for key, mark in chosen.items()}


def picked_columns(option: str, given: Any, n_columns: int) -> tuple[int, ...]:
    """From indices, a mask, a truth value, or the keys of a mapping that it does not mark as False."""
    chosen = np.asarray(list(plain_marks(given)) if isinstance(given, Mapping) else given)
    try:
        return tuple(np.unique(np.arange(n_columns)[chosen]).tolist()) if chosen.size else ()
    except IndexError as error:
        raise DataError(f"{option}={given!r} does not pick from the {n_columns} columns of x.") from error


def trends_in(nonparallel: Any, varying: tuple[int, ...], n_columns: int) -> dict[int, Any]:
    """Any scores, by their column's position among the cutpoint-specific ones."""
    marks = plain_marks(nonparallel).items() if isinstance(nonparallel, Mapping) else ()
    return {varying.index(at % n_columns): mark for at, mark in marks if mark is not True}


def checked_shrinkage(penalty: Any, widths: Sequence[int], order: Sequence[int], errors: str | None) -> Shrinkage:
    """`widths` are those of the blocks of x, and `order` that of its columns in the model."""
    if not isinstance(penalty, StatedPenalty | None):
        raise DataError(f"penalty must be a jo.Ridge, a jo.ElasticNet or jo.Firth(), not a {type(penalty).__name__}.")
    if any(np.ndim(strength) for strength in jax.tree.leaves(penalty)):
        raise DataError("A penalty holds one number for all slopes. Use jax.vmap for a batch of penalties.")
    if penalty is None:
        return Shrinkage()
    if isinstance(penalty, ElasticNet):
        if not any(map(is_traced, jax.tree.leaves(penalty))):
            penalty.checked()
        if errors:
            raise DataError(
                "jo.ElasticNet leaves no valid errors, as the same data choose the slopes. Leave errors out."
            )
        if penalty.grouped and len(widths) == 1:
            raise DataError("With grouped=True each block of x is a term, so pass x as a tuple of blocks.")
    elif errors == "sandwich" and not isinstance(penalty, Ridge):
        raise DataError("Firth's penalty is the information of independent rows, so it has no sandwich.")
    terms = np.repeat(np.arange(len(widths)), widths)
    terms[list(picked_columns("exempt", penalty.exempt or (), len(order)))] = EXEMPT
    # A number's value must not decide the program, or a loop over strengths would compile again at 0.
    return replace(penalty.on(terms[list(order)].tolist()), selects=isinstance(penalty, ElasticNet))


def check_errors(model: Model, errors: bool, covariance: str, clusters: Any, num_clusters: Any) -> None:
    if covariance == "jackknife":
        raise DataError("The jackknife needs jo.fit(cluster=). estimate has covariance='sandwich'.")
    check_choice("covariance", covariance, ("model", "sandwich"))
    if clusters is not None:
        check_count("num_clusters", num_clusters, 2)
    elif num_clusters is not None:
        raise DataError("num_clusters counts the codes of clusters=, so it needs those.")
    if clusters is not None and covariance == "model":
        raise DataError("The model's own errors ignore clusters. Pass errors=True and covariance='sandwich'.")
    if covariance != "model" and not errors:
        raise DataError(f"covariance={covariance!r} chooses the kind of errors, so it needs errors=True.")
    if errors and model.size > MAX_DENSE_PARAMETERS:
        raise DataError(
            f"errors=True gives the whole covariance, which can have {MAX_DENSE_PARAMETERS:,} parameters and not "
            f"{model.size:,}. jo.fit has errors for any number of levels."
        )


def check_factors(model: Model, num_groups: Sequence[int]) -> None:
    """The factors are in the model's order, which has the largest first."""
    if len(num_groups) < 2:
        return
    if model.nodes > 1:
        raise DataError("With several factors, estimate has only Laplace's approximation. jo.fit has quadrature.")
    largest, *others = (count * sum(sizes) for count, sizes in zip(num_groups, model.random, strict=True))
    if max(largest, sum(others)) * sum(others) > _MOST_CROSSED_CELLS:
        raise DataError(
            f"estimate holds a table of the largest factor's {largest:,} effects by the others' {sum(others):,}, "
            f"which can have {_MOST_CROSSED_CELLS:,} cells. jo.fit has no such limit."
        )


def checked_domain(valid_on: Any, model: Model) -> Box | Points | None:
    """None if nothing can cross."""
    if valid_on is None:
        return None
    if not isinstance(valid_on, Box | Points):
        raise DataError(f"valid_on must be a jo.Box or jo.Points, not a {type(valid_on).__name__}.")
    if not model.family.can_cross:
        raise DataError(f"The {model.family.name} family gives valid probabilities everywhere. Leave valid_on out.")
    width = model.varying + model.shared
    if isinstance(valid_on, Points):
        points = as_array(valid_on.x, "Points")
        check_shape(points, (None, width), "Points must have shape (n, p), one column for each column of x")
        return Points(points) if model.can_cross else None
    if not any(map(is_traced, jax.tree.leaves(valid_on))):
        check_bounds(valid_on)
    bounds = [jnp.asarray(bound, None if is_traced(bound) else float) for bound in (valid_on.lower, valid_on.upper)]
    for bound in bounds:
        check_shape(bound, (width,) if bound.ndim else (), "a Box needs one bound for each column of x")
    return Box(*bounds) if model.can_cross else None


def checked_start(start: Any, model: Model, factors: Sequence[int]) -> Parameters | None:
    """Its slopes are all in `varying`, in the user's order. `factors` are the model's among the user's."""
    if start is None:
        return None
    if hasattr(start, "thresholds") and hasattr(start, "slopes"):
        thresholds, slopes = start.thresholds, start.slopes
    elif isinstance(start, tuple | list) and len(start) == 2:
        thresholds, slopes = start
    else:
        raise DataError(f"start must be an Estimate or a pair (thresholds, slopes), not a {type(start).__name__}.")
    thresholds, slopes = as_array(thresholds), as_array(slopes)
    check_parameters(thresholds, slopes)
    check_shape(thresholds, (model.cutpoints,), "start must have num_categories - 1 thresholds")
    check_shape(slopes, (model.varying + model.shared, ...), "start must have slopes for each column of x")
    scale, random = getattr(start, "scale", None), getattr(start, "random_cov", None)
    scale = as_array(np.zeros(model.scale) if scale is None or not model.scale else scale)
    check_shape(scale, (model.scale,), "start must have a slope for each column of scale")
    matrices = [_START_VARIANCE * np.eye(sum(sizes)) for sizes in model.random]
    if random is not None and model.random:
        random = random if isinstance(random, tuple | list) else [random]
        if len(random) != len(factors) or [np.shape(random[at]) for at in factors] != [m.shape for m in matrices]:
            raise DataError("start must have a random_cov (d, d) for each grouping factor, or none.")
        matrices = [random[at] for at in factors]
    return Parameters(thresholds, slopes, slopes[:0], scale, tuple(map(as_array, matrices)))
