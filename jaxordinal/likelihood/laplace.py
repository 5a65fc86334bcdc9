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

from jaxordinal.likelihood.hermite import Rule, integrate
from jaxordinal.likelihood.joint import Effects, Inputs, Joint, Located, identities, row_inputs
from jaxordinal.likelihood.legendre import integrate_between_tails
from jaxordinal.likelihood.several_factors import integrate_several
from jaxordinal.likelihood.small_blocks import transposed
from jaxordinal.model.batch import Batch, Modes, Noise
from jaxordinal.model.model import MOST_HERMITE_NODES, Model
from jaxordinal.optim.implicit import AlongSolution, implicit_solution
from jaxordinal.optim.information import Evaluation, Information


class Effort(NamedTuple):
    """How finely a `differenced` model is evaluated. It is data, so that any effort shares one compiled program.

    Attributes:
        probes: how many an iterative model uses.
        rule: that of its quadrature, which then stands in for the model's `nodes`.
    """

    probes: Any = None
    rule: Rule | None = None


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
    model: Model, params: Array, batch: Batch, start: Effects, effort: Effort, *, with_hessian: bool
) -> tuple[Evaluation, Modes]:
    """The negative marginal log-likelihood with its exact gradient and Hessian, and the modes.

    Leaving the Hessian out, as zeros, saves most of the time to compile. A `differenced` model must do so.
    """

    def inputs(params: Array) -> Inputs:
        return row_inputs(model, model.unpack(params), batch)

    along, modes, found = _at_modes(model, inputs, params, batch, start, effort, stored=with_hessian)
    hessian = along.hessian() if with_hessian else jnp.zeros((len(params),) * 2, params.dtype)
    return Evaluation(jnp.where(found, along.value, jnp.nan), along.gradient, Information(hessian)), modes


def marginal_products(
    model: Model, params: Array, directions: Array, batch: Batch, start: Effects, effort: Effort
) -> tuple[Products, Modes]:
    """As `evaluate_marginal`, at a cost that follows the directions and not the thresholds."""

    def inputs(params: Array) -> Inputs:
        return row_inputs(model, model.unpack(params), batch)

    along, modes, found = _at_modes(model, inputs, params, batch, start, effort, stored=len(directions) > 0)
    products = along.hessian_times(directions) if len(directions) else directions
    band = Joint(model, inputs(params), batch).threshold_band(modes.values)
    return Products(jnp.where(found, along.value, jnp.nan), along.gradient, products, *band), modes


def marginal_sensitivities(model: Model, inputs: Inputs, batch: Batch, start: Effects, effort: Effort) -> Inputs:
    """The gradient of the negative marginal log-likelihood in each row's inputs."""
    return _at_modes(model, lambda same: same, inputs, batch, start, effort, stored=False)[0].gradient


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
    return _marginal(Joint(model, inputs, batch).at(modes), identities(modes), Effort())[0], modes


def _marginal(at_modes: Located, priors: Effects, effort: Effort) -> tuple[Array, Noise | None]:
    (joint, modes, _), (probes, rule) = at_modes, effort
    if joint.model.nodes > MOST_HERMITE_NODES:
        # The priors' own term is 0, and is there for its gradient.
        log_det, _ = joint.held().at(jax.lax.stop_gradient(modes)).hessian(priors).log_det()
        return integrate_between_tails(joint, *modes) + (log_det - jax.lax.stop_gradient(log_det)) / 2, None
    if rule is not None and len(modes) > 1:
        return integrate_several(at_modes, priors, probes, rule)
    log_det, noise = at_modes.hessian(priors).log_det(probes)
    laplace = at_modes.value() + log_det / 2
    if rule is None and joint.model.nodes == 1:
        return laplace, noise
    # The nodes are placed without the priors, whose gradient must remain that of the log-determinant.
    return laplace + integrate(at_modes, 0, at_modes.hessian().steps[0], rule).correction, noise


def _at_modes(
    model: Model,
    inputs: Callable[[Any], Inputs],
    point: Any,
    batch: Batch,
    start: Effects,
    effort: Effort,
    *,
    stored: bool,
) -> tuple[AlongSolution, Modes, Array]:
    """The objective as a function of `point`, the modes, and whether they were found."""
    joint = Joint(model, inputs(point), batch)
    modes, found = joint.find_modes(start)

    def located(point: Any, modes: Effects, priors: Effects) -> tuple[Callable[[], Any], Callable[[], Effects]]:
        at_modes = Joint(model, inputs(point), batch, stored=stored).at(modes)
        return partial(_marginal, at_modes, priors, effort), at_modes.gradient

    along = AlongSolution(located, joint.at(modes).hessian().solve, point, modes, identities(modes))
    # The gradient of log det H in a diagonal block of H is that block of H^-1, the conditional covariance.
    covariances = tuple(part + transposed(part) for part in along.other_gradient)
    return along, Modes(tuple(jnp.where(found, u, 0) for u in modes), covariances, along.notes), found
