"""Time one contender on one workload, in a process of its own, and print the result as JSON.

Each contender prepares its input untimed, and returns the call to time. That call returns what
the contenders must agree on: the log-likelihood, a sweep's number of invalid points, the
effects' mean |z|, or a bootstrap's or a survey's errors.
"""

import importlib
import json
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from workloads import CHECKED_CANDIDATES, WORKLOADS

BATCH = 1000


def matrix(workload, data, order="C"):
    if workload.entries:
        from scipy import sparse

        entries = data["values"].ravel(), data["columns"].ravel(), workload.entries * np.arange(workload.rows + 1)
        return sparse.csr_array(entries, (workload.rows, workload.columns)).tocoo().tocsr()  # Repeats are summed.
    return np.array([data[f"x{i + 1}"] for i in range(workload.columns)]).T.copy(order)


def table(workload, data):
    import pandas as pd

    frame = pd.DataFrame(data | ({"f": np.char.add("level ", data["f"].astype(str))} if "f" in data else {}))
    data.clear()
    return frame if workload.library == "pandas" else importlib.import_module(workload.library).DataFrame(frame)


def fit(workload, data):
    import jaxordinal as jo

    frame, run_fit = table(workload, data), jo.fit

    def call(rows=None):
        result = run_fit(workload.formula, frame[:rows] if rows else frame, progress=False, **workload.options)
        assert np.isfinite(result.se).all()
        return result.loglik

    return call


def firth(workload, data):
    import jaxordinal as jo

    return fit(replace(workload, options={"penalty": jo.Firth()}), data)


def path(workload, data):
    """The number of slopes that are not 0 at the end."""
    import jaxordinal as jo

    frame, run_path = table(workload, data), jo.path
    return lambda: int(
        np.count_nonzero(run_path(workload.formula, frame, progress=False, **workload.options).params.iloc[-1, 4:])
    )


def survey(workload, data):
    """The sum of the slopes' errors, in which the design counts."""
    import jaxordinal as jo

    frame, run_fit, design = table(workload, data), jo.fit, jo.Survey("w", "stratum", "id")
    return lambda: float(run_fit(workload.formula, frame, survey=design, progress=False).se[-workload.columns :].sum())


def sklearn(workload, data):
    from jaxordinal.sklearn import OrdinalRegression

    x, y = matrix(workload, data), data["y"]
    data.clear()
    return lambda: OrdinalRegression(1 if workload.entries else 0).fit(x, y).fit_.loglik


def multinomial(workload, data):
    """scikit-learn's, with its default penalty and tolerance, run until it converges."""
    from sklearn.linear_model import LogisticRegression

    x, y = matrix(workload, data), data["y"]
    return lambda: float(LogisticRegression(max_iter=1000).fit(x, y).n_iter_[0])


def arrays(workload, data):
    import jax

    import jaxordinal as jo

    jax.config.update("jax_enable_x64", True)
    x, y = jax.device_put((matrix(workload, data), data["y"] - 1))
    data.clear()
    return lambda: total_loglik(jo.estimate(x, y, workload.levels))


def gram(workload, data):
    """The machine's limit for one pass over the data."""
    x = matrix(workload, data)
    return lambda: float((x.T @ x)[0, 0])


def predict(workload, data):
    """One row of a small table, or all of a large one."""
    import jaxordinal as jo

    frame = table(workload, data)
    result, new = jo.fit(workload.formula, frame, progress=False), frame if len(frame) > 1000 else frame[:1]
    return lambda: float(result.predict(new).to_numpy()[:, 0].mean())


def stream(workload, data):
    import jaxordinal as jo

    return lambda: jo.fit(workload.formula, data["folder"], progress=False, **workload.options).loglik


def score_files(workload, data):
    """The size of the file of probabilities."""
    import jaxordinal as jo

    result = jo.fit(workload.formula, Path(data["folder"], "0.parquet"), progress=False)
    files, target = sorted(Path(data["folder"]).glob("*.parquet")), Path(data["folder"], "scores.out")
    return lambda: result.predict(files, to=target) or target.stat().st_size


def log_prob(workload, data):
    import jaxordinal as jo

    return value_and_gradient(jo.log_prob, workload, data)


def numpyro(workload, data):
    from numpyro.distributions import OrderedLogistic

    return value_and_gradient(lambda cuts, location, y: OrderedLogistic(location, cuts).log_prob(y), workload, data)


def value_and_gradient(function, workload, data):
    """Of the summed log-probabilities in float32, in the thresholds and in every location."""
    import jax
    import jax.numpy as jnp

    given = jnp.linspace(-1.5, 1.5, workload.levels - 1), jnp.asarray(data["x1"]), jnp.asarray(data["y"] - 1)
    both = jax.jit(jax.value_and_grad(lambda *given: -function(*given).sum(), (0, 1)))
    return lambda: float(jax.block_until_ready(both(*given))[0])


def fitted(workload, data):
    import jaxordinal as jo

    return jo, jo.fit(workload.formula, table(workload, data), progress=False, **workload.options)


def score_test(workload, data):
    jo, result = fitted(workload, data)
    return lambda: float(jo.proportional_odds_test(result).statistic["overall"])


def effects(workload, data):
    jo, result = fitted(workload, data)
    return lambda: float(jo.marginal_effects(result).eval("abs(estimate / se)").mean())


def means(workload, data):
    jo, result = fitted(workload, data)
    return lambda: float(jo.means(result, "f", compare="pairwise").eval("abs(estimate / se)").mean())


def bootstrap(workload, data):
    jo, result = fitted(workload, data)
    return lambda: float(jo.bootstrap(result, BATCH, progress=False).se.mean())


def batch(workload, data):
    import jax

    import jaxordinal as jo

    jax.config.update("jax_enable_x64", True)
    x, y = matrix(workload, data).reshape(BATCH, -1, workload.columns), data["y"].reshape(BATCH, -1) - 1
    fit_all = jax.jit(jax.vmap(lambda x, y: jo.estimate(x, y, workload.levels)))
    return lambda: total_loglik(fit_all(x, y))


def screen(workload, data):
    """The mean |z| of each candidate column, when it alone is added to the shared ones."""
    import jax
    import jax.numpy as jnp

    import jaxordinal as jo

    jax.config.update("jax_enable_x64", True)
    given = matrix(workload, data), data["candidates"], data["y"] - 1

    @jax.jit
    def z_of_all(shared, candidates, y):
        start = None
        if workload.options["warm"]:
            base = jo.estimate(shared, y, workload.levels)
            start = base.thresholds, jnp.append(base.slopes, 0)

        def z_of(candidate):
            result = jo.estimate((shared, candidate), y, workload.levels, errors=True, start=start)
            return jnp.where(result.converged, result.slopes[-1] / result.se.slopes[-1], jnp.nan)

        return jax.vmap(z_of)(candidates)

    return lambda: mean_z(z_of_all(*given))


def screen_by_fit(workload, data):
    import jaxordinal as jo

    candidates, frame = data.pop("candidates"), table(workload, data)

    def z_of(candidate):
        result = jo.fit(f"{workload.formula} + candidate", frame.assign(candidate=candidate), progress=False)
        return result.params["candidate"] / result.se["candidate"]

    return lambda: mean_z([z_of(candidate) for candidate in candidates])


def mean_z(z):
    assert np.isfinite(z).all()
    return float(np.abs(z)[:CHECKED_CANDIDATES].mean())


def resident(workload, data):
    """`estimate` in float64 on arrays that are made on the device."""
    import jax

    import jaxordinal as jo

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def make(first, second):
        x = jax.random.normal(first, (workload.rows, workload.columns), "float32").astype("float64")
        latent = x.sum(1) / workload.columns**0.5 + jax.random.logistic(second, (workload.rows,))
        return x, (latent[:, None] > np.linspace(-1.5, 1.5, workload.levels - 1)).sum(1, dtype="int32")

    x, y = jax.block_until_ready(make(*jax.random.split(jax.random.key(0))))
    return lambda: total_loglik(jo.estimate(x, y, workload.levels))


def total_loglik(estimates):
    assert np.all(estimates.converged)
    return float(np.sum(np.asarray(estimates.loglik)))


def sweep(workload, data):
    import jaxordinal as jo

    given = data["thresholds"], data["slopes"], jo.Grid(*data["axes"])
    return lambda: int(np.sum(jo.sweep(*given, progress=False).n_invalid))


def proof(workload, data):
    from proofs import network_with_gap

    import jaxordinal as jo

    function, box = network_with_gap(workload.columns, workload.rows, 1.0)
    return lambda: float(jo.certify(function, box).valid)


def numpy_draws(workload, data):
    """One matrix product for each draw and each 20,000 points, which stay in the cache. They are built once."""
    at_zero, tilt = np.diff(data["thresholds"]), np.diff(data["slopes"]).swapaxes(1, 2).copy()

    def call():
        points, invalid = np.reshape(np.meshgrid(*data["axes"], indexing="ij"), (len(data["axes"]), -1)), 0
        for start in range(0, points.shape[1], 20_000):
            some = points[:, start : start + 20_000].copy()
            for own, tilts in zip(at_zero, tilt, strict=True):
                invalid += int(np.count_nonzero((tilts @ some > own[:, None]).any(0)))
        return invalid

    return call


def numpy_sweep(workload, data):
    """One matrix product for each 100,000 points, whose trailing coordinates are built once."""
    at_zero, tilt, axes = np.diff(data["thresholds"]), np.diff(data["slopes"]).T.copy(), data["axes"]

    def call():
        points = np.empty((len(axes), 10**5))
        points[-5:] = np.reshape(np.meshgrid(*axes[-5:], indexing="ij"), (5, -1))
        invalid, least = 0, np.inf
        for leading in np.reshape(np.meshgrid(*axes[:-5], indexing="ij"), (len(axes) - 5, -1)).T:
            points[:-5] = leading[:, None]
            gaps = (at_zero[:, None] - tilt @ points).min(0)
            invalid, least = invalid + int(np.count_nonzero(gaps < 0)), min(least, gaps.min())
        return invalid

    return call


def edi(workload, data):
    from edi_kernels import fast_ordinal_regression

    x, y = matrix(workload, data, "F"), data["y"].astype(float)
    return lambda: -fast_ordinal_regression(x, y, optimization_alg="newton_raphson")["neg_loglik"]


def edi_batch(workload, data):
    from edi_kernels import fast_ordinal_regression

    xs = [np.asfortranarray(x) for x in np.split(matrix(workload, data), BATCH)]
    ys = np.split(data["y"].astype(float), BATCH)
    return lambda: -sum(fast_ordinal_regression(x, y)["neg_loglik"] for x, y in zip(xs, ys, strict=True))


def edi_mixed(workload, data):
    from edi_kernels import fast_ordinal_glmm

    order = np.argsort(data["g"], kind="stable")
    x = np.asfortranarray(matrix(workload, data)[order])
    y, g = (data[name][order].astype(np.int32) for name in "yg")
    return lambda: -fast_ordinal_glmm(x, y, g, workload.levels, 0)["neg_loglik"]


def gpboost(workload, data):
    """On the response split at its median, with standard errors."""
    from gpboost import GPModel

    x, groups = (
        np.column_stack([np.ones(workload.rows), matrix(workload, data)]),
        np.column_stack([data["g"], data["h"]]),
    )
    y = 1.0 * (data["y"] > np.median(data["y"]))

    def call():
        model = GPModel(group_data=groups, likelihood="bernoulli_logit")
        model.fit(y=y, X=x)
        assert np.isfinite(model.get_coef(std_err=True)).all(axis=None)
        return -model.get_current_neg_log_likelihood()

    return call


def statgpu(workload, data):
    from statgpu.linear_model import OrderedLogitRegression

    x, y = matrix(workload, data), data["y"] - 1
    model = OrderedLogitRegression(n_categories=workload.levels, compute_inference=True, C=np.inf)
    return lambda: float(model.fit(x, y).loglikelihood)


def peak_megabytes():
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would report the parent's peak, if that was higher
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def compilations(call):
    import jax.monitoring

    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    call()
    return sum("backend_compile" in name for name in events)


def main(contender, name, folder, runs, seconds):
    workload = WORKLOADS[name]
    data = {path.stem: np.load(path) for path in Path(folder).glob("*.npy")}
    call = globals()[contender](workload, data or {"folder": folder})
    times = []
    while len(times) < int(runs) or (sum(times[1:]) < float(seconds) and len(times) < 2000):
        start = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - start)
    result = {"times": times, "answer": answer, "megabytes": peak_megabytes()}
    if contender == "fit":
        result["recompiled"] = compilations(lambda: call(int(0.93 * workload.rows)))
    if "jax" in sys.modules:
        result["device"] = f"jax {sys.modules['jax'].__version__} on {sys.modules['jax'].devices()[0].device_kind}"
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
