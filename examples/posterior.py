"""A Bayesian model with cutpoint-specific slopes in NumPyro. One call certifies all of its draws."""

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_value

import jaxordinal as jo

dose = jax.random.uniform(jax.random.key(0), (600, 1))
y = jo.sample(jax.random.key(1), jo.cumulative_logits(jnp.array([-1.0, 1.0]), jnp.array([[0.5, 1.2]]), dose))


def model():
    ordered = dist.TransformedDistribution(dist.Normal(0, 3).expand([2]), dist.transforms.OrderedTransform())
    thresholds = numpyro.sample("thresholds", ordered)
    slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([1, 2]).to_event(2))
    # It is NaN where curves cross at an observed row, and the sampler rejects such a move.
    numpyro.factor("y", jo.log_likelihood(thresholds, slopes, dose, y))


start = init_to_value(values={"thresholds": jnp.array([-1.0, 1.0]), "slopes": jnp.zeros((1, 2))})
sampler = MCMC(NUTS(model, init_strategy=start), num_warmup=300, num_samples=1000, progress_bar=False)
sampler.run(jax.random.key(2))
draws = sampler.get_samples()

certify_all = jax.vmap(jo.certify, (0, 0, None))
for name, box in {"the observed range": jo.Box(dose.min(), dose.max()), "doses up to 3": jo.Box(0.0, 3.0)}.items():
    valid = certify_all(draws["thresholds"], draws["slopes"], box).valid
    print(f"On {name}: {valid.mean():.0%} of draws are valid")
