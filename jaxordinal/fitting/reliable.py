"""A solve whose verdict can be trusted, though it began with shortcuts."""

from dataclasses import replace
from typing import Any

from jaxordinal.fitting.probes import with_enough_probes
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import DOUBTFUL_CONDITION, Solution, solve

_STEPS_BY_GRADIENTS = 80  # An ordinary fit takes about twenty.


def solve_reliably(search: Search, start: Any, modes: Any = None) -> tuple[Solution, Search]:
    """Differences give a Hessian to about seven digits, which cannot tell a flat direction from a soft one.

    So a fit `by_gradients` stands only if it converges and is well conditioned. Otherwise the exact Hessian decides.
    """
    if search.model.by_gradients:
        task = replace(search.task, max_steps=min(search.task.max_steps, _STEPS_BY_GRADIENTS))
        solution = solve(replace(search, task=task), start, modes)
        if not solution.failure and solution.curvature.condition <= DOUBTFUL_CONDITION:
            return solution, search
        search, modes = search.with_exact_hessian(), None
    return with_enough_probes(search, solve(search, start, modes))
