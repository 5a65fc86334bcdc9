"""The score test and Brant's test of whether shared slopes really agree across cutpoints."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg, sparse, special

from jaxordinal.errors import DataError
from jaxordinal.fitting.search import Options, Search
from jaxordinal.fitting.task import Task
from jaxordinal.inference import wald
from jaxordinal.inference.optimum import Optimum, maximize
from jaxordinal.inference.sandwich import meat
from jaxordinal.kernels.families import in_expectation
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Ridge
from jaxordinal.sources.packing import chunk_rows
from jaxordinal.sources.problem import Design, Problem, stacked


def even_bins(counts: np.ndarray, count: int) -> np.ndarray:
    """For each level, one of `count` runs of about equal weight. A very common level is a run by itself."""
    bins, start = np.zeros(len(counts), int), 0
    for left in range(count, 1, -1):
        running = np.cumsum(counts[start:])
        start += 1 + int(np.abs(running - running[-1] / left)[: len(running) - left + 1].argmin())
        bins[start:] += 1
    return bins


def score_tests(
    task: Task, optimum: Optimum, spans: Sequence[np.ndarray], stretches: np.ndarray | None
) -> list[wald.Test]:
    """From one pass of the model that frees all shared columns, at the fit's estimates.

    Args:
        spans: for each test, (shared columns, m): the moves of the slopes that may differ by cutpoint.
        stretches: if they may differ only between runs of cutpoints, each one's run.
    """
    problem, design = task.data.outline, task.data.outline.design
    wider = replace(task, data=task.data.changed(_freed), options=Options(Ridge(), devices=task.options.devices))
    with wider.search(optimum.nodes, optimum.scaling) as search:
        model = search.model
        embedding, constant = _embedding(task.model, model)
        params = embedding @ optimum.internal
        if problem.robust or model.random:
            _, gradient, (information, _) = search.objective.on_host(params)
        else:
            gradient = np.asarray(search.objective.with_information(None, params).gradient)
            information = _information(search, params, expected=True)
        variability = meat(search, params) if problem.robust else information
    if model.random and not problem.robust:
        information = variability = information - _row_noise(wider, optimum, params)

    rotation, count = optimum.scaling.location.rotation, model.varying
    own_slope = np.eye(count) if rotation is None else np.linalg.inv(rotation)
    nuisance = linalg.pinvh(embedding.T @ information @ embedding) @ embedding.T @ information
    profiles = np.eye(model.free_cuts)
    if stretches is not None and model.thresholds == "flexible":
        profiles = 1.0 * (stretches[:, None] == np.unique(stretches))
    profiles = profiles @ linalg.null_space((constant @ profiles)[None])
    own_slope = (own_slope * optimum.scaling.location.spread)[:, len(design.varying) :]
    tests = []
    for span in spans:
        slopes = own_slope @ span[:, span.any(0)]
        slopes = np.pad(linalg.orth(slopes / np.linalg.norm(slopes, axis=0), 1e-12), ((1, 0), (0, 0)))
        departures = np.kron(profiles, slopes)
        departures = np.pad(departures, ((0, model.size - len(departures)), (0, 0)))
        efficient = departures - embedding @ (nuisance @ departures)
        tests.append(_score_test(gradient @ efficient, efficient.T @ variability @ efficient, optimum.clusters))
    return tests


def _freed(part: Problem) -> Problem:
    return replace(part, design=replace(part.design, varying=part.design.location, shared=()))


def _information(search: Search, params: np.ndarray, *, expected: bool) -> np.ndarray:
    """Observed information is so noisy in small samples that the test would reject 30% of true nulls."""
    model = replace(search.model, family=in_expectation(search.model.family)) if expected else search.model
    size, chunks = chunk_rows(model, search.data.n_rows), search.objective.chunks
    if size < chunks.size:  # a row now touches every cutpoint, so fewer may fit
        chunks = search.chunks_of(model, search.data, size)
    return Objective(model, chunks, search.objective.penalty).on_host(params).information.dense


def _row_noise(task: Task, optimum: Optimum, params: np.ndarray) -> np.ndarray:
    """The rows' observed less expected information, given their random effects.

    Averaged over the effects' conditional distribution it has mean 0, and it is most of the
    marginal information's noise. Two points, at the mode plus and minus a deviation, take that average.
    """
    design = task.problem.design
    centre, variance = np.zeros(design.n_rows) + (0 if design.offset is None else design.offset), 0
    for grouping, effects in zip(design.groupings, optimum.effects, strict=True):
        z = stacked(grouping.columns, design.n_rows).T
        centre += (z * effects.modes[grouping.index]).sum(1)
        variance += np.einsum("ni,nij,nj->n", z, effects.covariances[grouping.index], z)
    noise = np.zeros((len(params),) * 2)
    for side in (-1, 1):
        given = replace(design, offset=centre + side * np.sqrt(np.abs(variance)), groupings=())
        with replace(task, data=replace(task.problem, design=given)).search(1, optimum.scaling) as search:
            fixed = slice(search.model.size)
            observed, expected = (_information(search, params[fixed], expected=mean) for mean in (False, True))
            noise[fixed, fixed] += (observed - expected) / 2
    return noise


def _embedding(null: Model, wider: Model) -> tuple[np.ndarray, np.ndarray]:
    """The matrix that puts the fit's parameters in the wider model, and the free cuts of a constant."""
    constant = np.linalg.lstsq(null.cut_basis, np.ones(null.cutpoints))[0]
    slots = np.eye(1 + wider.varying)
    own = np.kron(np.eye(null.free_cuts), slots[:, : 1 + null.varying])
    cuts = np.hstack([own, np.kron(constant[:, None], slots[:, 1 + null.varying :])])
    rest = np.eye(null.size - null.slices[1].stop)
    return linalg.block_diag(cuts, np.zeros((wider.shared, 0)), rest), constant


def _score_test(score: np.ndarray, variance: np.ndarray, clusters: float | None) -> wald.Test:
    if not len(score):
        return wald.NOTHING_TO_TEST
    df, values = len(score), np.linalg.eigvalsh(variance)
    wald.check_enough_clusters(df, clusters)
    if not values[0] > 1e-10 * values[-1]:
        raise DataError(
            "The data hold too little information on some cutpoint-specific slope, so the score test is "
            "undefined. Merge sparse levels, or use method='lr'."
        )
    statistic = float(score @ np.linalg.solve(variance, score))
    # With a sandwich the statistic cannot exceed G. Stretched like this, it is a Wald statistic.
    stretched = statistic if clusters is None else clusters * statistic / max(clusters - statistic, 1e-300)
    return wald.Test(statistic, df, float(wald.p_value(stretched, df, clusters)))


def brant_tests(task: Task, clusters: float | None, contrasts: Sequence[np.ndarray]) -> list[wald.Test]:
    """Wald tests on a separate logistic regression at each cutpoint, allowing for the rows that they share.

    Each of `contrasts`, (m, location columns), picks the slopes that one test compares.
    """
    problem, design = task.problem, task.problem.design
    columns, n_rows, n_cuts = design.location, design.n_rows, problem.n_categories - 1
    weights = problem.frequencies
    x = stacked(columns, n_rows)
    spread = x.std(1)
    x = (x - x.mean(1, keepdims=True)) / spread[:, None]
    plain = Design(n_rows, shared=list(x), offset=design.offset)
    x = np.vstack([-np.ones(n_rows), x])

    above, estimates = problem.y > np.arange(n_cuts)[:, None], []
    for outcome in above:
        binary = Problem(plain, outcome.astype(int), 2, problem.weights)
        estimates.append(maximize(replace(task, data=binary, options=Options(Ridge()))).parameters.flat())
    p = special.expit(np.array(estimates) @ x + (0 if design.offset is None else design.offset))

    def block(j: int, k: int) -> np.ndarray:
        return (x * (weights * (p[max(j, k)] - p[j] * p[k]))) @ x.T

    if problem.robust:
        scores = ((above - p)[:, None] * x).reshape(-1, n_rows).T
        if problem.clusters is None:
            sums = scores * np.sqrt(weights)[:, None]
        else:
            sums = sparse.csr_array((weights, (problem.clusters, np.arange(n_rows)))) @ scores
        filling = sums.T @ sums
    else:
        filling = np.block([[block(j, k) for k in range(n_cuts)] for j in range(n_cuts)])
    bread = linalg.block_diag(*(np.linalg.inv(block(j, j)) for j in range(n_cuts)))

    tests = []
    for chosen in contrasts:
        rows = np.kron(np.diff(np.eye(n_cuts), axis=0), np.pad(chosen / spread, ((0, 0), (1, 0))))
        rows = wald.independent_rows(rows @ bread @ rows.T, np.zeros(len(rows))) @ rows if len(rows) else rows
        tests.append(wald.joint_test(rows @ np.ravel(estimates), rows @ bread @ filling @ bread @ rows.T, clusters))
    return tests
