"""Flax, Equinox and NumPyro, as their users drive them."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from flax import linen, nnx, serialization
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import distributions as dist
from numpyro.infer import Predictive, log_likelihood
from orbax import checkpoint
from samples import MODELS, simulated

import jaxordinal as jo
from jaxordinal.nnx import Head
from jaxordinal.numpyro import Ordinal, ValidOnBox


@pytest.fixture(autouse=True)
def _rank_promotion():
    """The frameworks' own layers rely on it."""
    with jax.numpy_rank_promotion("allow"):
        yield


def rater(seed, **options):
    return nnx.Sequential(nnx.Linear(2, 4, rngs=nnx.Rngs(seed)), Head([1, 1, 1, 1], features=4, **options))


def test_an_nnx_network_trains_to_the_fit_and_resumes_from_a_checkpoint(tmp_path):
    data = simulated(1)
    x, y = (data[["x", "z"]].to_numpy(np.float32) - np.float32([0, 2])), data.y.to_numpy()
    schedule = optax.adam(optax.cosine_decay_schedule(0.05, 600))

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: model.layers[1].loss(model.layers[0](x), y))(model)
        optimizer.update(model, gradients)
        return loss

    first, second = ((model, nnx.Optimizer(model, schedule, wrt=nnx.Param)) for model in map(rater, (0, 1)))
    for _ in range(20):
        step(*first)
    with checkpoint.StandardCheckpointer() as keeper:
        keeper.save(tmp_path / "state", nnx.state(first))
        keeper.wait_until_finished()
        nnx.update(second, keeper.restore(tmp_path / "state", nnx.state(second)))
    assert step(*second) == step(*first)
    for _ in range(580):
        loss = step(*second)
    assert float(loss) == pytest.approx(-jo.fit("y ~ x + z", data).loglik / len(y), rel=1e-4)


def test_a_head_in_linen_is_saved_and_restored():
    class Rater(linen.Module):
        @linen.compact
        def __call__(self, x):
            return self.param("head", lambda _: jo.Head.init([3, 2, 1], 4)).probs(linen.Dense(4)(x))

    blank = Rater().init(jax.random.key(0), jnp.ones((5, 2)))
    trained = jax.tree.map(lambda leaf: leaf + 0.3, blank)
    restored = serialization.from_bytes(blank, serialization.to_bytes(trained))
    assert_array_equal(Rater().apply(restored, jnp.ones((5, 2))), Rater().apply(trained, jnp.ones((5, 2))))


@pytest.mark.parametrize(
    "network",
    [
        lambda seed: eqx.nn.MLP(2, 3, 8, 1, key=jax.random.key(seed)),
        lambda seed: nnx.Sequential(
            nnx.Linear(2, 8, rngs=nnx.Rngs(seed)), nnx.relu, nnx.Linear(8, 3, rngs=nnx.Rngs(9))
        ),
    ],
)
def test_a_module_is_swept_and_compiled_once(network, compilations):
    axis = np.linspace(-9, 9, 50, dtype=np.float32)
    points, counts = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2), []
    for seed in range(3):
        model = network(seed)
        expected, before = (np.diff(jax.vmap(model)(points)) < 0).any(1).sum(), len(compilations)
        counts.append(jo.sweep(model, jo.Grid(axis, axis)).n_invalid)
        assert counts[-1] == expected
        assert seed == 0 or len(compilations) == before
    assert len(set(counts)) > 1


def test_the_extras_load_only_when_asked_for():
    program = "import sys, jaxordinal as jo; jo.Head.init([1, 1], 1); print({'flax', 'numpyro'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


def test_dealt_groups_add_up_to_the_whole_likelihood():
    data = simulated(2, n=400, groups=60, deviation=1)
    x, y, g = data[["x"]].to_numpy(), data.y.to_numpy(), data.g.to_numpy()
    parameters = np.array([-1.0, 0, 1]), np.array([0.5]), 1.2

    @jax.jit
    def part(batch):
        rows = jnp.asarray(x)[batch.rows], jnp.asarray(y)[batch.rows]
        return jo.marginal_log_likelihood(*parameters, *rows, batch.groups, batch.num_groups, batch.weights)

    epochs = [jo.deal_groups(jax.random.key(seed), g, 64) for seed in range(3)]
    for batches in epochs:
        assert sorted(np.concatenate([batch.rows[batch.weights > 0] for batch in batches])) == list(range(400))
        assert_allclose(sum(map(part, batches)), jo.marginal_log_likelihood(*parameters, x, y, g, 60), rtol=1e-5)
    assert len({(batch.num_groups, len(batch.rows)) for batches in epochs for batch in batches}) == 1
    assert epochs[0][0].rows.tolist() != epochs[1][0].rows.tolist()
    with pytest.raises(jo.DataError, match="cannot hold"):
        jo.deal_groups(jax.random.key(0), g, 4)


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_the_distribution_draws_what_it_scores(family, link):
    thresholds, location, names = jnp.array([-1.0, 0.2, 1]), jnp.array([0.7, -0.4]), {"family": family, "link": link}
    eta = thresholds - location[:, None]
    probs = jo.category_probs(eta, **names)
    for ordinal in [
        Ordinal(eta, **names),
        *([] if family == "multinomial" else [Ordinal(thresholds, location, **names)]),
    ]:
        values = ordinal.enumerate_support()
        assert_allclose(np.exp(jax.jit(Ordinal.log_prob)(ordinal, values)).T, probs, atol=1e-6)
        draws = ordinal.sample(jax.random.key(0), (20_000,))
        assert_allclose((draws == values[:, None]).mean(1).T, probs, atol=0.015)
        assert_allclose([ordinal.mean, ordinal.variance], [draws.mean(0), draws.var(0)], atol=0.04)
    assert ordinal.support(jnp.array([-1, 0, 3, 4])).tolist() == [False, True, True, False]


def test_a_batch_of_distributions_may_lack_an_end_level():
    batch = jax.vmap(Ordinal)(jnp.array([[-jnp.inf, 0, 1], [0, jnp.inf, jnp.inf], [-jnp.inf, -jnp.inf, jnp.inf]]))
    assert_allclose(np.exp(batch.log_prob(batch.enumerate_support())).T, batch.probs, atol=1e-6)
    assert (batch.log_prob(batch.sample(jax.random.key(0))) > -np.inf).all()


def test_predictive_and_pointwise_likelihoods():
    x, box = jnp.linspace(-1, 1, 14).reshape(7, 2), jo.Box(-1.0, 1.0)

    def model(y=None):
        prior = dist.TransformedDistribution(dist.Normal().expand([3, 3]).to_event(2), ValidOnBox(box))
        coefficients = numpyro.sample("coefficients", prior)
        with numpyro.plate("rows", 7):
            numpyro.sample("y", Ordinal(coefficients[0] - x @ coefficients[1:]), obs=y)

    draws = Predictive(model, num_samples=200)(jax.random.key(0))
    assert set(np.unique(draws["y"])) == {0, 1, 2, 3}
    y, coefficients = draws.pop("y")[0], draws["coefficients"]
    expected = jax.vmap(lambda own: jo.log_prob(own[0], x @ own[1:], y))(coefficients)
    assert_allclose(log_likelihood(model, draws, y)["y"], expected, atol=1e-4)


@pytest.mark.parametrize("size", [1, 30, 1e4])
def test_the_transform_gives_only_valid_models(size):
    box = jo.Box(jnp.array([-1.0, 0, 1990]), jnp.array([2.0, 0, 2020]))
    coefficients = ValidOnBox(box)(size * jax.random.normal(jax.random.key(0), (2000, 4, 6)))
    assert jax.vmap(lambda own: jo.certify(own[0], own[1:], box).valid)(coefficients).all()
    assert all(jo.certify(own[0], own[1:], box).valid for own in np.asarray(coefficients[:50]))
    assert ValidOnBox(box).codomain(coefficients).all()


@pytest.mark.usefixtures("x64")
def test_the_transform_is_a_bijection_with_its_jacobian():
    transform = dist.biject_to(ValidOnBox(jo.Box(np.array([-1, 0.5]), np.array([2, 3]))).codomain)
    free = jax.random.normal(jax.random.key(0), (3, 4))
    valid = transform(free)
    assert_allclose(transform.inv(valid), free)
    determinant = np.linalg.slogdet(jax.jacfwd(transform)(free).reshape(12, 12))[1]
    assert_allclose(transform.log_abs_det_jacobian(free, valid), determinant)
    assert not transform.codomain(valid.at[1, 2].add(9))
    with pytest.raises(jo.DataError, match="finite bounds"):
        ValidOnBox(jo.Box(0.0, np.inf))
