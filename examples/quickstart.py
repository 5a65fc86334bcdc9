"""Fit the wine ratings, predict, and check where a model's probabilities are valid."""

import numpy as np
import pandas as pd

import jaxordinal as jo

wine = jo.datasets.wine()

# Each judge rated eight bottles, so each gets a random intercept.
fit = jo.fit("rating ~ temp + contact + (1 | judge)", wine)
print(fit.summary(), end="\n\n")
print(fit.odds_ratios().round(2), end="\n\n")

bottles = pd.DataFrame({"temp": ["cold", "warm"], "contact": ["no", "yes"]}, index=["cold, no", "warm, yes"])
print("Probabilities of each rating, averaged over judges")
print(fit.predict(bottles, random="average").round(3), end="\n\n")

# Let the effect of contact differ by cutpoint, and prove that the curves never cross.
partial = jo.fit("rating ~ temp + contact", wine, nonparallel="contact")
print("Slopes of contact, by cutpoint")
print(partial.params.filter(like="contact").round(3).to_string())
print(jo.check_validity(partial), end="\n\n")

# The same proof on arrays: the dummy for contact runs from 0 to 1.
thresholds = partial.params.iloc[:4].to_numpy()
slopes = partial.params.filter(like="contact").to_numpy()[None]
certificate = jo.certify(thresholds, slopes, jo.Box([0], [1]))
print(f"certify: valid = {certificate.valid}, smallest gap = {certificate.min_gap:.3f}", end="\n\n")

# Ordered thresholds do not make a model valid: with slopes 1 and -1, the gap is 2 + 2x.
scan = jo.sweep([-1.0, 1.0], [[1.0, -1.0]], jo.Grid(np.arange(-200, 201) / 100), first=401)
worst = jo.category_probs(jo.cumulative_logits([-1.0, 1.0], [[1.0, -1.0]], scan.worst_point))
print("Another model, with slopes 1 and -1, is not valid from -2 to 2.")
print(f"sweep: {scan.n_invalid} of {scan.n_points} points are invalid, those up to x = {scan.invalid_points.max():g}")
print(f"at x = {scan.worst_point[0]:g} the probabilities would be {np.asarray(worst).round(4)}")
