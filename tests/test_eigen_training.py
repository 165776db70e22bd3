"""How default EigenSSM trains, beside Adam. JAX takes so many steps fastest."""

import functools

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


class Course:
    """Ten classes that a small perceptron learns, a hundred steps at a time."""

    def __init__(self, kind):
        import jax

        keras.utils.set_random_seed(0)
        self.net, random = Learner(kind, 24, 10), np.random.default_rng(0)
        self.y = random.integers(0, 10, (100, BATCH))
        self.x = np.float32(
            random.normal(size=(10, 24))[self.y] + random.normal(size=(100, 32, 24))
        )

        def step(carry, batch):
            new = self.net.step(carry, lambda weights: self.loss(weights, *batch))
            return new, new[0][0] - carry[0][0]

        self._hundred = jax.jit(functools.partial(jax.lax.scan, step))

    def loss(self, weights, x, y):
        return keras.losses.sparse_categorical_crossentropy(y, self.net(weights, x), True).mean()

    def train(self, steps, carry=None, rate=None, turn=0):
        """Return weights and state, and the first kernel's last changes. `turn` shifts labels."""
        weights, state = carry or self.net.start
        carry = [weights, state if rate is None else [state[0], np.float32(rate), *state[2:]]]
        for _ in range(steps // 100):
            carry, changes = self._hundred(carry, (self.x, (self.y + turn) % 10))
        return carry, np.array(changes)

    def score(self, carry, turn=0):
        return float(self.loss(carry[0], self.x.reshape(-1, 24), (self.y.ravel() + turn) % 10))


@pytest.fixture(scope="module")
def course():
    return Course(EigenSSM)


def length(changes):
    return np.sqrt(np.mean(changes**2))


def test_old_run_learns_changed_data_about_as_fast_as_a_fresh_one(course):
    old, _ = course.train(15_000)
    fresh = [old[0], course.net.start[1]]
    went_on, began = (course.score(course.train(200, x, turn=1)[0], 1) for x in (old, fresh))
    assert went_on < 1.5 * began < 0.1 * course.score(old, 1)


@pytest.mark.parametrize("rate", [1e-3, 2e-5])
def test_given_rate_bounds_each_change_and_learns_as_fast_as_adam(course, rate):
    (ours, changes), adam = course.train(1000, rate=rate), Course(keras.optimizers.Adam)
    assert 0.9 * rate < abs(changes).max() < rate + 1e-7
    assert course.score(ours) < 1.02 * adam.score(adam.train(1000, rate=rate)[0])


def test_rate_set_in_mid_run_acts_like_one_given_and_a_cut_shortens_the_steps(course):
    run, _ = course.train(1000)
    free, cut, given = (course.train(100, run, x)[1] for x in (None, run[1][1] / 10, 1e-3))
    assert length(cut[:5]) == pytest.approx(length(free[:5]) / 10, rel=0.15)
    assert 0.3 < length(given) / length(course.train(1100, rate=1e-3)[1]) < 1.5
    assert (
        length(course.train(1000, run, run[1][1] / 10)[1]) < length(free) / 5
    )  # The gain lets it be.


def descend(optimizer, weights, gradient, batches):
    """Return the path of the weights. `gradient` gets them and a batch."""
    import jax

    def step(carry, batch):
        new = list(optimizer.stateless_apply(carry[1], gradient(carry[0], batch), carry[0]))
        return new, new[0]

    optimizer.build(weights)
    start = [[x.value for x in xs] for xs in (weights, optimizer.variables)]
    return [np.array(x) for x in jax.lax.scan(step, start, batches)[1]]


def test_constrained_kernel_reaches_its_optimum_on_correlated_inputs():
    from scipy.optimize import nnls

    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(512, 1)) + 0.4 * random.normal(size=(512, 8)))
    y = np.float32(x @ random.normal(size=(8, 1)) + 0.1 * random.normal(size=(512, 1)))
    kernel = keras.Variable(np.full((8, 1), 0.3, "float32"))
    kernel.constraint = keras.constraints.NonNeg()
    rows = random.integers(0, 512, (2000, BATCH))
    (path,) = descend(
        EigenSSM(), [kernel], lambda w, b: [b[0].T @ (b[0] @ w[0] - b[1])], (x[rows], y[rows])
    )
    best, residual = nnls(x, y[:, 0])
    assert (best == 0).any()
    assert path.min() >= 0
    assert np.sum((x @ path[-1] - y) ** 2) < 1.005 * residual**2


def test_layer_that_wakes_after_3000_steps_gets_no_jolt():
    gradients = np.random.default_rng(0).standard_normal((3100, 4, 8, 8), "float32")
    gradients[:3000, 0] = 0
    weights = [keras.Variable(np.ones((8, 8), "float32")) for _ in range(4)]
    late, early, *_ = descend(EigenSSM(), weights, lambda _, batch: list(batch), gradients)
    assert (late[:3000] == 1).all()
    first, fresh = np.diff(late[2999:], axis=0), np.diff(early[:101], axis=0, prepend=1)
    assert 0 < length(first[0]) < length(fresh[0])
    assert max(map(length, first)) < max(map(length, fresh))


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
