"""The Hessian of crossed factors' effects, solved by conjugate gradients in time and memory that follow the rows.

With the largest factor first, the matrix is H = [[A, B], [B', C]], where A has one small block for each group.
The Schur complement S = C - B'A^-1 B is only ever multiplied by. Its own small blocks M are formed exactly, and
whiten it to I - K, where K has blocks of 0 on its diagonal. So

    log det H = log det A + log det M + trace of (log(I - K) + K).

Only the last term, which is of second order in K, is estimated from probes. For a probe z, let x = (I - K)^-1 z.
Unwhitened, and extended by -A^-1 B to all factors, they are X and Z, and the term's change is (X - Z)' dH Z.
So (X - Z) Z' estimates what the first two terms lack of H^-1, and it is needed only where H has entries.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, combinations, pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.kernels.arrays import short_sum
from jaxordinal.kernels.slots import look_up, pick, sum_by, sum_into
from jaxordinal.likelihood.small_blocks import applied, eliminate, log_det, product, transposed, whitening
from jaxordinal.model.batch import Meeting, Noise
from jaxordinal.optim.conjugate import conjugate_gradients
from jaxordinal.optim.probing import traced_by_probes

_PROBE_TOLERANCE = 1e-6
Vectors = list[Array]  # (d, groups, width) for each factor.


class IterativeSolver:
    """From the units' blocks `between` two factors, each factor's priors, and each unit's group of each factor."""

    def __init__(
        self,
        between: Callable[[int, int], Array],
        priors: Sequence[Array],
        parents: Sequence[Array],
        meetings: Sequence[Meeting],
    ) -> None:
        self._meetings = dict(zip(combinations(range(len(priors)), 2), meetings, strict=True))
        self._own = [
            sum_by(between(f, f), parent, prior.shape[-1]) + prior
            for f, (parent, prior) in enumerate(zip(parents, priors, strict=True))
        ]
        self._couplings = {
            (f, g): sum_by(between(f, g), meeting.of_unit, len(meeting.first))
            for (f, g), meeting in self._meetings.items()
        }
        self._steps = [eliminate(self._own[0], len(priors[0]))[0]]
        for factor, own in enumerate(self._own[1:], 1):
            meeting = self._meetings[0, factor]
            scaled = product(pick(whitening(self._steps[0]), meeting.first), self._couplings[0, factor])
            diagonal = own - sum_by(product(transposed(scaled), scaled), meeting.second, own.shape[-1])
            self._steps.append(eliminate(diagonal, len(own))[0])
        self._schur = _Schur(*jax.lax.stop_gradient((self._own, self._couplings, self._steps)), self._meetings)

    def solve(self, vector: Sequence[Array], tolerance: float) -> list[Array]:
        schur, columns = self._schur, [part[..., None] for part in vector]
        alone = schur.first_solved(columns[0])
        right = schur.whitened([columns[f] - schur.coupled(f, 0, alone) for f in range(1, len(columns))])
        solved = conjugate_gradients(schur.times, right, tolerance**2 * (right * right).sum(0))
        largest, *others = schur.extended(solved.solution)
        return [part[..., 0] for part in (alone + largest, *others)]

    def log_det(self, probes: Array) -> tuple[Array, Noise]:
        """Its first derivatives are estimates of the true ones, and not the derivatives of the estimate."""
        schur, entries = self._schur, (self._own, self._couplings)
        (value, inverse), (of_value, of_traces) = traced_by_probes(self._measure, self._coupling, schur.size, probes)
        fixed = jax.lax.stop_gradient(entries)
        changes = jax.tree.map(lambda weight, entry, held: (weight * (entry - held)).sum(), inverse, entries, fixed)
        noise = Noise(of_value / 2, of_traces)
        return sum(map(log_det, self._steps)) + value + sum(jax.tree.leaves(changes)), noise

    def _coupling(self, vectors: Array) -> Array:
        """K times some whitened vectors."""
        return vectors - self._schur.times(vectors)

    def _measure(self, probes: Array, weight: Array) -> tuple[Any, Any]:
        """The weighted sums of the probes' values and inverses; and each one's value and trace of each effect."""
        schur, squares = self._schur, (probes * probes).sum(0)
        solved = conjugate_gradients(schur.times, probes, _PROBE_TOLERANCE**2 * squares)
        # The first quotient is z'(I - K) z / z'z.
        values = squares * (solved.log_forms() + 1 - solved.quotients[0]) + 0 * solved.solution[0]
        left, right = schur.extended(solved.solution - probes), schur.extended(probes)
        traces = jnp.concatenate([(x * z).sum(1) for x, z in zip(left, right, strict=True)])
        left = [part * weight for part in left]

        def at_cells(first: Array, second: Array, meeting: Meeting) -> Array:
            return _outer(_at(first, meeting.first), _at(second, meeting.second))

        couplings = {
            (f, g): at_cells(left[f], right[g], meeting) + at_cells(right[f], left[g], meeting)
            for (f, g), meeting in self._meetings.items()
        }
        return (weight * values.sum(), (list(map(_outer, left, right)), couplings)), (values, traces.T)


class _Schur:
    """Products with the whitened S. Its vectors are (size, width): every factor but the first, end to end."""

    def __init__(
        self, own: list[Array], couplings: dict[Any, Array], steps: list[Any], meetings: dict[Any, Meeting]
    ) -> None:
        self._own, self._whitenings = own, list(map(whitening, steps))
        self._ends = [0, *accumulate(blocks[0].size for blocks in own[1:])]
        self.size, self._tiled = self._ends[-1], {}
        for (f, g), meeting in meetings.items():
            values = couplings[f, g]
            self._tiled[f, g] = meeting.by_first, meeting.by_first.arranged(values)
            self._tiled[g, f] = meeting.by_second, meeting.by_second.arranged(transposed(values))

    def coupled(self, target: int, source: int, vectors: Array) -> Array:
        """The block of H between two factors, times vectors (d, groups, width) of the second."""
        tiles, arranged = self._tiled[target, source]
        sums: list[Any] = [sum(map(tiles.tile_sums, line, vectors)) for line in arranged]
        return jnp.stack([sum_into(part, tiles.lines, self._own[target].shape[-1]) for part in sums])

    def first_solved(self, vectors: Array) -> Array:
        """A^-1 vectors."""
        return applied(transposed(self._whitenings[0]), applied(self._whitenings[0], vectors))

    def whitened(self, vectors: Vectors) -> Array:
        parts = map(applied, self._whitenings[1:], vectors)
        return jnp.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])

    def extended(self, vectors: Array) -> Vectors:
        """Unwhitened, with the first factor's effects at their best."""
        others = [
            applied(transposed(matrices), vectors[start:end].reshape(*matrices.shape[1:], -1))
            for matrices, (start, end) in zip(self._whitenings[1:], pairwise(self._ends), strict=True)
        ]
        pushed: Any = sum(self.coupled(0, factor, part) for factor, part in enumerate(others, 1))
        return [-self.first_solved(pushed), *others]

    def times(self, vectors: Array) -> Array:
        whole = self.extended(vectors)

        def line(target: int) -> Array:
            coupled = (self.coupled(target, source, part) for source, part in enumerate(whole) if source != target)
            return sum(coupled, applied(self._own[target], whole[target]))

        return self.whitened([line(target) for target in range(1, len(whole))])


def _at(vectors: Array, groups: Array) -> Array:
    return jnp.stack([look_up(part, groups) for part in vectors])


def _outer(left: Array, right: Array) -> Array:
    """(a, b, n), summed over the width."""
    return short_sum(left[:, None] * right[None], -1)
