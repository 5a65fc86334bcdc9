"""Smooth penalties on the internal parameters. `penalties.py` has those that users state."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxordinal.optim.information import Band, Evaluation, Information
from jaxordinal.runtime.control import matmul, namespace


class Penalty(Protocol):
    """A term that is added to the negative log-likelihood. It must be a pytree, and work on NumPy and JAX arrays."""

    def evaluate(self, params: Any) -> Evaluation:
        """Its value, gradient and Hessian at the flat internal parameters."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pinned:
    """Any `Penalty`, and a spring of these stiffnesses that holds idle parameters at 0, where no row moves them."""

    penalty: Penalty | None
    stiffness: Any
    band: int = field(metadata={"static": True})

    def evaluate(self, params: Any) -> Evaluation:
        xp, pull, dense = namespace(params), self.stiffness * params, len(params) - self.band
        nothing = Information(xp.zeros((dense, dense), params.dtype), Band.zeros(self.band, dense, params.dtype))
        spring = Evaluation((pull * params).sum() / 2, pull, nothing.shifted(self.stiffness))
        return spring if self.penalty is None else jax.tree.map(xp.add, spring, self.penalty.evaluate(params))


class Scaled(NamedTuple):
    """A `Penalty` times a number, for a fit of that share of the rows."""

    penalty: Penalty
    factor: float

    def evaluate(self, params: Any) -> Evaluation:
        return jax.tree.map(lambda part: self.factor * part, self.penalty.evaluate(params))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Leading:
    """A `Penalty` for a fit without the last `omitted` parameters, the random effects' roots, which it takes as 0.

    Without them a model of many levels has a `band` of thresholds.
    """

    penalty: Penalty
    omitted: int = field(metadata={"static": True})
    band: int = field(metadata={"static": True})

    def evaluate(self, params: Any) -> Evaluation:
        whole = namespace(params).concatenate([params, np.zeros(self.omitted, params.dtype)])
        value, gradient, (dense, _) = self.penalty.evaluate(whole)
        end, count = len(dense) - self.omitted, len(params) - self.band
        kept, band = slice(end - count, end), Band.zeros(self.band, count, params.dtype)
        return Evaluation(value, gradient[: len(params)], Information(dense[kept, kept], band))


class Quadratic(NamedTuple):
    """The `Penalty` (params' matrix params + the sum of weights * (contrasts @ params)^2) / 2.

    Both leave out any band of thresholds, which go unpenalised. The contrasts stand apart because
    a stiff one, multiplied out, would lose its small value in the rounding of large terms.
    """

    matrix: Any
    contrasts: Any
    weights: Any

    def evaluate(self, params: Any) -> Evaluation:
        xp, band = namespace(params, self.matrix), len(params) - len(self.matrix)
        free = params[band:]
        pull, differences = matmul(self.matrix, free), matmul(self.contrasts, free)
        value = ((pull * free).sum() + (self.weights * differences**2).sum()) / 2
        gradient = xp.concatenate(
            [xp.zeros(band, params.dtype), pull + matmul(self.weights * differences, self.contrasts)]
        )
        hessian = (
            self.matrix + matmul(self.contrasts.T * self.weights[None], self.contrasts)
            if len(self.weights)
            else self.matrix
        )
        return Evaluation(value, gradient, Information(hessian, Band.zeros(band, len(free), params.dtype)))
