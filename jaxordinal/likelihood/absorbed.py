"""The profile likelihood of a model with absorbed effects: too many fixed effects to form their information.

With the parameters p and the effects u, let the Hessian be [[P, B'], [B, U]], where U = Z'W Z is only ever
multiplied by, in a pass over the rows. At the best u for p, the effects *drift* with p by D = -U^-1 B, and the
profile's Hessian is P + B'D. Its inverse is the parameters' block of the whole inverse.

The thresholds can take over any constant from a factor's effects, so those are held to a mean of 0 over the rows.
A ridge on the effects settles that constant by itself.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, cg

from jaxordinal.likelihood.derivatives import losses, predictor_list, row_derivatives
from jaxordinal.likelihood.fixed import assembled
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.model.predictors import touched_predictors
from jaxordinal.optim.conjugate import MOST_STEPS
from jaxordinal.optim.information import Evaluation, Information, damped_factor
from jaxordinal.optim.loops import Point, minimize_structured
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.sources.source import Pass, add_trees

_MOST_NEWTON_STEPS = 100
_LONGEST_MOVE = 3.0  # Of one effect in one step. With few rows, Newton's own step can overshoot without end.
_TOLERANCE, _JOINT_TOLERANCE = 1e-6, 2e-4  # Of the last step, which is still taken.
_STEP_RESIDUALS = 1e-3, 0.1  # Shares of the gradient. Far from the maximum, an exact step is wasted.
# The Hessian's error is their square. The second is for a direction of which little information is left.
_DRIFT_RESIDUAL, _FINE_DRIFT_RESIDUAL, _LITTLE_LEFT = 1e-5, 1e-8, 1e-3
_ROUNDING = 1e-11  # Times the root of the objective: a residual that is only the gradient's rounding.
_LEAST_LEFT = 1e-8  # A direction of which the effects leave less information than this share is one of theirs.


class Absorption(NamedTuple):
    """What the effects are, apart from their rows.

    Attributes:
        ends: where each factor's effects begin, and the last one's end. A sparse matrix counts as one factor.
        weights: of each level's rows. None under a ridge.
        ridge: its strength, for each effect.
    """

    ends: np.ndarray
    weights: np.ndarray | None
    ridge: Any = 0.0

    @property
    def slots(self) -> int:
        """With idle ones, so that tables of about as many levels share their compiled programs."""
        return rounded_up(int(self.ends[-1]), 256)

    @property
    def factors(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.ends)]

    def padded(self, values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, self.slots - len(values))] + [(0, 0)] * (values.ndim - 1))


class Effects(NamedTuple):
    """The warm state: the best effects at some parameters, and their drift (effects, parameters)."""

    params: np.ndarray
    values: np.ndarray
    drift: np.ndarray

    def at(self, params: np.ndarray) -> np.ndarray:
        """To first order."""
        return self.values + self.drift @ (params - self.params)


class _Sums(NamedTuple):
    """The evaluation with the effects held; U's diagonal; and for each effect its gradient, then its line of B."""

    held: Evaluation
    diagonal: Any
    by_effect: Any


def profile(objective: Any, params: np.ndarray, warm: Effects | None) -> tuple[Evaluation, Effects | None]:
    """The unpenalised evaluation of an `Objective`, which is NaN if the effects were not found."""
    params, last = np.asarray(params), list[_Expansion]()

    def evaluate(effects: np.ndarray) -> Point:
        last[:] = [expansion := _Expansion(objective, params, effects)]
        return expansion.value, expansion.gradient, expansion

    start = np.zeros(objective.absorption.ends[-1]) if warm is None else warm.at(params)
    effects, found = minimize_structured(evaluate, start, _MOST_NEWTON_STEPS, _TOLERANCE)
    (expansion,) = last
    if not found:
        return expansion.held._replace(value=np.float64(np.nan)), warm
    step, (drift, hessian, kept) = effects - expansion.effects, expansion.eliminated()
    value, gradient = expansion.value + expansion.gradient @ step / 2, expansion.held.gradient + step @ expansion.border
    return Evaluation(value, gradient @ kept, Information(kept.T @ hessian @ kept)), Effects(params, effects, drift)


def joint_start(objective: Any, start: np.ndarray, on_pass: Callable[[], object]) -> tuple[np.ndarray, Effects | None]:
    """Close in on a concave likelihood's maximum by Newton's steps in the parameters and the effects together.

    Each costs one pass and one solve, where a step of the profile costs several of both.
    """
    size = len(start)

    def evaluate(both: np.ndarray) -> Point:
        on_pass()
        expansion = _Expansion(objective, both[:size], both[size:])
        held = objective.with_penalty(expansion.held._replace(value=expansion.value), both[:size])
        return held.value, np.append(held.gradient, expansion.gradient), _Joined(held.information, expansion)

    first = np.append(start, np.zeros(objective.absorption.ends[-1]))
    both, found = minimize_structured(evaluate, first, _MOST_NEWTON_STEPS // 4, _JOINT_TOLERANCE)
    if not found:
        return start, None
    return both[:size], Effects(both[:size], both[size:], np.zeros((len(both) - size, size)))


class _Expansion:
    """The objective to second order at some parameters and effects.

    Its solves are whitened by U's diagonal, and projected onto the moves that keep each factor's mean at 0.
    """

    def __init__(self, objective: Any, params: np.ndarray, effects: np.ndarray) -> None:
        self._objective, self.effects, self._absorption = objective, effects, objective.absorption
        (_, weights, ridge), slots, size = self._absorption, self._absorption.slots, objective.padded_model.size
        empty = _Sums(objective.no_evaluation(), np.zeros(slots), np.zeros((slots, 1 + size)))
        both = jnp.asarray(np.append(objective.padded(params), self._absorption.padded(effects)))
        sums, self._curvatures = objective.source.fold(_SUMS, objective.padded_model, empty, both)
        held, diagonal, by_effect = jax.device_get(sums)
        self.held, self._diagonal = objective.unpadded(held), diagonal[: len(effects)]
        self.value = self.held.value + (ridge * effects) @ effects / 2
        self.gradient = by_effect[: len(effects), 0] + ridge * effects
        self.border = by_effect[: len(effects), 1 + objective.real]

        factors = [] if weights is None else self._absorption.factors
        for factor in factors:
            self.gradient[factor] -= weights[factor] * self.gradient[factor].sum() / weights[factor].sum()
        # This damping bounds each effect's step, and vanishes with the gradient.
        self._added = ridge + np.maximum(np.abs(self.gradient) / _LONGEST_MOVE - self._diagonal, 0)
        stiffness = self._diagonal + self._added
        self._units = (np.where(stiffness > np.finfo(float).tiny, stiffness, np.inf) ** -0.5)[:, None]
        self._normals = np.zeros((len(factors), len(effects)))
        for normal, factor in zip(self._normals, factors, strict=True):
            normal[factor] = self._units[factor, 0] * weights[factor]
            normal /= np.linalg.norm(normal)

    def damped_solve(self, gradient: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.unwhitened(self.solved(self.times, self.whitened(gradient[:, None])))[:, 0], np.float64(0)

    def eliminated(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The drift; the profile's Hessian; and the projection that removes any direction which the effects imitate.

        The Hessian is P + 2 B'D + D'U D, whose error is of second order in the drift's. What that leaves of an
        imitated direction's information is rounding, which could pass for curvature.
        """
        held, end = self.held.information.dense, self._objective.model.positions.shared.stop
        lower, whitening = _roots(Information(held[:end, :end]))
        lengths = np.sqrt(np.abs(np.diag(held)) + np.finfo(float).tiny)
        right = residual = self.whitened(self.border) / lengths
        found, kept = np.zeros_like(right), np.eye(len(held))
        for tolerance in (_DRIFT_RESIDUAL, _FINE_DRIFT_RESIDUAL):
            found += _solved(self.times, residual, 0, tolerance)
            residual = right - self.times(found)
            lost = found.T @ (right + residual) * np.outer(lengths, lengths)
            shares, vectors = np.linalg.eigh(np.nan_to_num(whitening @ lost[:end, :end] @ whitening.T))
            if shares[-1] < 1 - _LITTLE_LEFT:
                break
        flat = vectors[:, (shares > 1 - _LEAST_LEFT) & (self._absorption.weights is not None)]
        kept[:end, :end] -= (whitening.T @ flat) @ (lower @ flat).T
        return -self.unwhitened(found) * lengths, held - (lost + lost.T) / 2, kept

    def solved(self, times: Callable[[np.ndarray], np.ndarray], right: np.ndarray) -> np.ndarray:
        """As exactly as a step of Newton's method needs."""
        size = np.sqrt(abs(self.value))
        return _solved(times, right, np.clip(np.linalg.norm(right) / size, *_STEP_RESIDUALS), _ROUNDING * size)

    def whitened(self, vectors: np.ndarray) -> np.ndarray:
        scaled = self._units * vectors
        if len(self._normals):
            scaled -= np.dot(self._normals.T, self._normals @ scaled)
        return scaled

    def unwhitened(self, vectors: np.ndarray) -> np.ndarray:
        return self._units * vectors

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """The whitened U times (effects, width). A single factor's is diagonal, and needs no pass."""
        moves = self.unwhitened(vectors)
        if len(self._normals) == 1:
            return self.whitened((self._diagonal + self._added)[:, None] * moves)
        padded = jnp.asarray(self._absorption.padded(moves))
        total, _ = self._objective.source.fold(_PRODUCT, None, np.zeros(padded.shape), padded, self._curvatures)
        moves *= self._added[:, None]
        moves += np.asarray(total)[: len(moves)]
        return self.whitened(moves)


class _Joined(NamedTuple):
    """The whole Hessian, for Newton's method."""

    held: Information
    expansion: _Expansion

    def damped_solve(self, gradient: np.ndarray) -> tuple[np.ndarray, Any]:
        (_, whitening), expansion, size = _roots(self.held), self.expansion, len(self.held.dense)
        border = expansion.whitened(expansion.border @ whitening.T)

        def times(vector: np.ndarray) -> np.ndarray:
            head, tail = vector[:size], vector[size:]
            return np.vstack([head + border.T @ tail, border @ head + expansion.times(tail)])

        right = np.vstack([whitening @ gradient[:size, None], expansion.whitened(gradient[size:, None])])
        found = expansion.solved(times, right)
        return np.append(whitening.T @ found[:size], expansion.unwhitened(found[size:])), np.float64(0)


def _solved(times: Callable[[np.ndarray], np.ndarray], right: np.ndarray, share: float, least: float) -> np.ndarray:
    """By conjugate gradients on all the columns as one vector, to a share of its length or to `least`. Else NaN."""
    if not np.isfinite(right).all():
        return np.full_like(right, np.nan)
    operator = LinearOperator((right.size,) * 2, lambda flat: times(flat.reshape(right.shape)).ravel(), dtype=float)
    found, failure = cg(operator, right.ravel(), rtol=share, atol=least, maxiter=MOST_STEPS)
    return np.where(failure, np.nan, found.reshape(right.shape))


def _roots(information: Information) -> tuple[np.ndarray, np.ndarray]:
    """The Cholesky factor, damped if need be, and its inverse."""
    lower = damped_factor(information)[0].lower
    return lower, linalg.solve_triangular(lower, np.eye(len(lower)), lower=True, check_finite=False)


def _add_sums(model: Model, total: _Sums, both: Array, batch: Batch, _: None) -> tuple[_Sums, Array]:
    """Each row's curvature is the batch's new state."""
    batch, (params, effects) = batch.with_varying(model.varying), jnp.split(both, [model.size])
    point, change = jax.linearize(
        lambda at: touched_predictors(model, model.unpack(at)._replace(absorbed=effects), batch), params
    )
    row = row_derivatives(partial(losses, model, batch), point)

    def line_of_border(unit: Array) -> Any:
        return sum(a * b for a, b in zip(predictor_list(row.by_location), predictor_list(change(unit)), strict=True))

    border = jax.vmap(line_of_border, out_axes=1)(jnp.eye(model.size))
    curvatures, block = row.by_location.location, batch.absorbed
    return _Sums(
        add_trees(total.held, assembled(model, model.unpack(params), batch, row)),
        block.squared().added_to(total.diagonal[:, None], curvatures[:, None])[:, 0],
        block.added_to(total.by_effect, jnp.column_stack([row.gradient.location, border])),
    ), curvatures


def _add_product(_: None, total: Array, moves: Array, batch: Batch, curvatures: Array) -> tuple[Array, None]:
    block = batch.absorbed
    return block.added_to(total, curvatures[:, None] * block.times(moves, len(curvatures))), None


_SUMS, _PRODUCT = Pass(_add_sums, in_place=True), Pass(_add_product, in_place=True)
