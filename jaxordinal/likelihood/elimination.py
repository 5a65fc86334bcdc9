"""The Hessian of the random effects, I + sum of w a a' over rows, factored along its structure.

A factor that is nested in all the remaining ones is eliminated group by group, and its groups then stand in for
the rows: those are the *units*. Crossed factors that remain go to an exact or an iterative solver.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxordinal.kernels.slots import pick, sum_by
from jaxordinal.likelihood.crossed_exact import ExactSolver
from jaxordinal.likelihood.crossed_iterative import IterativeSolver
from jaxordinal.likelihood.small_blocks import Steps, backward, eliminate, forward, log_det
from jaxordinal.model.batch import DenseCells, Groups, Noise

_TIGHT, _LOOSE = 1e-10, 1e-4  # Relative residuals of the iterative solver. Newton's next step mends a loose one.


def row_blocks(loadings: Sequence[Array], curvatures: Array, f: int, g: int) -> Array:
    """Each row's w a a' between the effects of two factors."""
    return curvatures[None, None] * loadings[f][:, None] * loadings[g][None]


class Elimination:
    """The factored Hessian. Vectors are tuples of (d, groups) arrays, one for each factor.

    Args:
        loadings, curvatures: each factor's a, (d, n); and each row's w.
        priors: (d, d, groups) for each factor: identities, with respect to which the gradient of
            `log_det` is the conditional covariance.
    """

    def __init__(self, loadings: Sequence[Array], curvatures: Array, priors: Sequence[Array], groups: Groups) -> None:
        self._parents, self._nested, cross = groups.parents, groups.n_nested, groups.cross
        self._shapes = [prior.shape[1:] for prior in priors]
        blocks = row_blocks([jnp.concatenate(loadings)], curvatures, 0, 0)
        self.steps: list[Steps] = []
        for prior, parent in zip(priors[: self._nested], self._parents, strict=False):
            extra = len(blocks) - len(prior)
            blocks = sum_by(blocks, parent, prior.shape[-1]) + jnp.pad(prior, ((0, extra), (0, extra), (0, 0)))
            steps, blocks = eliminate(blocks, len(prior))
            self.steps.append(steps)
        priors, parents = priors[self._nested :], self._parents[self._nested :]
        spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, priors))])]

        def between(f: int, g: int) -> Array:
            """Straight from the rows if they are the units, so that their whole blocks are never stored."""
            return blocks[spans[f], spans[g]] if self._nested else row_blocks(loadings, curvatures, f, g)

        self._crossed: ExactSolver | IterativeSolver | None = None
        if isinstance(cross, DenseCells):
            self._crossed = ExactSolver(blocks, priors, parents, cross)
        elif cross is not None:
            self._crossed = IterativeSolver(between, priors, parents, cross)

    def log_det(self, probes: Any = None) -> tuple[Any, Noise | None]:
        """With its error, if it was estimated from so many `probes`."""
        crossed, noise = (0, None) if self._crossed is None else self._crossed.log_det(probes)
        return sum(map(log_det, self.steps)) + crossed, noise

    def solve(self, vector: Sequence[Array], tolerance: float = _TIGHT) -> tuple[Array, ...]:
        """H^-1 vector. Under the iterative solver it cannot be differentiated."""
        heads, passed = [], None
        for entries, parent, steps in zip(vector, self._parents, self.steps, strict=False):
            total = jnp.pad(entries, ((0, len(steps[-1][1])), (0, 0)))
            head, passed = forward(steps, total if passed is None else total + sum_by(passed, parent, entries.shape[1]))
            heads.append(head)
        solution, below = self._solve_crossed(vector[self._nested :], passed, tolerance)
        for level in reversed(range(self._nested)):
            full = backward(self.steps[level], heads[level], below)
            solution.insert(0, full[: len(heads[level])])
            below = pick(full, self._parents[level])
        return tuple(solution)

    def _solve_crossed(
        self, vector: Sequence[Array], passed: Array | None, tolerance: float
    ) -> tuple[list[Array], Array | None]:
        """Those factors' part of the solution, and the same by unit. `passed` is what the nested ones add by unit."""
        if self._crossed is None:
            return [], None
        parents = self._parents[self._nested :]
        if passed is not None:
            parts = jnp.split(passed, np.cumsum([len(entries) for entries in vector[:-1]]))
            vector = [v + sum_by(part, at, v.shape[1]) for v, part, at in zip(vector, parts, parents, strict=True)]
        solution = self._crossed.solve(vector, tolerance)
        return solution, jnp.concatenate(list(map(pick, solution, parents)))

    def damped_solve(self, gradient: Array) -> tuple[Array, Array]:
        """`solve` for a flat vector, for Newton's method. A log-concave likelihood needs no damping."""
        _, split = ravel_pytree([jnp.zeros(shape, gradient.dtype) for shape in self._shapes])
        return ravel_pytree(self.solve(split(gradient), _LOOSE))[0], jnp.zeros((), gradient.dtype)
