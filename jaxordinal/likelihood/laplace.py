"""The marginal likelihood of a batch of whole groups, with its derivatives.

Let h, of `joint.py`, have its minimum at the modes m, with the Hessian H there. Laplace's approximation is

    -log likelihood = h(m) + log det H / 2,

and quadrature improves on that. Derivatives pass through the equation that defines the modes, by its Lagrangian,
and never through the search for them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.likelihood.joint import Effects, Inputs, Joint, Located, identities, row_inputs
from jaxordinal.likelihood.one_factor import integrate_one_factor
from jaxordinal.likelihood.several_factors import integrate_several
from jaxordinal.likelihood.small_blocks import transposed
from jaxordinal.model.batch import Batch, Modes, Noise
from jaxordinal.model.model import Model
from jaxordinal.optim.implicit import AlongSolution, implicit_solution
from jaxordinal.optim.information import Evaluation, Information


class Products(NamedTuple):
    """What stands in for an `Evaluation` of a model with knots.

    Attributes:
        products: the exact Hessian times some directions, a row for each.
        diagonal, off_diagonal: the thresholds' information with the effects held at their modes.
    """

    value: Any
    gradient: Any
    products: Any
    diagonal: Any
    off_diagonal: Any


def evaluate_marginal(
    model: Model, params: Array, batch: Batch, start: Effects, probes: Any, *, with_hessian: bool
) -> tuple[Evaluation, Modes]:
    """The negative marginal log-likelihood with its exact gradient and Hessian, and the modes.

    Leaving the Hessian out, as zeros, saves most of the time to compile. A `differenced` model must do so.
    """

    def inputs(params: Array) -> Inputs:
        return row_inputs(model, model.unpack(params), batch)

    along, modes, found = _at_modes(model, inputs, params, batch, start, probes, stored=with_hessian)
    hessian = along.hessian() if with_hessian else jnp.zeros((len(params),) * 2, params.dtype)
    return Evaluation(jnp.where(found, along.value, jnp.nan), along.gradient, Information(hessian)), modes


def marginal_products(
    model: Model, params: Array, directions: Array, batch: Batch, start: Effects, probes: Any
) -> tuple[Products, Modes]:
    """As `evaluate_marginal`, at a cost that follows the directions and not the thresholds."""

    def inputs(params: Array) -> Inputs:
        return row_inputs(model, model.unpack(params), batch)

    along, modes, found = _at_modes(model, inputs, params, batch, start, probes, stored=len(directions) > 0)
    products = along.hessian_times(directions) if len(directions) else directions
    band = Joint(model, inputs(params), batch).threshold_band(modes.values)
    return Products(jnp.where(found, along.value, jnp.nan), along.gradient, products, *band), modes


def marginal_sensitivities(model: Model, inputs: Inputs, batch: Batch, start: Effects, probes: Any) -> Inputs:
    """The gradient of the negative marginal log-likelihood in each row's inputs."""
    return _at_modes(model, lambda same: same, inputs, batch, start, probes, stored=False)[0].gradient


def find_modes(model: Model, inputs: Inputs, batch: Batch, start: Effects) -> Effects:
    """The modes as constants, NaN if they were not found."""
    modes, found = Joint(model, inputs, batch).held().find_modes(start)
    return tuple(jnp.where(found, u, jnp.nan) for u in modes)


def differentiable_marginal(model: Model, inputs: Inputs, batch: Batch, modes: Effects) -> tuple[Array, Effects]:
    """The negative marginal log-likelihood and its `modes`, with derivatives of any order in all the data.

    It takes no `differenced` model. `evaluate_marginal` is faster where only the parameters change.
    """
    modes = implicit_solution(
        lambda modes, data: Joint(model, *data).at(modes).gradient(),
        lambda modes, data, vector: Joint(model, *data).at(modes).hessian().solve(vector),
        modes,
        (inputs, batch),
    )
    return _marginal(Joint(model, inputs, batch).at(modes), identities(modes), None)[0], modes


def _marginal(at_modes: Located, priors: Effects, probes: Any) -> tuple[Array, Noise | None]:
    joint, modes, _ = at_modes
    if joint.model.nodes == 1:
        log_det, noise = at_modes.hessian(priors).log_det(probes)
        return at_modes.value() + log_det / 2, noise
    if len(modes) > 1:
        return integrate_several(at_modes, priors, probes)
    # The priors' own term is 0, and is there for its gradient.
    log_det, _ = joint.held().at(jax.lax.stop_gradient(modes)).hessian(priors).log_det()
    return integrate_one_factor(at_modes) + (log_det - jax.lax.stop_gradient(log_det)) / 2, None


def _at_modes(
    model: Model,
    inputs: Callable[[Any], Inputs],
    point: Any,
    batch: Batch,
    start: Effects,
    probes: Any,
    *,
    stored: bool,
) -> tuple[AlongSolution, Modes, Array]:
    """The objective as a function of `point`, the modes, and whether they were found."""
    joint = Joint(model, inputs(point), batch)
    modes, found = joint.find_modes(start)

    def located(point: Any, modes: Effects, priors: Effects) -> tuple[Callable[[], Any], Callable[[], Effects]]:
        at_modes = Joint(model, inputs(point), batch, stored=stored).at(modes)
        return partial(_marginal, at_modes, priors, probes), at_modes.gradient

    along = AlongSolution(located, joint.at(modes).hessian().solve, point, modes, identities(modes))
    # The gradient of log det H in a diagonal block of H is that block of H^-1, the conditional covariance.
    covariances = tuple(part + transposed(part) for part in along.other_gradient)
    return along, Modes(tuple(jnp.where(found, u, 0) for u in modes), covariances, along.notes), found
