"""From a crossing to each remedy. Pass a file name to save the pictures, which need the `plot` extra."""

import sys

import matplotlib.pyplot as plt
import pandas as pd

import jaxordinal as jo

# A made-up trial, in which higher doses make the outcome less often "same".
outcomes = ["worse", "same", "better"]
tallies = {
    ("drug", 0): (18, 44, 18),
    ("drug", 15): (16, 32, 32),
    ("drug", 30): (15, 21, 44),
    ("placebo", 0): (22, 38, 20),
    ("placebo", 15): (26, 27, 27),
    ("placebo", 30): (32, 14, 34),
}
trial = pd.DataFrame(
    [(arm, dose, outcome, n) for (arm, dose), row in tallies.items() for outcome, n in zip(outcomes, row, strict=True)],
    columns=["arm", "dose", "outcome", "n"],
)
model = {"formula": "outcome ~ dose * arm", "data": trial, "levels": outcomes, "weights": "n"}
planned = {"dose": (0, 80)}

free = jo.fit(**model, nonparallel=True)
print("On the doses that were tried:", jo.check_validity(free), sep="\n", end="\n\n")
print("On the doses that are planned:", jo.check_validity(free, planned, draws=2000), sep="\n", end="\n\n")

remedies = {
    "as it was": free,
    "constrained to the planned doses": jo.fit(**model, nonparallel=True, valid_on=planned),
    "shrunk towards shared slopes": jo.fit(**model, nonparallel=True, penalty=jo.Ridge(differences=300)),
    "with shared slopes": jo.fit(**model),
    "in the adjacent family": jo.fit(**model, nonparallel=True, family="adjacent"),
}
for name, fit in remedies.items():
    print(f"{name:34} log-likelihood {fit.loglik:.2f}, valid: {jo.check_validity(fit, planned).valid}")

figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
jo.plot.cumulative(free, "dose", planned, ax=axes[0])
jo.plot.cumulative(remedies["constrained to the planned doses"], "dose", planned, ax=axes[1])
jo.plot.validity(jo.check_validity(free, planned, grid=200, map_axes=("dose", "arm")), ax=axes[2])
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=90)
