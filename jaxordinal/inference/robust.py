"""The covariance that suits how the rows were drawn, where the model's own does not."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution
from jaxordinal.inference.covariance import Covariance, in_user_units, internal_covariance
from jaxordinal.inference.freedom import Even
from jaxordinal.inference.jackknife import jackknife, unsupported_directions
from jaxordinal.inference.replicate_weights import replicate_covariance
from jaxordinal.inference.sandwich import meat, sandwich
from jaxordinal.inference.scores import Scores
from jaxordinal.runtime.control import namespace

_ROUNDINGS = 45  # Of the model's variance: 1e-14 in float64. Scores that are all 0 leave less than this.


def robust_covariance(search: Search, solution: Solution, plain: Covariance) -> tuple[Covariance, float]:
    """In the user's parameters, as `plain` is; and the number of units or replicates behind it."""
    rows: Any = search.task.rows
    sampling, strata, total = rows.outline.sampling, rows.outline.sampling.strata, search.counts.sum()
    if sampling.errors == "jackknife":
        return in_user_units(search.model, solution, jackknife(search, solution)), float(sampling.n_clusters)
    if sampling.errors == "replicates":
        covariance, count = replicate_covariance(search, solution), len(sampling.multipliers)
    else:
        count = strata.n_units if strata else sampling.n_clusters or total
        if count < 2 and not strata:
            raise DataError(
                f"As frequencies, the weights make {count:.3g} observations, but a sandwich needs several. If they are "
                "sampling weights, leave covariance= out."
            )
        freedom = Even(max(count - strata.n_strata, 1)) if strata else Even.of_sandwich(count)
        if strata and not strata.rows_are_units:
            probes, unsupported = unsupported_directions(search, solution, strata.unsampled[strata.of_cluster] > 0)
            freedom = replace(freedom, probes=probes, unsupported=unsupported) if unsupported.size else freedom
        inverse = internal_covariance(solution)
        filling = meat(Scores(search, solution.minimum.params, inverse.root, solution.minimum.warm))
        internal = replace(sandwich(inverse.root, inverse.band, filling), freedom=freedom)
        covariance = in_user_units(search.model, solution, internal)
    if strata is None or strata.unsampled.any():  # Only a census has errors of 0.
        unreplicated = is_unreplicated(covariance.variances(), plain.variances(), total / rows.n_rows)
        covariance = replace(covariance, root=np.where(unreplicated[:, None], np.nan, covariance.root))
    return covariance, float(count)


def is_unreplicated(robust: Any, plain: Any, mean_weight: Any) -> Any:
    """Which robust variances are no more than rounding, since no scores differ along them. NumPy or JAX."""
    return robust < _ROUNDINGS * float(np.finfo(plain.dtype).eps) * namespace(plain).minimum(mean_weight, 1) * plain
