"""The score test and Brant's test of whether shared slopes really agree across cutpoints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy import linalg, special

from jaxordinal.errors import DataError
from jaxordinal.fitting.by_gradients import quickest
from jaxordinal.fitting.remote import Fences
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.task import Task, model_of
from jaxordinal.inference import wald
from jaxordinal.inference.freedom import Even, Freedom
from jaxordinal.inference.optimum import Optimum, maximize
from jaxordinal.inference.replicate_weights import replicate_scores
from jaxordinal.inference.sandwich import meat
from jaxordinal.inference.scores import Scores, sums_by_label
from jaxordinal.kernels.families import in_expectation
from jaxordinal.model.model import Model
from jaxordinal.sources.problem import Design, Problem, stacked
from jaxordinal.sources.sizes import SMALL_DATA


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

    With U the score and I the information of that model, let D span the departures to be tested and N
    the fit's own parameters. The part of D that N cannot mimic is E = D - N (N'I N)^-1 N'I D, and the
    statistic is U'E (E'V E)^-1 E'U, where V is I or the sandwich's meat (Boos, American Statistician, 1992).

    Args:
        spans: for each test, (shared columns, m): the moves of the slopes that may differ by cutpoint.
        stretches: if they may differ only between runs of cutpoints, each one's run.
    """
    robust, design = task.rows.outline.sampling.robust, task.rows.outline.design
    model = replace(task.model, varying=task.model.varying + task.model.shared, shared=0, trends=())
    embedding = _embedding(task.model, model)
    with replace(task, model=model).setting():
        params = embedding @ optimum.internal
        if task.rows.n_rows <= SMALL_DATA:  # With no guide, a Hessian by differences costs twice the exact one.
            model = quickest(replace(task, model=model))
        search = Search.of(task, optimum.scaling).with_model(model, keep=False)
        modes = None
        if robust or model.random:
            evaluation, modes = search.objective(params)
            gradient, information = np.asarray(evaluation.gradient), np.asarray(evaluation.information.dense)
        else:
            (_, gradient), modes = jax.device_get(search.objective.value_and_gradient(params))
            information = _information(search, params, modes, expected=True)
        variability = _variability(search, params, modes) if robust else information
        if model.random and not robust:
            information = variability = information - _row_noise(search, optimum, params)

    rotation, count = optimum.scaling.location.rotation, model.varying
    own_slope = np.eye(count) if rotation is None else np.linalg.inv(rotation)
    nuisance = linalg.pinvh(embedding.T @ information @ embedding) @ embedding.T @ information
    profiles = np.eye(model.free_cuts)
    if stretches is not None and model.thresholds == "flexible":
        profiles = 1.0 * (stretches[:, None] == np.unique(stretches))
    profiles = profiles @ linalg.null_space((model.constant_cuts @ profiles)[None])
    own_slope = (own_slope * optimum.scaling.location.spread)[:, len(design.varying) :]
    tests = []
    for span in spans:
        slopes = own_slope @ span[:, span.any(0)]
        slopes = np.pad(linalg.orth(slopes / np.linalg.norm(slopes, axis=0), 1e-12), ((1, 0), (0, 0)))
        departures = np.kron(profiles, slopes)
        departures = np.pad(departures, ((0, model.size - len(departures)), (0, 0)))
        efficient = departures - embedding @ (nuisance @ departures)
        tests.append(_score_test(gradient @ efficient, efficient.T @ variability @ efficient, optimum))
    return tests


def _variability(search: Search, params: np.ndarray, modes: Any) -> np.ndarray:
    """The covariance of the gradient, by how the rows were drawn."""
    if search.task.rows.outline.sampling.errors == "replicates":
        root = replicate_scores(search, params)
        return root @ root.T
    return meat(Scores(search, params, np.eye(len(params)), modes)).along


def _freedom(optimum: Optimum) -> Freedom:
    """These tests have a plain sandwich, also where the fit has the jackknife."""
    if optimum.clusters is None:
        return Even()
    return Even.of_sandwich(optimum.clusters) if optimum.errors == "jackknife" else optimum.covariance.freedom


def _of_slopes(optimum: Optimum, chosen: np.ndarray) -> Freedom:
    """For Brant's test of some location columns. Under the jackknife, only the clusters that bear on them count."""
    if optimum.errors != "jackknife":
        return _freedom(optimum)
    q, n_cuts = optimum.parameters.varying.shape
    used = np.abs(chosen).sum(0) > 0
    in_flat = np.concatenate([np.zeros(n_cuts, bool), np.repeat(used[:q], n_cuts), used[q:]])
    return Even.of_sandwich(1 + optimum.covariance.errors().reference.df[in_flat].min(initial=np.inf))


def _information(search: Search, params: np.ndarray, modes: Any = None, *, expected: bool) -> np.ndarray:
    """Observed information is so noisy in small samples that the test would reject 30% of true nulls."""
    model = replace(search.model, family=in_expectation(search.model.family)) if expected else search.model
    return np.asarray(search.with_model(model, keep=False).objective(params, modes)[0].information.dense)


def _row_noise(search: Search, optimum: Optimum, params: np.ndarray) -> np.ndarray:
    """The rows' observed less expected information, given their random effects.

    By Louis' identity (JRSS B, 1982), the marginal information is E[-l''(b) | y] - Var[l'(b) | y], where l is
    the rows' log-likelihood given the effects b. The term E[-l''(b) - expected(b) | y] has mean 0 over y, and is
    most of that matrix's noise. Two points, at the mode plus and minus a deviation, stand in for its average.
    """
    task, design, scaling = search.task, search.task.problem.design, optimum.scaling
    centre, variance = np.zeros(design.n_rows) + (0 if design.offset is None else design.offset - scaling.offset), 0
    for grouping, effects in zip(design.groupings, optimum.effects, strict=True):
        z = stacked(grouping.columns, design.n_rows).T
        centre += (z * effects.modes[grouping.index]).sum(1)
        variance += np.einsum("ni,nij,nj->n", z, effects.covariances[grouping.index], z)

    # The effects enter as an offset at the mean scale, so that no origin of a scale column matters.
    scale = [column - mean for column, mean in zip(design.scale, scaling.scale.centre, strict=True)]
    scaling = replace(scaling, scale=scaling.scale._replace(centre=0 * scaling.scale.centre), offset=0.0)
    fixed, noise = slice(search.model.positions.roots.start), np.zeros((len(params),) * 2)
    for side in (-1, 1):
        offset = (centre + side * np.sqrt(np.abs(variance))) / np.exp(optimum.log_unit)
        given = replace(task.problem, design=replace(design, offset=offset, scale=scale, groupings=()))
        conditional = replace(search, scaling=scaling).over(given)
        observed, expected = (_information(conditional, params[fixed], expected=mean) for mean in (False, True))
        noise[fixed, fixed] += (observed - expected) / 2
    return noise


def _embedding(null: Model, wider: Model) -> np.ndarray:
    """The matrix that puts the fit's parameters in the wider model."""
    slots = np.eye(1 + wider.varying)
    of_varying = null.on_trends(np.kron(np.eye(null.free_cuts), slots[:, : 1 + null.varying]))
    cuts = np.hstack([of_varying, np.kron(null.constant_cuts[:, None], slots[:, 1 + null.varying :])])
    rest = np.eye(null.size - null.positions.shared.stop)
    return linalg.block_diag(cuts, np.zeros((wider.shared, 0)), rest)


def _score_test(score: np.ndarray, variance: np.ndarray, optimum: Optimum) -> wald.Test:
    if not len(score):
        return wald.NOTHING_TO_TEST
    df, values, freedom = len(score), np.linalg.eigvalsh(variance), _freedom(optimum)
    wald.check_enough_clusters(df, freedom)
    if not values[0] > 1e-10 * values[-1]:
        raise DataError(
            "The data hold too little information on some cutpoint-specific slope, so the score test is "
            "undefined. Merge sparse levels, or without clusters use method='lr'."
        )
    statistic = float(score @ np.linalg.solve(variance, score))
    # A sandwich is not centred, so its statistic cannot exceed G. Stretched like this, it is a Wald statistic.
    clusters = optimum.clusters if optimum.errors in ("sandwich", "jackknife") else None
    stretched = statistic if clusters is None else clusters * statistic / max(clusters - statistic, 1e-300)
    return wald.Test(statistic, df, freedom.joint(np.zeros((df, 0)), np.ones(df)).joint_p_value(stretched, df))


def brant_tests(task: Task, optimum: Optimum, contrasts: Sequence[np.ndarray]) -> list[wald.Test]:
    """Wald tests on a separate logistic regression at each cutpoint, allowing for the rows that they share.

    Each of `contrasts`, (m, location columns), picks the slopes that one test compares.
    """
    fences = Fences.of(task.problem)
    problem, design = task.problem, task.problem.design
    columns, n_rows, n_cuts = design.location, design.n_rows, problem.n_categories - 1
    weights = problem.frequencies
    x = stacked(columns, n_rows)
    spread = np.where(np.isfinite(fences.typical), fences.typical, 1)  # A remote row would swamp a deviation.
    x = (x - fences.medians[:, None]) / spread[:, None]
    plain = Design(n_rows, shared=list(x), offset=design.offset)
    x = np.vstack([-np.ones(n_rows), x])

    above, estimates = problem.y > np.arange(n_cuts)[:, None], []
    for outcome in above:
        binary = Problem(plain, outcome.astype(int), 2, problem.weights)
        model = model_of(binary, task.model.family, task.model.link, "flexible")
        estimates.append(maximize(Task(model, binary, devices=task.devices)).parameters.flat())
    p = special.expit(np.array(estimates) @ x + (0 if design.offset is None else design.offset))

    def block(j: int, k: int) -> np.ndarray:
        return (x * (weights * (p[max(j, k)] - p[j] * p[k]))) @ x.T

    if problem.sampling.robust:
        scores = ((above - p)[:, None] * x).reshape(-1, n_rows).T
        if problem.clusters is None:
            sums = scores * np.sqrt(weights)[:, None]
        else:
            sums = sums_by_label(problem.clusters, weights[:, None] * scores)[1]
        filling = sums.T @ sums
    else:
        filling = np.block([[block(j, k) for k in range(n_cuts)] for j in range(n_cuts)])
    bread = linalg.block_diag(*(np.linalg.inv(block(j, j)) for j in range(n_cuts)))

    tests = []
    for chosen in contrasts:
        rows = np.kron(np.diff(np.eye(n_cuts), axis=0), np.pad(chosen / spread, ((0, 0), (1, 0))))
        rows = wald.independent_rows(rows @ bread @ rows.T, np.zeros(len(rows))) @ rows if len(rows) else rows
        covariance = rows @ bread @ filling @ bread @ rows.T
        wald.check_enough_clusters(len(rows), _freedom(optimum))
        tests.append(wald.joint_test(rows @ np.ravel(estimates), covariance, _of_slopes(optimum, chosen), rows[:, :0]))
    return tests
