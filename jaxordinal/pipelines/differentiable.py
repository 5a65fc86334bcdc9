"""What `estimate` compiles: the engine's fit and its results, to which the optimum's derivatives are attached.

All values are found in `_search`, which `vmap` runs a few members at a time. It is never differentiated.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.fitting.constraints import is_slight, shortfall, widened
from jaxordinal.fitting.curvature import moved_by
from jaxordinal.fitting.maximize import find_maximum
from jaxordinal.fitting.status import Status, first_failure
from jaxordinal.fitting.task import Task
from jaxordinal.fitting.traced_domain import TracedDomain
from jaxordinal.fitting.user_units import overflows
from jaxordinal.model.predictors import ordered_rows
from jaxordinal.model.scaling import Parameters
from jaxordinal.model.shrinkage import Shrinkage, with_exact_zeros
from jaxordinal.optim.implicit import with_derivatives_of
from jaxordinal.optim.mapping import mapped_few_at_a_time, most_mapped
from jaxordinal.pipelines.errors import covariance_at, inverse_information
from jaxordinal.pipelines.levels import Levels
from jaxordinal.pipelines.optimality import AtOptimum, Estimator, Found, Inputs, moving_if
from jaxordinal.runtime.control import matmul
from jaxordinal.sources.arrays import Arrays
from jaxordinal.sources.observations import as_batch
from jaxordinal.sources.source import add_trees


class Results(NamedTuple):
    """What has derivatives, in the model's order. `cov` is that of `parameters.flat()`, less the variances."""

    parameters: Parameters
    modes: tuple[Array, ...]
    loglik: Array
    cov: Array | None


class TracedFit(NamedTuple):
    """The makings of an `Estimate`. Its results are those of the `levels` that have weight."""

    results: Results
    levels: Levels
    status: Array
    valid: Array
    steps: Array


def fit_traced(estimator: Estimator, inputs: Inputs, start: Parameters | None) -> TracedFit:
    size = most_mapped(estimator.tuning, len(inputs.given.y), estimator.model.size)
    fit, found = mapped_few_at_a_time(partial(_search, estimator), size)(*jax.lax.stop_gradient((inputs, start)))
    return fit._replace(results=with_derivatives_of(partial(_from_optimality, estimator), fit.results, (found, inputs)))


def _search(estimator: Estimator, inputs: Inputs, start: Parameters | None) -> tuple[TracedFit, Found]:
    model, shrinkage = estimator.model, inputs.shrinkage or Shrinkage()
    counts = estimator.rows(inputs.given).counts() if model.thresholds == "flexible" and not model.trends else None
    rows, levels = estimator.rows(inputs.given, counts), Levels.of(model, counts)
    domain = None if inputs.valid_on is None else TracedDomain.of(rows, inputs.valid_on)
    start = None if start is None else levels.gathered(model, start)
    solution, _ = find_maximum(Task(model, rows, shrinkage, estimator.max_steps, domain, start))

    minimum, scaling = solution.minimum, solution.scaling
    modes = tuple(stacked[0] for stacked in minimum.warm.values) if model.random else ()
    inverse = None if estimator.errors is None else inverse_information(solution.curvature)
    found = Found(minimum.params, scaling, counts, modes, minimum.face, inverse, jnp.array(True))
    optimum = AtOptimum.of(estimator, found, inputs)
    results = _results(optimum, found.params, inverse)
    if not (model.jeffreys or shrinkage.selects):  # The search knows it already, which spares a pass.
        penalty = 0 if optimum.penalty is None else optimum.penalty.evaluate(found.params).value
        results = results._replace(loglik=penalty - minimum.state.value)
    if results.cov is not None:
        loose = moved_by(model, scaling, found.params, solution.curvature.flat)[: len(results.cov)]
        results = results._replace(cov=jnp.where(loose[:, None] | loose[None], jnp.nan, results.cov))

    log_unit, resolved = scaling.log_unit(model.unpack(found.params)), jnp.array(True)
    if domain is not None:
        parameters, resolved = _clear_of_rounding(results.parameters, rows, domain, jnp.exp(log_unit))
        results = results._replace(parameters=parameters)
    status = first_failure(
        (solution.status != Status.CONVERGED.value, solution.status),
        (jnp.isnan(levels.limits).any(), Status.EMPTY_LEVEL),
        (overflows(model, log_unit), Status.OVERFLOWING),
        (~resolved, Status.UNCONVERGED),
        (~levels.kept.all(), Status.LACKS_LEVELS),
    )
    valid = jnp.isfinite(results.loglik) & _none_cross(rows, results.parameters)
    found = found._replace(modes=optimum.found.modes, converged=gives_estimates(status))
    return TracedFit(results, levels, status, valid, minimum.steps), found


def gives_estimates(status: Array) -> Array:
    return (status == Status.CONVERGED.value) | (status == Status.LACKS_LEVELS.value)


def _from_optimality(estimator: Estimator, arguments: tuple[Found, Inputs]) -> Results:
    """The results again, in a way that can be differentiated. Those of a failed fit do not move."""
    found, inputs = arguments
    optimum = AtOptimum.of(estimator, found, inputs)
    params = optimum.params()
    return moving_if(found.converged, _results(optimum, params, optimum.inverse_information(params)))


def _results(optimum: AtOptimum, params: Array, inverse: Array | None) -> Results:
    scaling, coefficients = optimum.found.scaling, with_exact_zeros(optimum.estimator.model, optimum.norms, params)
    loss, effects = optimum.loss(params)
    pairs = zip(scaling.roots(coefficients), effects, strict=True)
    modes = tuple(matmul(root, u).T for root, u in pairs)
    cov = None if inverse is None else covariance_at(optimum, params, inverse)
    return Results(scaling.to_user(coefficients), modes, -loss, cov)


def _clear_of_rounding(
    parameters: Parameters, rows: Arrays, domain: TracedDomain, unit: Array
) -> tuple[Parameters, Any]:
    """So that a gap of 0 is never computed as negative; and whether that left the fit as it was."""
    parameters, dtype = parameters._replace(varying=domain.bounded_slopes(parameters.varying)), unit.dtype
    largest = rows.reduce(lambda part: jnp.abs(jnp.asarray(part.design.location)).max(1), jnp.maximum)
    worst = domain.worst_places(jnp.diff(parameters.varying))
    widening = shortfall(parameters, worst, largest, unit, dtype, domain.used_pairs)
    return widened(parameters, widening), is_slight(widening, unit, dtype)


def _none_cross(rows: Arrays, parameters: Parameters) -> Any:
    model = rows.model
    if not model.can_cross and model.thresholds == "flexible":  # A finite likelihood has already shown it.
        return True

    def crossings(part: Any) -> Array:
        batch = as_batch(replace(part, design=replace(part.design, groupings=())))
        return (~ordered_rows(model, parameters.coefficients(), batch) & (part.weights != 0)).sum()

    return rows.reduce(crossings, add_trees) == 0
