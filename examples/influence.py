"""The influence of each row on a slope: one gradient in the weights, in place of a refit for each row."""

import jax
import jax.numpy as jnp

import jaxordinal as jo

x = jax.random.normal(jax.random.key(0), (500, 2))
y = jo.sample(jax.random.key(1), jo.cumulative_logits(jnp.array([-1.0, 1.0]), jnp.array([0.8, -0.5]), x))
x, y = x.at[0, 0].set(6.0), y.at[0].set(0)  # a slip: a large value with the lowest response


@jax.jit
def slope(weights):
    return jo.estimate(x, y, 3, weights).slopes[0]


everyone = jnp.ones(500)
influence = jax.grad(slope)(everyone)
row = jnp.abs(influence).argmax()
refitted = slope(everyone.at[row].set(0)) - slope(everyone)
print(f"The most influential row is {row}.")
print(f"Without it the slope should move by {-influence[row]:.3f}, and a refit moves it by {refitted:.3f}.")
assert abs(refitted + influence[row]) < 0.1 * abs(refitted)
