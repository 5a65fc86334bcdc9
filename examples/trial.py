"""A trial with repeated visits, from the fit to its table and figure, and the power of such a trial.

Pass a file name to save the figure.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxordinal as jo

STATES = ["ventilated", "in hospital", "limited at home", "well"]
WEEKS = [1, 2, 4, 8]


def simulated_trial(patients, seed):
    generator = np.random.default_rng(seed)
    people = pd.DataFrame({"id": range(patients), "arm": np.resize(["control", "drug"], patients)})
    people = people.assign(age=generator.normal(62, 11, patients).round(), health=generator.normal(0, 1.2, patients))
    visits = people.merge(pd.DataFrame({"week": WEEKS}), how="cross")
    latent = visits.eval("health + 0.3 * week + 0.15 * week * (arm == 'drug') - 0.04 * (age - 62)", engine="python")
    codes = np.searchsorted([-1.2, 0.6, 2.2], latent + generator.logistic(size=len(visits)))
    return visits.drop(columns="health").assign(state=pd.Categorical.from_codes(codes, STATES, ordered=True))


pd.set_option("display.precision", 3, "display.width", 120, "display.max_columns", 12)
trial = simulated_trial(240, seed=1)
plain = jo.fit("state ~ arm * week + (1 | id)", trial)
fit = jo.fit("state ~ arm * week + rcs(age, 4) + (1 | id)", trial)
print(jo.table(plain, fit, names=["Unadjusted", "Adjusted"], odds_ratios=True), end="\n\n")
print(jo.term_tests(fit, of="variables"), jo.term_tests(fit, of="nonlinear"), sep="\n", end="\n\n")

last = {"week": 8}
print("The risk difference for being at home in week 8")
print(jo.means(fit, "arm", kind="exceedance", y="limited at home", at=last, compare="reference"), end="\n\n")
print("The difference in mean state, by week")
print(jo.means(fit, "arm", kind="mean", at={"week": WEEKS}, compare="reference"), end="\n\n")
print("The chance that a patient on the drug does better than one on control")
print(wins := jo.marginal_effects(fit, "arm", kind="win", at={"week": WEEKS}), end="\n\n")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 3.6), layout="constrained")
jo.plot.levels(fit, "arm", at=last, ax=left)
jo.plot.curves(fit, "week", kind="exceedance", y="well", by="arm", ax=middle)
jo.plot.forest(wins, null=0.5, ax=right).set(xlabel="win probability")
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=90)

# Power: new responses from the fit, for the last visit of these patients, each analysed by itself.
final = trial[trial.week == 8]
rows, analysed = fit.design(final, "average"), jo.fit("state ~ arm + age", final).design().x
probs = fit.to_jax().probs(rows)


def rejects(key):
    result = jo.estimate(analysed, jax.random.categorical(key, jnp.log(probs)), len(STATES), errors=True)
    return result.converged & (abs(result.slopes[0] / result.se.slopes[0]) > 1.96)


print(f"Power of the last visit alone: {jax.vmap(rejects)(jax.random.split(jax.random.key(0), 500)).mean():.0%}")
