"""Keras's optimizer features, on every optimizer, against the dense float64 reference."""

import keras
import numpy as np
import pytest
from support import (
    assert_close,
    assert_same,
    draw,
    drive,
    every_kind,
    expected,
    make,
    on,
    rate_of,
    reference,
    snapshot,
    stepper,
    tensors,
    variables_of,
)

pytestmark = every_kind


def norm(*arrays):
    return np.sqrt(sum(np.sum(np.square(x, dtype="float64")) for x in arrays))


CLIPPING = {
    "clipvalue": lambda step: [np.clip(g, -1.5, 1.5) for g in step],
    "clipnorm": lambda step: [g * min(1, 1.5 / norm(g)) for g in step],
    "global_clipnorm": lambda step: [g * min(1, 1.5 / norm(*step)) for g in step],
}


def means(gradients, count):
    groups = [gradients[i : i + count] for i in range(0, len(gradients) - count + 1, count)]
    return [[np.mean(each, axis=0) for each in zip(*group, strict=True)] for group in groups]


def test_weight_decay_with_exclusions(name):
    start, gradients = draw(4, [(3,), (2,), (4,)])
    optimizer, variables = make(name, weight_decay=0.5), variables_of(start)
    optimizer.exclude_from_weight_decay([variables[0]], ["w2"])
    for step in gradients:
        optimizer.apply(tensors(step), variables)
    assert_close(snapshot(variables), expected(name, start, gradients, decay=[0, 0.5, 0]))
    with pytest.raises(ValueError, match="before the optimizer is built"):
        optimizer.exclude_from_weight_decay(var_names=["w1"])


@pytest.mark.parametrize("kind", CLIPPING)
def test_clipping(name, kind):
    start, gradients = draw(4)
    ours = drive(make(name, **{kind: 1.5}), start, gradients)
    assert_close(ours, expected(name, start, list(map(CLIPPING[kind], gradients))))


@pytest.mark.parametrize("period", [None, 3])
def test_ema(name, period):
    (start,), gradients = draw(5, [(6,)])
    oracle, mean = reference(name, start), None
    for t, (gradient,) in enumerate(gradients, 1):
        weight = oracle.step(gradient, rate_of(name))
        mean = weight if mean is None else 0.6 * mean + 0.4 * weight
        oracle.weight = mean if period and t % period == 0 else weight
    optimizer = make(name, use_ema=True, ema_momentum=0.6, ema_overwrite_frequency=period)
    variables = variables_of([start])
    optimizer.build(variables)
    optimizer.finalize_variable_values(variables)  # There is no average yet.
    for step in gradients:
        optimizer.apply(tensors(step), variables)
    assert_close(snapshot(variables), [oracle.weight])
    optimizer.finalize_variable_values(variables)
    assert_close(snapshot(variables), [mean])


def test_accumulation_equals_large_batches_in_a_compiled_step(name):
    start, gradients = draw(14)
    features = {
        "global_clipnorm": 1.5,
        "weight_decay": 0.5,
        "use_ema": True,
        "ema_momentum": 0.6,
        "ema_overwrite_frequency": 3,
    }
    variables = variables_of(start)
    step = stepper(make(name, gradient_accumulation_steps=3, **features), variables)
    for grads in gradients:
        step(grads)
    assert_close(snapshot(variables), drive(make(name, **features), start, means(gradients, 3)))


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_none_gradients(name):
    start, gradients = draw(3)
    gradients = [[step[0], None] for step in gradients]
    ours = drive(make(name, weight_decay=0.5), start, gradients)
    assert_close(ours, expected(name, start, gradients, decay=[0.5, 0.5]))


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_accumulation_keeps_a_gradient_that_the_last_micro_batch_lacks(name):
    start, (one, two) = draw(2, [(3,), (2,), (4,)])
    optimizer = make(name, gradient_accumulation_steps=2, weight_decay=0.5)
    ours = drive(optimizer, start, [[one[0], one[1], None], [two[0], None, None]])
    mean = [(one[0] + two[0]) / 2, one[1] / 2, None]
    assert_close(ours, expected(name, start, [mean], decay=[0.5] * 3))


def test_constraints(name):
    (start,), gradients = draw(4, [(9,)])
    optimizer, (variable,) = make(name), variables_of([start])
    oracle = reference(name, start, constrained=True)
    variable.constraint = keras.constraints.NonNeg()
    for step in gradients:
        optimizer.apply(tensors(step), [variable])
        oracle.weight = np.maximum(oracle.step(step[0], rate_of(name)), 0)
    assert_close(snapshot([variable]), [oracle.weight])


def test_schedules_with_a_rate_of_zero(name):
    rates = [0.0, 0.25, 0.125, 0.0, 0.25, 0.25]
    start, gradients = draw(len(rates))
    variables = variables_of(start)
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1, 2, 3, 4], rates)
    step = stepper(make(name, schedule), variables)
    for grads in gradients:
        step(grads)
    assert_close(snapshot(variables), expected(name, start, gradients, rates))


def test_scalar_and_empty_variables(name):
    start, gradients = draw(4, [(), (0, 3), (1,)])
    assert_close(drive(make(name), start, gradients), expected(name, start, gradients))


def test_custom_loop_forms(name):
    start, gradients = draw(3)
    optimizer, variables = make(name), variables_of(start)
    optimizer.build(variables)
    count = len(optimizer.variables)
    optimizer.build(variables)
    optimizer.apply(tensors(gradients[0]))
    optimizer.apply_gradients(zip(tensors(gradients[1])[::-1], variables[::-1], strict=True))
    optimizer.apply(tensors(gradients[2]), trainable_variables=variables)
    assert len(optimizer.variables) == count
    assert_close(snapshot(variables), expected(name, start, gradients))


@on("jax", "torch")
def test_stateless_apply_changes_no_variable(name):
    start, (grads,) = draw(1)
    optimizer, variables = make(name), variables_of(start)
    optimizer.build(variables)
    before = snapshot(variables + optimizer.variables)
    weights, _ = optimizer.stateless_apply(optimizer.variables, tensors(grads), variables)
    assert_close(snapshot(weights), expected(name, start, [grads]))
    assert_same(snapshot(variables + optimizer.variables), before)


@on("tensorflow")
def test_plain_tensorflow_variables_on_two_devices(name):
    import tensorflow as tf

    start, gradients = draw(3)
    variables, optimizer = [], make(name, weight_decay=0.5)
    for i, weight in enumerate(start):
        with tf.device(f"CPU:{i}"):
            variables.append(tf.Variable(weight))
    step = tf.function(lambda grads: optimizer.apply(grads, variables))
    for grads in gradients:
        step(grads)
    assert_close(snapshot(variables), expected(name, start, gradients, decay=[0.5, 0.5]))
    for slot in optimizer.variables:
        second = any(slot is x for x in optimizer.slots_of(variables[1]).values())
        assert slot.value.device.endswith("CPU:1") == second


def test_variables_that_their_gradient_overwrites(name):
    start, gradients = draw(3)
    optimizer, variables = make(name, use_ema=True), variables_of(start)
    variables[1].overwrite_with_gradient = True
    for step in gradients:
        optimizer.apply(tensors(step), variables)
    trained = expected(name, start[:1], [step[:1] for step in gradients])
    assert_close(snapshot(variables), [*trained, gradients[-1][1]])


def test_zero_gradients_move_nothing(name):
    start, gradients = draw(3, scale=0.0)
    optimizer = make(name, global_clipnorm=1.0)
    assert_same(drive(optimizer, start, gradients), start)
    assert all(np.isfinite(x).all() for x in snapshot(optimizer.variables))


@pytest.mark.parametrize("features", [{}, {"clipvalue": 1.0}])
def test_nan_gradient_is_not_hidden_and_does_not_spread(name, features):
    start, gradients = draw(4, [(5,)])
    (clean,) = drive(make(name, **features), start, gradients)
    gradients[1][0][0] = np.nan
    variables = variables_of(start)
    step = stepper(make(name, **features), variables)
    for grads in gradients:
        step(grads)
    (ours,) = snapshot(variables)
    assert np.isnan(ours[0])
    if name != "EigenSSM":  # A weight's coordinates share a limit.
        assert_close([ours[1:]], [clean[1:]])
