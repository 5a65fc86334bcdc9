"""The model written out plainly in NumPy and SciPy. It shares no code with the package."""

import numpy as np
from scipy import optimize, special, stats

CDFS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda t: -np.expm1(-np.exp(t)),
    "loglog": lambda t: np.exp(-np.exp(-t)),
    "cauchit": stats.cauchy.cdf,
}


def probabilities(eta, family="cumulative", link="logit"):
    zeros, ones = np.zeros_like(eta[..., :1]), np.ones_like(eta[..., :1])
    if family == "cumulative":
        return np.diff(np.concatenate([zeros, CDFS[link](eta), ones], -1))
    if family == "continuation":
        stop = CDFS[link](eta)
        return np.concatenate([stop, ones], -1) * np.concatenate([ones, np.cumprod(1 - stop, -1)], -1)
    return special.softmax(np.concatenate([zeros, -(eta.cumsum(-1) if family == "adjacent" else eta)], -1), -1)


def log_probs(eta, y, **model):
    return np.log(
        np.take_along_axis(probabilities(eta, **model), np.broadcast_to(y[:, None], (*eta.shape[:-1], 1)), -1)[..., 0]
    )


def gradient(function, point, step=1e-5):
    return np.array(
        [(function(point + step * e) - function(point - step * e)) / (2 * step) for e in np.eye(len(point))]
    )


def hessian(function, point, step=1e-3):
    return gradient(lambda at: gradient(function, at, step), point, step)


def dense_laplace(row_log_probs, design):
    """The Laplace log-likelihood of rows whose locations move by design @ u, for u ~ N(0, I)."""

    def derivatives(shift, h=3e-3):
        at = [row_log_probs(shift + k * h) for k in (-2, -1, 0, 1, 2)]
        first = (at[0] - 8 * at[1] + 8 * at[3] - at[4]) / (12 * h)
        return at[2], first, (16 * (at[1] + at[3]) - at[0] - at[4] - 30 * at[2]) / (12 * h * h)

    u = np.zeros(design.shape[1])
    for _ in range(9):
        value, first, second = derivatives(design @ u)
        curvature = np.eye(len(u)) - design.T @ (second[:, None] * design)
        u = u + np.linalg.solve(curvature, design.T @ first - u)
    return value.sum() - u @ u / 2 - np.linalg.slogdet(curvature)[1] / 2, u, np.linalg.inv(curvature)


def integrated(row_log_probs, loadings, groups, points):
    """The exact marginal log-likelihood, by the trapezoid rule on a grid of each group's effects."""
    axis = np.linspace(-6, 6, points)
    u = np.reshape(np.meshgrid(*[axis] * loadings.shape[1]), (loadings.shape[1], -1)).T
    by_group = row_log_probs(u @ loadings.T) @ (groups[:, None] == np.unique(groups))
    log_weights = special.log_softmax(-(u * u).sum(1) / 2)
    return special.logsumexp(by_group + log_weights[:, None], axis=0).sum()


def constrained_fit(x, y, n_levels, points, **model):
    """The log-likelihood of the best fit with cutpoint-specific slopes that is valid at `points`, by SLSQP."""
    n_cuts = n_levels - 1

    def eta(params, at):
        return params[:n_cuts] - at @ params[n_cuts:].reshape(-1, n_cuts)

    def loss(params):
        observed = np.take_along_axis(probabilities(eta(params, x), **model), y[:, None], 1)
        return -np.log(observed).mean() if (observed > 0).all() else 1e3

    start = np.append(np.linspace(-1, 1, n_cuts), np.zeros(x.shape[1] * n_cuts))
    gaps = np.stack([np.diff(eta(e, points)).ravel() for e in np.eye(len(start))], 1)
    result = optimize.minimize(
        loss,
        start,
        method="SLSQP",
        jac="3-point",
        constraints=optimize.LinearConstraint(gaps, 0),
        options={"ftol": 1e-13, "maxiter": 500},
    )
    assert result.success
    return -result.fun * len(y)


def censored_fit(lo, hi, x, link):
    """The best log-likelihood, slopes, and number of ranges with mass, by SLSQP over all monotone thresholds.

    Mass may lie on every finite end and in every stretch between two. An infinite end opens the other.
    """
    lo, hi = np.asarray(lo)[:, None], np.asarray(hi)[:, None]
    ends = np.unique(np.append(lo, hi))
    ends = ends[np.isfinite(ends)]
    points = np.sort(np.concatenate([ends, (ends[1:] + ends[:-1]) / 2, [ends[0] - 1, ends[-1] + 1]]))
    inside = np.where(np.isinf(hi), points > lo, points >= lo) & np.where(np.isinf(lo), points < hi, points <= hi)
    # A point is needless if another lies in all of its rows' ranges.
    inside = inside[:, np.sort(np.unique(inside, axis=1, return_index=True)[1])]
    inside = inside[:, (inside[:, :, None] <= inside[:, None]).all(0).sum(1) == 1]
    n_cuts = inside.shape[1] - 1

    def loss(params):
        eta = params[:n_cuts].cumsum() - (x @ params[n_cuts:])[:, None]
        observed = (probabilities(eta, link=link) * inside).sum(1)
        return -np.log(observed).mean() if (observed > 0).all() else 1e3

    start = np.concatenate([[-2], np.full(n_cuts - 1, 3 / n_cuts), np.zeros(x.shape[1])])
    bounds = [(None, None), *[(0, None)] * (n_cuts - 1), *[(None, None)] * x.shape[1]]
    result = optimize.minimize(
        loss, start, method="SLSQP", jac="3-point", bounds=bounds, options={"ftol": 1e-14, "maxiter": 900}
    )
    assert result.success
    return -result.fun * len(x), result.x[n_cuts:], 2 + (result.x[1:n_cuts] > 1e-5).sum()
