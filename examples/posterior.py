"""A Bayesian model in NumPyro, whose cutpoint-specific slopes are valid on a whole box in every draw."""

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive, log_likelihood

import jaxordinal as jo
from jaxordinal.numpyro import Ordinal, ValidOnBox

box = jo.Box(jnp.full(3, -1.0), jnp.full(3, 1.0))
x = jax.random.uniform(jax.random.key(0), (500, 3), minval=-1, maxval=1)
true_slopes = jnp.array([[0.4, 0.8, 1.2, 1.6], [-1.0, -1.0, -1.0, -1.0], [0.3, 0.0, -0.3, 0.0]])
y = jo.sample(jax.random.key(1), jo.cumulative_logits(jnp.array([-1.5, -0.5, 0.5, 1.5]), true_slopes, x))


def model(x, y=None):
    # Row 0 holds the thresholds, and each other row a column's slopes. The sampler moves freely and meets no wall.
    free = dist.Normal(0, 2).expand([4, 4]).to_event(2)
    coefficients = numpyro.sample("coefficients", dist.TransformedDistribution(free, ValidOnBox(box)))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", Ordinal(jo.cumulative_logits(coefficients[0], coefficients[1:], x)), obs=y)


sampler = MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)
sampler.run(jax.random.key(2), x, y)
draws = sampler.get_samples()
thresholds, slopes = draws["coefficients"][:, 0], draws["coefficients"][:, 1:]

valid = jax.vmap(jo.certify, (0, 0, None))(thresholds, slopes, box).valid
print(f"Divergences: {sampler.get_extra_fields()['diverging'].sum()}. Certified: {valid.sum()} of {len(valid)} draws")
print("Mean slopes of the first column:", slopes[:, 0].mean(0).round(2))

replicated = Predictive(model, draws)(jax.random.key(3), x)["y"]
print(f"Share of the top level: {(y == 4).mean():.2f} observed, {(replicated == 4).mean():.2f} replicated")
print("Pointwise log-likelihoods:", log_likelihood(model, draws, x, y)["y"].shape)
