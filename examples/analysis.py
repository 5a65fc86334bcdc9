"""One clustered data set, from the first fit to a conclusion. Pass a file name to save the pictures."""

import sys

import matplotlib.pyplot as plt

import jaxordinal as jo

wine = jo.datasets.wine()

# 1. Do the judges differ? If so, their ratings are not independent.
fit = jo.fit("rating ~ temp + contact + (1 | judge)", wine)
fits = fit.update(formula="rating ~ temp + contact"), fit, fit.update(formula="rating ~ temp * contact + (1 | judge)")
print(jo.compare(*fits).drop(columns="formula").round(4).to_string(), end="\n\n")

# 2. Does one odds ratio for each treatment describe every cutpoint?
parallel = jo.proportional_odds_test(fit)
print(parallel.round(3), end="\n\n")
print(jo.scores(fit).round(3).to_string(), end="\n\n")

# 3. How large are the effects: for one judge, and across judges?
print(fit.confint(method="profile").iloc[4:].round(2), end="\n\n")
effects = jo.marginal_effects(fit, "temp")
print(effects.round(3), end="\n\n")

ratio, top = fit.odds_ratios().loc["temp[T.warm]"], effects.iloc[-1]
print(
    f"For a given judge, warm grapes multiply the odds of a more bitter rating by {ratio.odds_ratio:.0f} "
    f"(95% interval {ratio.lower:.0f} to {ratio.upper:.0f}).\nAcross judges, they raise the chance of the top rating "
    f"by {top.estimate:.2f} ({top.lower:.2f} to {top.upper:.2f}).\nThe data do not contradict proportional odds "
    f"(score test, p = {parallel.p_value['overall']:.2f})."
)

figure, axes = plt.subplots(2, 3, figsize=(14, 7.5), layout="constrained")
jo.plot.probabilities(fit, "temp", ax=axes[0, 0])
jo.plot.slopes(fit, "contact", ax=axes[0, 1])
jo.plot.odds_ratios(fit, ax=axes[0, 2])
jo.plot.modes(fit, ax=axes[1, 0])
jo.plot.calibration(fit, "bottle", ax=axes[1, 1])
jo.plot.residuals(fit, "temp", ax=axes[1, 2])
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=80)
