"""Mixed precision, and weights that are not float32."""

import contextlib

import keras
import numpy as np
import pytest
from support import (
    BACKEND,
    RATE,
    SWITCHED,
    assert_close,
    assert_same,
    draw,
    drive,
    every_kind,
    expected,
    fit,
    fit_by_hand,
    make,
    network,
    numpy,
    rate_of,
    reference,
    snapshot,
    stepper,
    variables_of,
    weights_of,
)

pytestmark = every_kind


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_weights_are_updated_in_float32(name, dtype):
    (start,), gradients = draw(6, [(8,)])
    # In float16 the square of 300 overflows, and that of 1e-4 underflows, as does epsilon.
    scales = np.array([1, 1, 300, 300, 1e-4, 1e-4, 0, 0], "float32")
    gradients = [[(g * scales).astype(dtype)] for (g,) in gradients]
    oracle = reference(name, start.astype(dtype))
    for (gradient,) in gradients:
        oracle.weight = oracle.step(gradient, rate_of(name)).astype(dtype).astype("float64")
    optimizer = make(name, clipnorm=1e4, use_ema=True)
    (ours,) = drive(optimizer, [start], gradients, dtype)
    np.testing.assert_allclose(ours.astype("float64"), oracle.weight, rtol=2**-7)
    assert {x.dtype for x in optimizer.variables if x.shape != ()} == {"float32"}


def test_float64_weights_are_updated_in_float64(name):
    start, gradients = draw(6)
    gradients = [[g.astype("float64") / 3 for g in step] for step in gradients]
    # The rate and the momentum are held in floatx, in which these values are exact.
    settings = {"momentum": 0.875} if "momentum" in make(name).get_config() else {}
    with contextlib.ExitStack() as stack:
        if BACKEND == "jax":
            import jax

            stack.enter_context(jax.enable_x64())
        elif BACKEND == "torch" and hasattr(keras.config, "x64_mode"):
            # Otherwise Keras rounds the first value of every variable to float32.
            stack.callback(keras.config.set_x64_mode, keras.config.x64_mode())
            keras.config.set_x64_mode("explicit_x64")
        optimizer = make(name, **settings)
        variables = [keras.Variable(x.astype("float64"), dtype="float64") for x in start]
        for step in gradients:
            optimizer.apply([keras.ops.convert_to_tensor(g, "float64") for g in step], variables)
        assert_close(snapshot(variables), expected(name, start, gradients, **settings), 1e-12)


def test_static_loss_scale(name):
    start, gradients = draw(4)
    scaled = [[512 * g for g in step] for step in gradients]
    ours = drive(make(name, loss_scale_factor=512), start, scaled)
    assert_close(ours, expected(name, start, gradients))


def test_skipped_step_leaves_all_state_untouched(name):
    start, gradients = draw(5)
    inner, variables = make(name, use_ema=True, gradient_accumulation_steps=2), variables_of(start)
    step = stepper(keras.optimizers.LossScaleOptimizer(inner, 8.0), variables)
    for grads in gradients[:3]:
        step([8 * g for g in grads])
    before = snapshot(variables + inner.variables)
    step([gradients[4][0], np.array([0, np.inf, 0], "float32")])
    assert_same(snapshot(variables + inner.variables), before)
    step([4 * g for g in gradients[3]])  # The wrapper has halved its scale.
    wanted = drive(make(name, gradient_accumulation_steps=2), start, gradients[:4])
    assert_close(snapshot(variables), wanted)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_fit_follows_float32(name, policy):
    # A large epsilon keeps rounding from being blown up into a whole step.
    settings = {"epsilon": 0.1} if "epsilon" in make(name).get_config() else {}
    keras.config.set_dtype_policy(policy)
    model = network(make(name, RATE, **settings))
    wrapped = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert wrapped == (policy == "mixed_float16")
    start = model.get_weights()
    fit(model, 8 if wrapped else 4, batch_size=16)  # In more, rounding flips many switches.
    steps = int(numpy(model.optimizer.iterations))  # The wrapper skips steps that overflow.
    assert steps >= 4

    def distance(**changes):
        """Rounding may flip the switch at a few coordinates, so the worst 30% do not count."""
        wanted = weights_of(fit_by_hand(name, steps, 16, lambda *_: RATE, **settings, **changes))
        ours, theirs, first = (
            np.concatenate([x.ravel() for x in each])
            for each in (model.get_weights(), wanted, start)
        )
        return np.quantile(np.abs(ours - theirs) / np.abs(theirs - first), 0.7)

    assert distance() < 0.04
    if name in SWITCHED:
        assert min(distance(threshold=0), distance(threshold=np.inf)) > 0.1
