"""Sums of the rows' scores along some directions of the parameters, by cluster or as outer products.

The parameters act only through each row's inputs, so the gradient splits by row. In a mixed model only the
sums over whole groups have a meaning. No row's score leaves the device, unless the thresholds are a band.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxordinal.fitting.search import Search
from jaxordinal.likelihood.derivatives import losses
from jaxordinal.likelihood.joint import Inputs, row_inputs
from jaxordinal.likelihood.laplace import marginal_sensitivities
from jaxordinal.model.batch import Batch, Modes
from jaxordinal.model.model import Model
from jaxordinal.runtime.control import matmul
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.resident import Resident
from jaxordinal.sources.source import Pass

RowValues = Callable[[Problem], np.ndarray]


@dataclass(frozen=True)
class Scores:
    """The gradients of the rows' weighted losses.

    Attributes:
        directions: (size, m).
        modes: of a mixed model, from which theirs are found. Or the absorbed effects, which drift with the parameters.
    """

    search: Search
    params: np.ndarray
    directions: np.ndarray
    modes: Any = None

    @property
    def rows(self) -> Any:
        return self.search.task.rows

    @property
    def n_clusters(self) -> int:
        return self.rows.outline.sampling.n_clusters

    def by_cluster(self) -> np.ndarray:
        """(clusters, m)."""
        return self.summed(_CLUSTER_SCORES, self.directions.shape[1])

    def summed(self, work: Pass, width: int, table: np.ndarray | None = None) -> np.ndarray:
        """(clusters, width), from a pass that `summing_by_cluster` made. `table` has a row for each cluster."""

        def sums(resident: Resident, codes: np.ndarray, count: int, own_table: Any) -> np.ndarray:
            height = rounded_up(count, 64)
            own_table = None if own_table is None else jnp.asarray(np.pad(own_table, ((0, height - count), (0, 0))))
            total = self._fold(resident, work, np.zeros((height, width)), codes.astype(np.int32), own_table)[0]
            return np.asarray(total)[:count]

        if isinstance(source := self.search.objective.source, Resident):
            return sums(source, self.rows.clusters, self.n_clusters, table)

        # A stream's cluster may lie in several parts, so their sums meet on the host.
        def of_part(part: Any, resident: Resident) -> tuple[np.ndarray, np.ndarray]:
            present, codes = np.unique(part.clusters, return_inverse=True)
            return present, sums(resident, codes, len(present), None if table is None else table[present])

        def merged(*found: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            return sums_by_label(*map(np.concatenate, zip(*found, strict=True)))

        total, (present, values) = np.zeros((self.n_clusters, width)), self._reduce(of_part, merged)
        total[present] = values
        return total

    def row_products(self, multipliers: RowValues) -> np.ndarray:
        """(m, m), the sum of each row's multiplier times the outer product of its score."""
        empty = np.zeros((self.directions.shape[1],) * 2)
        return self._reduce(
            lambda part, resident: np.asarray(self._fold(resident, _ROW_PRODUCTS, empty, multipliers(part))[0]), add
        )

    def of_rows[T](self, measure: Callable[[Problem, np.ndarray, Any], T], combine: Callable[[T, T], T]) -> T:
        """For a band: `measure` of each part, its rows' scores (n, m), and their sparse scores of the thresholds."""
        model, width = self.search.model, self.directions.shape[1]

        def of_part(part: Problem, resident: Resident) -> T:
            found = np.empty((part.n_rows, width + 2))
            states = self._fold(resident, _EACH_ROW, np.zeros(()), part.y)[1]
            for members, values in zip(resident.packed.members, resident.by_batch(states), strict=True):
                found[members] = values.T[: len(found[members])]
            cuts = np.clip(np.column_stack([part.y - 1, part.highest]), 0, model.cutpoints - 1)
            entries = found[:, width:].ravel(), cuts.ravel(), 2 * np.arange(part.n_rows + 1)
            return measure(part, found[:, :width], sparse.csr_array(entries, (part.n_rows, model.cutpoints)))

        return self._reduce(of_part, combine)

    @cached_property
    def _constants(self) -> tuple[Array, Array]:
        objective = self.search.objective
        params, directions = objective.padded(self.params), objective.padded(self.directions)
        if (absorption := objective.absorption) is not None:
            params = np.append(params, absorption.padded(self.modes.at(self.params)))
            directions = np.vstack([directions, absorption.padded(self.modes.drift @ self.directions)])
        return jnp.asarray(params), jnp.asarray(directions.T)

    def _fold(self, resident: Resident, work: Pass, empty: Any, by_row: np.ndarray, table: Any = None) -> Any:
        values, modes = resident.as_states(by_row), self.modes if self.search.model.random else None
        modes = resident.states_of(modes) if resident.of_stream else modes or resident.zero_modes
        constants = *self._constants, table, self.search.objective.effort
        states = list(zip(values, modes or [None] * len(values), strict=True))
        return resident.fold(work, self.search.objective.padded_model, empty, constants, states)

    def _reduce[T](self, measure: Callable[[Problem, Resident], T], combine: Callable[[T, T], T]) -> T:
        source: Any = self.search.objective.source
        packed = (lambda part: source) if isinstance(source, Resident) else source.of_part
        return self.rows.reduce(lambda part: measure(part, packed(part)), combine)


def sums_by_label(labels: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels that occur, and the sum of each one's rows of `values`."""
    present, local = np.unique(labels, return_inverse=True)
    return present, membership(local, len(present)) @ values


def membership(codes: np.ndarray, count: int, values: np.ndarray | None = None) -> Any:
    """The sparse matrix (count, n) that sums rows by their codes, after multiplying them by any `values`."""
    entries = np.ones(len(codes)) if values is None else values
    return sparse.csc_array((entries, codes, np.arange(len(codes) + 1)), (count, len(codes)))


def summing_by_cluster(of_rows: Callable[..., Array]) -> Pass:
    """`of_rows(model, params, directions, batch, modes, effort, each row's entry of the table)` gives (width, n)."""

    def step(model: Model, total: Array, constants: Any, batch: Batch, state: Any) -> tuple[Array, None]:
        (params, directions, table, effort), (clusters, modes) = constants, state
        entries = None if table is None else table.at[clusters].get(mode="promise_in_bounds").T
        values = of_rows(model, params, directions, batch.with_varying(model.varying), modes, effort, entries)
        return jnp.asarray(total).at[clusters].add(values.T, mode="promise_in_bounds"), None

    return Pass(step, in_place=True)


def _scores(
    model: Model, params: Array, directions: Array, batch: Batch, modes: Modes | None, effort: Any
) -> tuple[Array, Any]:
    def sensitivities(inputs: Inputs) -> Inputs:
        if modes is None:
            return jax.grad(lambda inputs: losses(model, batch, inputs[0]).sum())(inputs)
        return marginal_sensitivities(model, inputs, batch, modes.values, effort)

    return scores_along(model, params, directions, batch, sensitivities)


def scores_along(
    model: Model, params: Array, directions: Array, batch: Batch, gradient: Callable[[Inputs], Inputs]
) -> tuple[Array, Any]:
    """(m, n), and the scores of the cuts that each row touches. `gradient` is the loss's, in the rows' inputs."""
    inputs, change = jax.linearize(lambda at: row_inputs(model, model.unpack(at), batch), params)
    sensitivities = gradient(inputs)

    def along(direction: Array) -> Array:
        products = jax.tree.leaves(jax.tree.map(jnp.multiply, sensitivities, change(direction)))
        return sum(jnp.atleast_2d(product).sum(0) for product in products)  # type: ignore[return-value]

    return jax.vmap(along)(directions), sensitivities[0].cuts


def _add_row_products(model: Model, total: Array, constants: Any, batch: Batch, state: Any) -> tuple[Array, None]:
    (params, directions, _, effort), (multipliers, modes) = constants, state
    scores, _ = _scores(model, params, directions, batch.with_varying(model.varying), modes, effort)
    return total + matmul(scores * multipliers[None], scores.T), None


def _keep_each_row(model: Model, total: Array, constants: Any, batch: Batch, state: Any) -> tuple[Array, Array]:
    (params, directions, _, effort), (_, modes) = constants, state
    scores, of_cuts = _scores(model, params, directions, batch, modes, effort)
    return total, jnp.concatenate([scores, jnp.stack(of_cuts)])


_CLUSTER_SCORES = summing_by_cluster(lambda *given: _scores(*given[:-1])[0])
_ROW_PRODUCTS, _EACH_ROW = Pass(_add_row_products), Pass(_keep_each_row)
