"""Time the main jobs on JAX's default device at a few batch sizes, and check their answers against the CPU.

It needs no R and no network, and prints a Markdown table as it goes. Each job is first run at a
small size on both devices, which must agree. It then runs at full size under each batch size, and
those answers must agree with each other. Further batch sizes are left out when `--minutes` run short.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from workloads import Workload, simulate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a checkout that is not installed.

import jaxordinal as jo
from jaxordinal.runtime import tuning

CHECK_SHARE = 0.02  # Of the full size, at which the CPU is quick.
AGREEMENT = 1e-6
FACTORS = (1, 1 / 4, 4)  # Of the shipped sizes.


def table(rows, columns, **model):
    workload = Workload(rows, columns, **model)
    return workload.formula, pd.DataFrame(simulate(workload))


def fitting(formula, data, **options):
    def call():
        fit = jo.fit(formula, data, progress=False, **options)
        return np.concatenate([[fit.loglik / fit.n_obs], fit.params, fit.se])

    return call


def fixed(rows, _):
    return fitting(*table(rows, 20))


def constrained(rows, _):
    return fitting(*table(rows, 10), nonparallel=True, valid_on={f"x{i + 1}": (-200, 200) for i in range(10)})


def mixed(rows, _):
    return fitting(*table(rows, 5, random="(1 | g)", groups=(rows // 10,)))


def crossed(rows, _):
    return fitting(*table(rows, 1, random="(1 | g) + (1 | h)", **two_factors(rows)))


def absorbed(rows, _):
    return fitting(*table(rows, 5, **two_factors(rows)), absorb=["g", "h"])


def coded(rows, _):
    formula, data = table(rows, 3, terms="C(f)", factor=max(rows // 8000, 20))
    return fitting(formula, data)


def two_factors(rows):
    return {"groups": (rows // 25, max(rows // 200, 5)), "deviations": (0.35, 0.5)}


def streamed(rows, folder):
    formula, data = table(rows, 20)
    data.to_parquet(path := f"{folder}/{rows}.parquet", row_group_size=2**18)
    return fitting(formula, path)


def batched(rows, _):
    data = table(max(rows // 1000, 1) * 1000, 5)[1]
    x, y = data.drop(columns="y").to_numpy().reshape(-1, 1000, 5), data.y.to_numpy().reshape(-1, 1000) - 1

    def call():
        with jax.enable_x64(True):
            return np.ravel(jax.vmap(lambda x, y: jo.estimate(x, y, 5).slopes)(x, y))

    return call


def prediction(rows, _):
    formula, data = table(rows, 20)
    fit = jo.fit(formula, data[:4000], progress=False)
    return lambda: fit.predict(data).to_numpy()[::1000].ravel()


def network(weights, point):
    hidden = jnp.tanh(jnp.matmul(point, weights[0], precision="highest"))
    return jnp.arange(4.0) + jnp.matmul(hidden, weights[1], precision="highest")


def network_sweep(points, _):
    rng, axis = np.random.default_rng(0), np.linspace(-1, 1, round(points**0.25))
    weights = rng.normal(size=(4, 256)), rng.normal(size=(256, 4)) / 32

    def call():
        with jax.enable_x64(True):
            found = jo.sweep(jax.tree_util.Partial(network, weights), jo.Grid(*[axis] * 4), progress=False)
        return np.array([found.min_gap, found.n_invalid / found.n_points])

    return call


def linear_sweep(points, _):
    model, axis = simulate(Workload(10, 6, job="sweep", levels=6)), np.linspace(-1, 1, round(points ** (1 / 6)))

    def call():
        found = jo.sweep(model["thresholds"], model["slopes"], jo.Grid(*[axis] * 6), progress=False)
        return np.array([found.min_gap, found.n_invalid / found.n_points])

    return call


def proof(cells, _):
    """The budget runs out long before a network of 12 inputs is decided."""
    rng, box = np.random.default_rng(0), jo.Box(-np.ones(12), np.ones(12))
    weights = rng.normal(size=(12, 256)), rng.normal(size=(256, 4)) / 128

    def call():
        with jax.enable_x64(True):
            found = jo.certify(jax.tree_util.Partial(network, weights), box, max_cells=cells, tolerance=1e-9)
        return np.array([found.lower_bound <= found.min_gap], float)

    return call


JOBS = {
    fixed: 8_000_000,
    constrained: 2_000_000,
    mixed: 1_000_000,
    crossed: 1_000_000,
    absorbed: 4_000_000,
    coded: 4_000_000,
    streamed: 4_000_000,
    batched: 4_000_000,
    prediction: 4_000_000,
    network_sweep: 50_000_000,
    linear_sweep: 10**11,
    proof: 200_000,
}
WHOLE = {crossed, batched}  # These are one batch whatever the sizes.


def scaled(sizes, factor):
    names = (
        "batch_rows",
        "wide_batch_rows",
        "scattering_batch_rows",
        "budget",
        "prediction_rows",
        "prediction_numbers",
        "sweep_points",
        "counting_points",
        "proof_cells",
        "proof_numbers",
    )
    height, width = sizes.counting_tile
    changes = {name: int(getattr(sizes, name) * factor) for name in names}
    return replace(sizes, counting_tile=(int(height * factor), width), **changes)


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def difference(first, second):
    return float((np.abs(first - second) / (1 + np.abs(second))).max())


def run(job, size, folder, deadline):
    """The table's cells, and the largest disagreement. Other sizes are tried only while `deadline` allows."""
    platform = jax.default_backend()
    small = job(max(int(size * CHECK_SHARE), 5000), folder)
    with jax.default_device(jax.devices("cpu")[0]):
        tuning.BY_PLATFORM["cpu"] = tuning.CPU
        expected = small()
    tuning.BY_PLATFORM[platform] = tuning.ACCELERATOR
    worst, call = difference(small(), expected), job(size, folder)

    cells, reference, longest = [], None, 0.0
    for factor in FACTORS[:1] if job in WHOLE else FACTORS:
        if cells and time.perf_counter() + longest > deadline:
            break
        tuning.BY_PLATFORM[platform] = scaled(tuning.ACCELERATOR, factor)
        (answer, first), (_, later) = timed(call), timed(call)
        reference = answer if reference is None else reference
        worst, longest = max(worst, difference(answer, reference)), max(longest, first + later)
        cells += [f"{first:.3g} s"] * (not cells) + [f"{later:.3g} s"]
    return cells + [""] * (1 + len(FACTORS) - len(cells)), worst


def main():
    device = jax.devices()[0]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: {', '.join(job.__name__ for job in JOBS)}")
    parser.add_argument("--minutes", type=float, default=7)
    parser.add_argument(
        "--share", type=float, default=0.05 if device.platform == "cpu" else 1, help="of the full sizes"
    )
    settings = parser.parse_args()
    if unknown := set(settings.jobs) - {job.__name__ for job in JOBS}:
        parser.error(f"unknown jobs: {', '.join(unknown)}")
    jobs = [job for job in JOBS if job.__name__ in settings.jobs or not settings.jobs]
    end, agreed = time.perf_counter() + 60 * settings.minutes, True

    print(f"{device.device_kind}, jax {jax.__version__}, with an accelerator's sizes\n")
    print(f"| Job | Size | First call | {' | '.join(f'Sizes x {factor:g}' for factor in FACTORS)} | Disagreement |")
    print("|---" * (4 + len(FACTORS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for number, job in enumerate(jobs):
            now, size = time.perf_counter(), int(JOBS[job] * settings.share)
            if now > end:
                sys.exit(f"Out of time before: {' '.join(left.__name__ for left in jobs[number:])}")
            try:
                cells, worst = run(job, size, folder, now + (end - now) / (len(jobs) - number))
            except (jo.OrdinalError, ImportError) as error:  # The other jobs' figures are still wanted.
                cells, worst = [str(error), *[""] * len(FACTORS)], np.nan
            agreed &= worst <= AGREEMENT
            print(f"| {job.__name__} | {size:,} | {' | '.join(cells)} | {worst:.1e} |", flush=True)
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
