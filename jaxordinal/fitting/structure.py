"""Random effects that no amount of searching could estimate, found from the layout of the groups.

An approximate likelihood is not flat where the exact one is, so the verdict on an optimum can miss these.
"""

from dataclasses import replace
from functools import partial
from operator import and_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxordinal.fitting.curvature import Curvature
from jaxordinal.kernels.slots import sum_into
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.model.predictors import all_predictors
from jaxordinal.optim.information import Information
from jaxordinal.runtime.control import by_column, matmul, namespace, when
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.problem import Grouping, Problem
from jaxordinal.sources.source import Pass, add_trees

_LEAST_MOVE = 1e-2  # Of a flat unit direction, in the roots. One that leaves them alone has only rounding there.


def uniform_groups(rows: Rows, factor: int) -> tuple[Any, Any]:
    """How many groups hold only one level of the response, and how many hold any row. No part splits a group."""
    return rows.reduce(partial(_uniform_groups, factor), add_trees)


def _uniform_groups(factor: int, problem: Problem) -> tuple[Any, Any]:
    xp, presence, grouping = namespace(problem.y), problem.presence, problem.design.groupings[factor]
    present = xp.ones(problem.n_rows) if presence is None else presence
    if problem.top is not None:  # Ranges agree if they have a level in common.
        rows, (low, high) = np.flatnonzero(present), np.outer([-1, 1], np.full(grouping.size, problem.n_categories))
        np.maximum.at(low, grouping.index[rows], problem.y[rows])
        np.minimum.at(high, grouping.index[rows], problem.top[rows])
        return ((low >= 0) & (low <= high)).sum(), (low >= 0).sum()
    y, counts = problem.y.astype(present.dtype), _by_group(present, grouping)
    means = _by_group(present * y, grouping) / xp.maximum(counts, 1)
    varied = _by_group(xp.where(y == means[grouping.index], 0, present), grouping) > 0
    return ((counts > 0) & ~varied).sum(), (counts > 0).sum()


def is_degenerate(rows: Rows, factor: int) -> Any:
    """With one group a variance is not identified. With an intercept and uniform groups, it is infinite."""
    uniform, total = uniform_groups(rows, factor)

    def extremes(part: Problem) -> Any:
        """Each column's largest value, and the negative of its least."""
        xp, columns = namespace(part.y), part.design.groupings[factor].columns
        return by_column(
            lambda column: xp.where(part.frequencies[None] == 0, -xp.inf, xp.stack([column, -column])).max(1), columns
        )

    def has_intercept() -> Any:
        return (rows.reduce(extremes, lambda *both: namespace(*both).maximum(*both)).sum(1) == 0).any()

    return (total < 2) | when(uniform == total, has_intercept, np.False_)


def imitates_noise(objective: Objective, rows: Rows, factor: int) -> Any:
    """Whether a factor's effects cannot be told from the link's own noise, which is all that sets the latent scale.

    In a cumulative probit model, a group's latent values are normal, with the covariance Z G Z' + I.
    The responses show only each row's predictors over its deviation, and the correlations between
    rows. If some change of G leaves all of those alone, the likelihood is exactly flat, and under
    another link only the shape of the tails tilts it. That is a question of the rank of their
    Jacobian, which is the same at almost every point (Rothenberg, Econometrica, 1971).
    """
    model = objective.model
    if not (model.family.can_cross or model.cutpoints == 1):  # Other families draw noise anew at each cutpoint.
        return np.False_

    def are_tiny(part: Problem) -> Any:
        """A group of more observations than effects, or a repeated one, shows the noise by itself."""
        grouping, weights = part.design.groupings[factor], part.frequencies
        return (_by_group(weights, grouping) <= len(grouping.columns)).all() & ((weights == 0) | (weights == 1)).all()

    def has_flat_variance() -> Any:
        weights = rows.outline.frequencies
        cutpoints = 2 if model.sparse_cuts else model.cutpoints  # Only the two outer ones matter.
        alone = replace(objective.padded_model, cutpoints=cutpoints, random=(model.random[factor],))
        point = alone.start(np.linspace(-1, 1, alone.cutpoints)) + np.random.default_rng(0).normal(0, 0.1, alone.size)
        empty = np.zeros((alone.size,) * 2, weights.dtype)
        gram, _ = objective.source.fold(_JACOBIAN_GRAM, (alone, factor), empty, point.astype(weights.dtype))
        xp = namespace(weights)
        # Padding and inner thresholds have no part in it, and would swamp any flat direction that they mixed with.
        flat = Curvature.of(Information(xp.asarray(gram) + xp.diag(xp.diagonal(gram) == 0).astype(gram.dtype))).flat
        return (abs(flat[alone.positions.roots]) > _LEAST_MOVE).any()

    return when(rows.reduce(are_tiny, and_), has_flat_variance, np.False_)


def _add_jacobian_gram(setting: tuple[Model, int], total: Any, point: Any, batch: Batch, state: None) -> Any:
    (model, factor), present = setting, batch.weights > 0
    assert batch.groups is not None
    z, group = batch.groups.z[factor], jnp.where(present, batch.groups.of_row[factor], -1)
    order = jnp.argsort(group)
    ordered = group[order]

    def observable(params: Any) -> Any:
        coefficients = model.unpack(params)
        cuts, location, log_scale = all_predictors(coefficients, batch)
        loadings = matmul(coefficients.roots[0].T, z)
        deviation = jnp.sqrt((loadings**2).sum(0) + (1 if log_scale is None else jnp.exp(2 * log_scale)))
        # The two outer cutpoints show as much of a row's deviation as all would.
        parts = [jnp.where(present, (cut - location) / deviation, 0) for cut in (cuts[0], cuts[-1])]
        shares = (loadings / deviation[None])[:, order]
        for lag in range(1, min(len(z), len(order))):
            paired = (ordered[lag:] == ordered[:-lag]) & (ordered[lag:] >= 0)
            parts.append(jnp.where(paired, (shares[:, lag:] * shares[:, :-lag]).sum(0), 0))
        return jnp.concatenate(parts)

    jacobian = jax.jacfwd(observable)(point)
    return total + matmul(jacobian.T, jacobian), state


def _by_group(values: Any, grouping: Grouping) -> Any:
    if isinstance(values, jax.Array):
        return sum_into(values, jnp.asarray(grouping.index), grouping.size)
    return np.bincount(grouping.index, values, grouping.size)


_JACOBIAN_GRAM = Pass(_add_jacobian_gram)
