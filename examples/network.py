"""An Equinox network with an ordinal head, trained by Optax on minibatches."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxordinal as jo

data_key, label_key, body_key, order_key = jax.random.split(jax.random.key(0), 4)
x = jax.random.uniform(data_key, (6000, 2), minval=-2, maxval=2)
location, spread = 3 * jnp.sin(2 * x[:, :1]), jnp.exp(x[:, 1:] / 2)
truth = spread * jnp.array([[-1.5, 0.0, 1.5]]) - location
y = jo.sample(label_key, truth)
train, test = slice(5000), slice(5000, None)


class Rater(eqx.Module):
    body: eqx.nn.MLP
    head: jo.Head

    def loss(self, x, y):
        return self.head.loss(jax.vmap(self.body)(x), y)


# The head starts at the class frequencies. With nonparallel=True, the features also move its gaps.
body = eqx.nn.MLP(2, 8, width_size=32, depth=2, activation=jnp.tanh, key=body_key)
model = Rater(body, jo.Head.init(jnp.bincount(y[train]), features=8, nonparallel=True))
optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 1000))
state = optimizer.init(eqx.filter(model, eqx.is_array))


@eqx.filter_jit
def step(model, state, rows):
    updates, state = optimizer.update(eqx.filter_grad(Rater.loss)(model, x[rows], y[rows]), state)
    return eqx.apply_updates(model, updates), state


before = model.loss(x[test], y[test])
for rows in jax.device_get(jax.random.randint(order_key, (1000, 128), 0, 5000)):
    model, state = step(model, state, rows)
after, best = model.loss(x[test], y[test]), -jo.log_prob(jnp.zeros(3), -truth[test], y[test]).mean()
print(f"Test loss: {before:.3f} at the start, {after:.3f} trained, {best:.3f} for the true model")
assert after < best + 0.03

# Its curves cannot cross, even far outside the training data.
grid = jo.Grid(*[jnp.linspace(-100, 100, 1000)] * 2)
scan = jo.sweep(lambda point: model.head.logits(model.body(point)), grid)
print(f"Crossings among {scan.n_points:,} points: {scan.n_invalid}")
