"""A ridge penalty, tuned by the gradient of a validation loss through the fit."""

import jax
import jax.numpy as jnp
import optax

import jaxordinal as jo

x_key, slope_key, y_key = jax.random.split(jax.random.key(0), 3)
x = jax.random.normal(x_key, (1150, 40))
y = jo.sample(y_key, jo.cumulative_logits(jnp.array([-1.0, 0, 1]), 0.2 * jax.random.normal(slope_key, (40,)), x))
train, validate = slice(150), slice(150, None)


@jax.jit
def validation_loss(log_strength):
    fit = jo.estimate(x[train], y[train], 4, penalty=jo.Ridge(jnp.exp(log_strength)))
    loss = -jo.log_likelihood(fit.thresholds, fit.slopes, x[validate], y[validate]) / 1000
    return jnp.where(fit.converged, loss, jnp.nan)


optimizer, gradient = optax.adam(optax.linear_schedule(0.3, 0.02, 80)), jax.jit(jax.grad(validation_loss))
log_strength = jnp.zeros(())
state, before = optimizer.init(log_strength), validation_loss(log_strength)
for _ in range(80):
    update, state = optimizer.update(gradient(log_strength), state)
    log_strength = optax.apply_updates(log_strength, update)

after = validation_loss(log_strength)
assert after < min(before, validation_loss(log_strength - 0.5), validation_loss(log_strength + 0.5))
print(f"Validation loss fell from {before:.3f} to {after:.3f}, at a strength of {jnp.exp(log_strength):.0f}.")
print("The slopes were drawn with variance 0.04, for which the best strength is about 25.")
