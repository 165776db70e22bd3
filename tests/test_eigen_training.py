"""Default EigenSSM trains wherever default Adam does. JAX takes so many steps fastest."""

import keras
import numpy as np
import pytest
from support import on

from keras_ssm import EigenSSM

pytestmark = on("jax")
BATCH = 32


class Learner:
    """A small perceptron and its optimizer, as plain arrays."""

    def __init__(self, kind, inputs, outputs):
        layers = [keras.layers.Dense(24, "leaky_relu"), keras.layers.Dense(outputs)]
        self.model, self.optimizer = keras.Sequential([keras.Input((inputs,)), *layers]), kind()
        self.optimizer.build(self.model.weights)
        self.start = [
            [x.value for x in xs] for xs in (self.model.weights, self.optimizer.variables)
        ]

    def __call__(self, weights, x):
        return self.model.stateless_call(weights, [], x)[0]

    def step(self, carry, loss):
        import jax

        weights, state = carry
        return list(self.optimizer.stateless_apply(state, jax.grad(loss)(weights), weights))


def scan(step, carry, batches):
    import jax

    return jax.lax.scan(lambda carry, batch: (step(carry, *batch), None), carry, batches)[0]


def outputs(kind, x, y, loss, width, steps, batch_size=BATCH):
    """Train on the rows in their order."""
    keras.utils.set_random_seed(0)
    net, rows = Learner(kind, x.shape[1], width), np.arange(steps * batch_size) % len(x)

    def step(carry, x, y):
        return net.step(carry, lambda weights: loss(y, net(weights, x)))

    batches = [z[rows.reshape(steps, batch_size)] for z in (x, y)]
    return np.array(net(scan(step, net.start, batches)[0], x))


@pytest.mark.parametrize(
    ("inputs", "targets", "factor", "batch_size"),
    [
        pytest.param(1, 5e4, 1, BATCH, id="unscaled targets"),
        pytest.param(np.logspace(0, 2, 6), 1, 1, BATCH, id="unscaled features"),
        pytest.param(1, 1, 1e6, BATCH, id="summed loss"),
        pytest.param(1, 1, 1, 256, id="full batch"),
    ],
)
def test_regression(inputs, targets, factor, batch_size):
    z = np.random.default_rng(0).normal(size=(256, 6))
    x = np.float32((z + 1) * inputs)
    y = np.float32((np.tanh(z[:, :3].sum(1)) + z[:, 3] + 4)[:, None] * targets)

    def error(kind):
        found = outputs(
            kind, x, y, lambda y, p: factor * ((y - p) ** 2).mean(), 1, 3000, batch_size
        )
        return np.sqrt(np.mean((found - y) ** 2)) / y.std()

    assert error(EigenSSM) < min(error(keras.optimizers.Adam), 0.5)


def test_data_in_order_of_class():
    random, y = np.random.default_rng(0), np.repeat(np.arange(8), 20 * BATCH)
    x = np.float32(np.maximum(random.normal(size=(8, 24))[y] + random.normal(size=(len(y), 24)), 0))

    def loss(y, logits):
        return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True).mean()

    ours, adam = (
        np.mean(outputs(kind, x, y, loss, 8, 2400).argmax(1) != y)
        for kind in (EigenSSM, keras.optimizers.Adam)
    )
    assert ours < adam + 0.02 < 0.3


def test_gan_learns_a_shifted_and_stretched_normal_distribution():
    keras.utils.set_random_seed(0)
    maker, judge = Learner(EigenSSM, 4, 2), Learner(EigenSSM, 2, 1)
    noise = np.random.default_rng(0).standard_normal((12_000, 64, 6), "float32")
    mean, deviation, softplus = np.float32([3, -1]), np.float32([0.5, 2]), keras.ops.softplus

    def step(carry, z, real):
        def verdict(maker_weights, judge_weights):
            return judge(judge_weights, maker(maker_weights, z))

        made, judged = carry
        judged = judge.step(
            judged, lambda w: (softplus(verdict(made[0], w)) + softplus(-judge(w, real))).mean()
        )
        return [maker.step(made, lambda w: softplus(-verdict(w, judged[0])).mean()), judged]

    batches = [noise[..., :4], mean + deviation * noise[..., 4:]]
    made, _ = scan(step, [maker.start, judge.start], batches)
    samples = np.array(maker(made[0], noise[:50, :, :4].reshape(-1, 4)))
    # A GAN keeps circling. Adam's is typically 0.6 away, and an untrained one over 3.
    assert np.linalg.norm([samples.mean(0) - mean, samples.std(0) - deviation]) < 0.6
