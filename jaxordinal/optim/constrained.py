"""Newton steps that stay inside a convex cone, known only through its most violated constraints.

Each step is the exact minimum of Newton's quadratic model over the cone. It is handed back as
the gradient of the Lagrangian, g - A'lambda, because the plain Newton step from that gradient is
the constrained one: damping, line search and the convergence test then apply unchanged.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, orth, solve_triangular

from jaxordinal.errors import ConvergenceError
from jaxordinal.optim.information import Evaluation, Information, damped_factor
from jaxordinal.optim.newton import NewtonState

Oracle = Callable[[np.ndarray], np.ndarray]
"""From parameters (P,) to rows (conditions, parts, P).

A condition holds when the sum over its parts of min(row @ params) is at least 0, and the oracle
gives the row that attains each minimum. A sum of 50 parts of two rows is then 100 constraints, not 2^50.
"""

_SLACK = 1e-13  # Of a constraint's terms. A violation below it is rounding.
_PROXIMITY = 1e-3  # The square root of e in `_Program`, in units where the Hessian is the identity.
_LONGEST_MOVE = 100.0  # Times the largest need. Moves of about this length are found most accurately.
_MOST_ADDITIONS = 2000  # Times that one step may add constraints and be solved again.


class _Program(NamedTuple):
    """The quadratic programme of one step d from the point x, over d and auxiliary variables t:

        minimise  g'd + d'H d / 2 + e |t - bounds|^2 / 2    subject to  rows (x + d) + links t >= 0.

    A condition is a sum of minima. Each t stands for one of them: it is at most each row of its part,
    and the condition holds with it in that part's place. The small e makes the programme strictly convex.
    It only slows t on its way from `bounds`, so it has no effect once the steps have ended.
    """

    rows: np.ndarray
    links: np.ndarray
    bounds: np.ndarray  # The values of t at the current parameters.
    owners: list[tuple[int, int]]  # (oracle, condition) of each row


class Cone:
    """The feasible set, with the constraints that have been found to matter so far.

    Attributes:
        active: the (oracle, condition) pairs that held back the last step.
        rebate: what the objective must lose in that step, to undo a violation that was small enough to tolerate.
    """

    def __init__(self, oracles: Sequence[Oracle], *, last_leads: bool = False) -> None:
        """With `last_leads`, the others are asked only where the last oracle is satisfied."""
        self._oracles, self._last_leads, self.rebate = oracles, last_leads, 0.0
        self._whole: dict[bytes, tuple[tuple[int, int], np.ndarray]] = {}
        self._known: dict[tuple[int, int], list[dict[bytes, np.ndarray]]] = {}
        self._normals: np.ndarray | None = None
        self.active: set[tuple[int, int]] = set()

    def contains(self, params: np.ndarray) -> bool:
        return not self._violations(params)

    def __call__(self, state: NewtonState, evaluation: Evaluation) -> Evaluation | None:
        """The evaluation of the Lagrangian, or None if the proposed step is feasible as it is."""
        anchor = np.asarray(state.anchor)
        violations = self._violations(anchor + np.asarray(state.direction))
        if not violations:
            self.active, self._normals, self.rebate = set(), None, 0.0
            return None
        self._learn(violations)
        gradient, hessian = np.asarray(evaluation.gradient), np.asarray(evaluation.information.dense)
        information = self._stiffened(hessian) if state.damping > 0 else Information(hessian)
        lower = damped_factor(information)[0].lower
        for _ in range(_MOST_ADDITIONS):
            program = self._program(anchor)
            multipliers, target = _project(program, lower, anchor, gradient)
            if not self._learn(self._violations(target)):
                self._record_face(program, multipliers > 0)
                self.rebate = max(-multipliers @ (program.rows @ anchor + program.links @ program.bounds), 0.0)
                return Evaluation(evaluation.value, gradient - multipliers @ program.rows, information)
        raise ConvergenceError(f"The validity constraints were not resolved in {_MOST_ADDITIONS} rounds.")

    def _stiffened(self, hessian: np.ndarray) -> Information:
        """Curvature across the active face changes no step along it, and can spare the damping."""
        if self._normals is None:
            return Information(hessian)
        across = orth(self._normals.T)
        curvature = np.abs(np.diag(hessian)).mean() * across @ across.T
        trials = [Information(hessian + stiffness * curvature) for stiffness in (1, 1e2, 1e4)]
        return next((trial for trial in trials if damped_factor(trial)[1] == 0), trials[0])

    def _violations(self, params: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        found = {}
        for number, oracle in reversed(list(enumerate(self._oracles))):
            parts = oracle(params)
            rows = parts.sum(1)
            for condition in np.flatnonzero(rows @ params < -_SLACK * (np.abs(rows) @ (1 + np.abs(params)))):
                found[number, int(condition)] = parts[condition]
            if found and self._last_leads and number == len(self._oracles) - 1:
                break
        return dict(sorted(found.items()))

    def _learn(self, violations: dict[tuple[int, int], np.ndarray]) -> bool:
        """Remember the rows. False if none is new, so that what violation remains is rounding.

        Parts of very different sizes can lose a condition in the programme. Their sum is then a row of its own.
        """
        count = self._count()
        for owner, rows in violations.items():
            for part, row in zip(self._known.setdefault(owner, [{} for _ in rows]), rows, strict=True):
                part[row.tobytes()] = row
        if self._count() == count:
            self._whole |= {rows.tobytes(): (owner, rows.sum(0)) for owner, rows in violations.items() if len(rows) > 1}
        return self._count() > count

    def _count(self) -> int:
        return len(self._whole) + sum(len(part) for parts in self._known.values() for part in parts)

    def _program(self, anchor: np.ndarray) -> _Program:
        blocks = [_lifted([np.array([*part.values()]) for part in parts], anchor) for parts in self._known.values()]
        blocks += [_lifted([row[None]], anchor) for _, row in self._whole.values()]
        rows, links, bounds = zip(*blocks, strict=True)
        by_block = [*self._known, *(owner for owner, _ in self._whole.values())]
        owners = [owner for owner, block in zip(by_block, rows, strict=True) for _ in block]
        return _Program(np.concatenate(rows), block_diag(*links), np.concatenate(bounds), owners)

    def _record_face(self, program: _Program, tight: np.ndarray) -> None:
        self.active = {program.owners[row] for row in np.flatnonzero(tight)}
        rows, links = program.rows[tight], program.links[tight]
        if links.size:
            rows = rows - links @ np.linalg.lstsq(links, rows)[0]
        self._normals = rows if len(rows) else None


def shortest_move(normals: np.ndarray, needs: np.ndarray) -> np.ndarray:
    """The shortest d with normals @ d >= needs, or 0 if there is none. Some need must be positive.

    It is read off the residual of a non-negative least-squares problem (Lawson and Hanson, 1974, chapter 23).
    """
    from scipy.optimize import nnls  # Slow to import, and seldom needed.

    lengths = np.linalg.norm(normals, axis=1)
    size = _LONGEST_MOVE * (needs / lengths).max()
    matrix, target = np.vstack([normals.T, needs / size]) / lengths, np.eye(normals.shape[1] + 1)[-1]
    residual = matrix @ nnls(matrix, target, maxiter=30 * len(needs))[0] - target
    return -size * residual[:-1] / residual[-1] if residual[-1] < -_SLACK else np.zeros(normals.shape[1])


def _lifted(parts: list[np.ndarray], anchor: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One condition as linear constraints. The part with most rows needs no auxiliary variable."""
    main, *others = sorted(parts, key=len, reverse=True)
    main = main + sum(part[0] for part in others)
    choices = [part - part[0] for part in others if len(part) > 1]
    owned = np.repeat(np.eye(len(choices)), [len(part) for part in choices], axis=0)
    links = np.concatenate([np.ones((len(main), len(choices))), -owned])
    return np.concatenate([main, *choices]), links, np.array([(part @ anchor).min() for part in choices])


def _project(
    program: _Program, lower: np.ndarray, anchor: np.ndarray, gradient: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The multipliers and the end of the constrained step.

    Where the Hessian is the identity, the step ends at the projection of Newton's target on the
    cone, and by Moreau's decomposition the multipliers solve a non-negative least-squares problem.
    """
    from scipy.optimize import nnls  # Slow to import, and seldom needed.

    normals = solve_triangular(lower, program.rows.T, lower=True)
    lengths = np.linalg.norm(normals, axis=0)
    # Each t is rescaled by its `stretch`, so that its curvature is 1 too.
    stretch = np.where(program.links < 0, lengths[:, None], 0).max(0) / _PROXIMITY
    normals = np.concatenate([normals, (program.links * stretch).T])
    lengths = np.linalg.norm(normals, axis=0)
    normals /= lengths

    step = np.concatenate([-solve_triangular(lower, gradient, lower=True), np.zeros_like(stretch)])
    position = np.concatenate([lower.T @ anchor, program.bounds / stretch])
    multipliers = nnls(normals, -(position + step), maxiter=30 * len(lengths))[0]

    # `position` is large and carries rounding. One refinement from the true slack removes it.
    tight = multipliers > 0
    slack = (program.rows @ anchor + program.links @ program.bounds) / lengths
    held = normals[:, tight]
    miss = slack[tight] + (step + normals @ multipliers) @ held
    multipliers[tight] -= np.linalg.lstsq(held.T @ held, miss)[0]
    step = (step + normals @ multipliers)[: len(anchor)]
    return multipliers / lengths, anchor + solve_triangular(lower.T, step)
