"""What the tests share: the list of optimizers, small problems, and the dense reference run."""

import contextlib
import csv
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_ssm
from keras_ssm.experiments.references.eigen import EigenReference
from keras_ssm.experiments.references.elementwise import Reference

BACKEND = keras.config.backend()
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
ROOT = Path(__file__).parents[1]
RATE = 0.125
ADAM = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-8}
CLASSICS = {
    "SGD": {},
    "Momentum": {"momentum": 0.9},
    "NAG": {"momentum": 0.9},
    "Adagrad": {"initial_accumulator_value": 0.0, "epsilon": 1e-8},
    "RMSprop": {"rho": 0.9, "epsilon": 1e-8},
    "Adadelta": {"rho": 0.95, "epsilon": 1e-6},
    "Adam": ADAM,
    "NAdam": ADAM,
}
# With gradients near 1, these thresholds keep some momentum and drop some.
FIXED = {
    f"SSM-{curvature}": {"momentum": 0.9, "threshold": threshold, "curvature": curvature}
    for curvature, threshold in (("history", 2.0), ("gradient", 2.0), ("secant", 0.25))
}
SWITCHED = FIXED | {"SSM-auto": {"momentum": 0.9, "threshold": "auto", "curvature": "history"}}
# Steps as large as the others', and blocks so small that a kernel has several.
EIGEN = {"beta_1": 0.87, "beta_2": 0.99, "epsilon": 1e-8, "block": 4, "base_rate": 0.125}
EIGEN["shrinkage"] = 0.15
SETTINGS = CLASSICS | SWITCHED | {"Adam-lazy": ADAM | {"lazy": True}, "EigenSSM": EIGEN}
every_optimizer = pytest.mark.parametrize("name", SETTINGS)
# Between them, these use every kind of rule and every path through the engine.
CONTRACT = ["Adagrad", "Adam-lazy", "SSM-secant", "SSM-auto", "EigenSSM"]
if BACKEND == "jax":  # Adagrad stands for the path of sparse rows, which JAX does not have.
    CONTRACT.remove("Adagrad")
every_kind = pytest.mark.parametrize("name", CONTRACT)
every_switch = pytest.mark.parametrize("name", SWITCHED)
on = pytest.mark.backends
needs_multi = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has no MultiOptimizer"
)
INDICES = ([4, 1, 4, 4], [0, 0], [], [5, 1, 2, 1, 5], [3], [4, 2, 4, 0])
SHAPES = ((6, 3), (3,))


def rate_of(name):
    """Return the tests' rate. With gradients near 1, the guard then acts in some steps only."""
    return RATE * 3 / 16 if name == "SSM-auto" else RATE


def make(name, /, learning_rate=None, **changes):
    rate = rate_of(name) if learning_rate is None else learning_rate
    return getattr(keras_ssm, name.split("-")[0])(rate, **SETTINGS[name] | changes)


def reference(name, weight, **changes):
    (one,), step = references(name, [weight], **changes)

    def alone(gradient, rate):
        step([gradient], rate)
        return one.weight

    if name == "EigenSSM":
        one.step = alone
    return one


def references(name, weights, **changes):
    """Return the float64 reference of each weight, and a function that steps them all."""
    if name == "EigenSSM":
        whole = EigenReference(EIGEN | changes, weights, constrained="constrained" in changes)
        return whole.parts, whole.step
    parts = [Reference(name.split("-")[0], SETTINGS[name] | changes, x) for x in weights]

    def step(gradients, rate, decays=()):
        given = {i: g for i, g in enumerate(gradients) if g is not None}
        for i, gradient in given.items():
            parts[i].step(gradient, rate, decays[i] if decays else 0, list(given.values()))

    return parts, step


def draw(steps, shapes=SHAPES, scale=1.0, seed=0):
    """Return starting weights, and gradients for each step."""
    random = np.random.default_rng(seed)

    def normal(factor):
        return [np.array(factor * random.normal(size=shape), "float32") for shape in shapes]

    return normal(1.0), [normal(scale) for _ in range(steps)]


def sparse(values, indices, shape):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(tf.constant(values), tf.constant(indices), tf.constant(shape))
    if BACKEND == "torch":
        import torch

        values = keras.ops.convert_to_tensor(values)
        return torch.sparse_coo_tensor(
            indices[None], values, shape, device=values.device, check_invariants=True
        )
    from jax.experimental.sparse import BCOO

    return BCOO((values, indices[:, None]), shape=shape)


def both_forms(index_lists=INDICES):
    start, gradients = draw(len(index_lists))
    random, sparse_steps, dense_steps = np.random.default_rng(3), [], []
    for indices, (_, other) in zip(index_lists, gradients, strict=True):
        indices = np.array(indices, "int32")
        values = random.normal(size=(len(indices), 3)).astype("float32")
        dense = np.zeros_like(start[0])
        np.add.at(dense, indices, values)
        sparse_steps.append([sparse(values, indices, dense.shape), other])
        dense_steps.append([dense, other])
    return start, sparse_steps, dense_steps


def numpy(value):
    return np.array(keras.ops.convert_to_numpy(value))


def snapshot(variables):
    return [numpy(variable) for variable in variables]


def variables_of(arrays, dtype="float32"):
    return [keras.Variable(x.astype(dtype), name=f"w{i}") for i, x in enumerate(arrays)]


def tensors(arrays):
    return [keras.ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x for x in arrays]


def drive(optimizer, start, gradients, dtype="float32"):
    """Apply the gradients eagerly, as a custom loop does, and return the weights."""
    variables = variables_of(start, dtype)
    for step in gradients:
        optimizer.apply(tensors(step), variables)
    return snapshot(variables)


def stepper(optimizer, variables, jit=True):
    """Return a function that applies gradients in a compiled step, where the backend has one."""
    optimizer.build(variables)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(lambda grads: optimizer.apply(grads, variables), jit_compile=jit)
    if BACKEND == "torch":
        return lambda grads: optimizer.apply(tensors(grads), variables)
    import jax

    compiled = jax.jit(optimizer.stateless_apply)

    def step(grads):
        state = [v.value for v in optimizer.variables]
        weights, state = compiled(state, grads, [v.value for v in variables])
        for variable, value in zip(variables + optimizer.variables, weights + state, strict=True):
            variable.assign(value)

    return step


def expected(name, start, gradients, rates=None, decay=None, **changes):
    """Return the float64 reference's weights. `decay` has one weight decay for each weight."""
    parts, step = references(name, start, **changes)
    for t, grads in enumerate(gradients):
        step(grads, rate_of(name) if rates is None else rates[t], decay)
    return weights_of(parts)


def assert_close(actual, desired, tolerance=1e-5):
    """Compare arrays relative to the largest entry of each."""
    for found, wanted in zip(actual, desired, strict=True):
        wanted = np.asarray(wanted, "float64")
        assert np.isfinite(wanted).all()
        bound = tolerance * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(np.asarray(found, "float64"), wanted, rtol=0, atol=bound)


def assert_same(actual, desired):
    for found, wanted in zip(actual, desired, strict=True):
        np.testing.assert_array_equal(found, wanted)


def regression(rows=16):
    random = np.random.default_rng(1)
    x = random.normal(size=(rows, 4)).astype("float32")
    return x, (x @ random.normal(size=(4, 2))).astype("float32")


def network(optimizer=None, **compile_arguments):
    """Return a small model whose starting weights are always the same."""
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(6, activation="tanh", name="hidden"),
            keras.layers.Dense(2, name="out"),
        ],
        name="net",
    )
    model.set_weights(draw(0, [tuple(w.shape) for w in model.weights], seed=2)[0])
    if optimizer is not None:
        model.compile(optimizer, keras.losses.MeanSquaredError(), **compile_arguments)
    return model


def fit(model, epochs=2, batch_size=4, **arguments):
    return model.fit(
        *regression(), batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0, **arguments
    )


def fit_by_hand(name, steps=8, batch_size=4, before_step=None, by_layer=False, **changes):
    """Train `network` on `regression` in NumPy, perhaps with an optimizer for each layer."""
    x, y = (array.astype("float64") for array in regression())
    groups = [slice(2), slice(2, 4)] if by_layer else [slice(4)]
    optimizers = [references(name, network().get_weights()[x], **changes) for x in groups]
    parts = [part for found, _ in optimizers for part in found]
    for t in range(steps):
        rate = before_step(t, parts) if before_step else rate_of(name)
        rows = slice(t * batch_size % len(x), t * batch_size % len(x) + batch_size)
        hidden = np.tanh(x[rows] @ parts[0].weight + parts[1].weight)
        error = 2 * (hidden @ parts[2].weight + parts[3].weight - y[rows]) / y[rows].size
        inner = error @ parts[2].weight.T * (1 - hidden**2)
        gradients = (x[rows].T @ inner, inner.sum(0), hidden.T @ error, error.sum(0))
        for group, (_, step) in zip(groups, optimizers, strict=True):
            step(gradients[group], rate)
    return parts


def weights_of(parts):
    return [one.weight for one in parts]


def trained(optimizer, **compile_arguments):
    model = network(optimizer, **compile_arguments)
    fit(model, 1)
    return model


def multi(*optimizers):
    """Return a `MultiOptimizer` whose map is a function: the first has the hidden layer."""
    return keras.optimizers.MultiOptimizer(lambda x: optimizers[-("hidden" not in x.path)])


@contextlib.contextmanager
def starts_afresh(cause):
    """Expect exactly one warning of ours, which gives `cause`. With None, expect none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [x for x in caught if "ptimizer '" in str(x.message)]
    assert [x.category for x in ours] == [keras_ssm.FreshStateWarning] * bool(cause), [
        str(x.message) for x in ours
    ]
    assert not cause or re.search(cause, str(ours[0].message)), ours[0].message


def rows_of(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def python(*arguments, check=True, cwd=None, **environment):
    """Run Python in a fresh process that can import the tests' helpers."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result
