"""What a new user waits for: the import and the first fits. Each is the median of five new processes."""

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

FORMULAS = [
    *("temp", "contact", "temp + contact", "temp * contact", "temp + bottle", "temp + C(judge)", "C(bottle)", "1"),
    *("temp + contact + judge", "temp * judge", "poly(judge, 2) + temp", "bs(judge, df=4) + contact"),
    *("np.log(bottle) + contact", "center(bottle) * contact", "I(judge ** 2) + judge", "C(judge) + C(bottle)"),
    *("temp:contact", "contact * C(judge > 4)", "scale(judge) + temp", "cr(bottle, df=3, constraints='center')"),
]
WINE = "import jaxordinal as jo; wine = jo.datasets.wine().astype({'judge': int, 'bottle': int})"
JOBS = {
    "`import jaxordinal`, after jax and optax": ("import jax, optax", "import jaxordinal"),
    "The first wine fit": (WINE, "jo.fit('rating ~ temp + contact', wine)"),
    "The first mixed wine fit": (WINE, "jo.fit('rating ~ temp + contact + (1 | judge)', wine)"),
    f"{len(FORMULAS)} formulas on the wine data": (
        WINE,
        f"[jo.fit('rating ~ ' + terms, wine) for terms in {FORMULAS}]",
    ),
}


def seconds(setup, job):
    code = f"import time; {setup}; start = time.perf_counter(); {job}; print(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    compileall.compile_dir(Path(__file__).parents[1] / "jaxordinal", quiet=1)  # An installed package has its bytecode.
    print("| In a new process | Seconds |\n|---|---|")
    for name, job in JOBS.items():
        print(f"| {name} | {statistics.median(seconds(*job) for _ in range(5)):.2f} |", flush=True)
