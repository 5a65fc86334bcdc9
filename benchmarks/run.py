"""Run the workloads beside the peers that are installed, and print a Markdown table of ratios.

Every contender runs in a new process on the same data. JAX uses a GPU if it finds one.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from workloads import CANDIDATES, CHECKED_CANDIDATES, WORKLOADS, simulate, write_parquet

HERE = Path(__file__).resolve().parent
R_PEERS = {"clm", "clm_loop", "clm_predict", "orm_formula", "marginaleffects", "clmm", "orm", "vglm", "glmmTMB"}
R_PEERS |= {"svyolr", "orm_censored", "fixest", "clm_screen", "avg_comparisons", "glmnet"}
OTHER_MODELS = {
    "glmmTMB": "binary glmmTMB",
    "gpboost": "binary GPBoost",
    "glmnet": "glmnet on expanded rows",
    "fixest": "binary fixest",
    "multinomial": "multinomial LogisticRegression",
    "edi_mixed": "edi (20 fixed nodes)",
}  # their optima cannot be compared
AGREEMENT = 0.01  # of log-likelihoods
CLOSENESS = {
    "sweep": 0,
    "predict": 1e-5,
    "log_prob": 1e-4,
    "effects": 1e-3,
    "means": 1e-3,
    "screen": 1e-4,
    "survey": 1e-3,
    "bootstrap": 0.1,
}  # of other answers, relative


def measure(contender, name, folder, settings):
    """The contender's result, or None if it is not installed."""
    workload, ours = WORKLOADS[name], contender == WORKLOADS[name].job
    repeats = [str(settings.runs + ours), str(settings.seconds)]
    if contender in R_PEERS:
        model = {"family": "cumulative", "link": "logit", "nonparallel": False} | workload.options
        options = [str(model[option]) for option in ("family", "link", "nonparallel")]
        command = [settings.rscript, HERE / "peers.R", contender, folder, *repeats, workload.formula, *options]
    else:
        command = [
            sys.executable if ours or contender in ("numpyro", "multinomial") else settings.peer_python,
            HERE / "contenders.py",
            contender,
            name,
            folder,
            *repeats,
        ]
    if not shutil.which(command[0]):
        return None
    unwanted = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR")
    environment = {key: value for key, value in os.environ.items() if key not in unwanted}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode and not ours and "No module named" in process.stderr:
        return None
    if process.returncode:
        sys.exit(f"{contender} failed on {name}:\n{process.stderr[-4000:]}")
    result = json.loads(process.stdout.splitlines()[-1])
    scaled_up = CANDIDATES / CHECKED_CANDIDATES if contender == "clm_screen" else 1
    return result | {"best": scaled_up * min(result["times"][ours:])}


def export(workload, rscript, folder):
    """A real table's columns, or None if R or the package that holds it is not installed."""
    path = Path(folder, "table.csv")
    command = [rscript, "-e", f"write.csv({workload.real}, commandArgs(TRUE), row.names = FALSE, quote = FALSE)", path]
    if not shutil.which(rscript) or subprocess.run(command, capture_output=True).returncode:
        return None
    table = np.genfromtxt(path, delimiter=",", names=True, dtype=None)
    return {name: table[name] for name in table.dtype.names}


def compare(name, ours, peers, earlier):
    """The table's last cells, and whether the optima agree."""
    workload, agreed = WORKLOADS[name], True
    likelihoods = workload.job not in CLOSENESS
    for peer, result in peers.items():
        lead = ours["answer"] - result["answer"]
        if peer not in OTHER_MODELS and not (
            lead > -AGREEMENT if likelihoods else abs(lead) <= CLOSENESS[workload.job] * result["answer"]
        ):
            print(f"{name}: jaxordinal found {ours['answer']}, but {peer} found {result['answer']}", file=sys.stderr)
            agreed = False
        elif peer not in OTHER_MODELS and likelihoods and lead > AGREEMENT:
            print(f"{name}: {peer} stopped {lead:.3g} short of the maximum", file=sys.stderr)
    if workload.baseline in earlier:
        return (
            f"{ours['best'] / earlier[workload.baseline]['best']:.3g} x the time of `{workload.baseline}`",
            "",
            agreed,
        )
    if not peers:
        return "", "", agreed
    ranked = sorted(peers, key=lambda peer: peers[peer]["best"])
    times = ", ".join(f"{OTHER_MODELS.get(peer, peer)} {seconds(peers[peer]['best'])}" for peer in ranked)
    return times, f"{peers[ranked[0]]['best'] / ours['best']:.1f}" if agreed else "optima differ", agreed


def seconds(value):
    return f"{1000 * value:.3g} ms" if value < 0.1 else f"{value:.3g} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all but the optional ones of {', '.join(WORKLOADS)}")
    parser.add_argument("--rscript", default="Rscript", help="the R that has the peers")
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--runs", type=int, default=2, help="the fewest timed runs, besides jaxordinal's first call")
    parser.add_argument("--seconds", type=float, default=2, help="short jobs repeat for this long")
    settings = parser.parse_args()
    if unknown := set(settings.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")

    compileall.compile_dir(HERE.parent / "jaxordinal", quiet=1)  # An installed package has its bytecode.
    print("| Workload | First call | Later calls | Peak MB | Recompiled | Peers | Times as fast |\n" + "|---" * 7 + "|")
    results, all_agreed = {}, True
    for name in settings.workloads or [name for name, workload in WORKLOADS.items() if not workload.optional]:
        workload = WORKLOADS[name]
        wanted = () if settings.no_peers else workload.peers
        with tempfile.TemporaryDirectory() as folder:
            data = export(workload, settings.rscript, folder) if workload.real else simulate(workload)
            if data is None:
                print(f"{name}: skipped, as R could not export its table", file=sys.stderr)
                continue
            for column, values in data.items():
                np.save(Path(folder, column), values)
                if R_PEERS.intersection(wanted):
                    for_r = values[:CHECKED_CANDIDATES] if column == "candidates" else values
                    for_r.astype(float).tofile(Path(folder, f"{column}.f64"))
            if workload.job in ("stream", "score_files"):
                write_parquet(workload, folder)
            ours = results[name] = measure(workload.job, name, folder, settings)
            peers = {peer: result for peer in wanted if (result := measure(peer, name, folder, settings))}
        times, ratio, agreed = compare(name, ours, peers, results)
        all_agreed &= agreed
        cells = [
            seconds(ours["times"][0]),
            seconds(ours["best"]),
            f"{ours['megabytes']:.0f}",
            ours.get("recompiled", ""),
        ]
        print(f"| `{name}` | {' | '.join(map(str, cells))} | {times} | {ratio} |", flush=True)
    devices = {result["device"] for result in results.values() if "device" in result}
    print(f"\n{', '.join(devices)}, {os.cpu_count()} cores")
    sys.exit(not all_agreed)


if __name__ == "__main__":
    main()
