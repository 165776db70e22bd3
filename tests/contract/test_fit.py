"""`model.fit` against the same training done by hand in NumPy."""

import keras
import pytest
from support import (
    BACKEND,
    KERAS,
    SETTINGS,
    assert_close,
    assert_same,
    draw,
    drive,
    every_kind,
    expected,
    fit,
    fit_by_hand,
    make,
    needs_multi,
    network,
    numpy,
    on,
    rate_of,
    regression,
    snapshot,
    weights_of,
)

import keras_ssm

TOLERANCE = 1e-4


@every_kind
def test_fit_with_steps_per_execution(name):
    keras_refuses = BACKEND == "torch" and KERAS < (3, 16)
    model = network(make(name), steps_per_execution=1 if keras_refuses else 3)
    fit(model)
    assert_close(model.get_weights(), weights_of(fit_by_hand(name)), TOLERANCE)


@every_kind
@on("tensorflow")
def test_jit_compile(name):
    """JAX compiles every step anyway."""
    model = network(make(name), jit_compile=True)
    fit(model)
    assert_close(model.get_weights(), weights_of(fit_by_hand(name)), TOLERANCE)


@on("torch")
def test_torch_compile():
    """One optimizer that has every kind of rule, because each compilation takes long."""
    model = network(make("SSM-secant"), jit_compile=True)
    fit(model)
    assert_close(model.get_weights(), weights_of(fit_by_hand("SSM-secant")), TOLERANCE)


class Change(keras.callbacks.Callback):
    """Sets the optimizer's settings in the middle of the first epoch."""

    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def on_train_batch_end(self, batch, logs=None):
        if batch == 1:
            for setting, value in self.settings.items():
                setattr(self.model.optimizer, setting, value)


@every_kind
def test_settings_from_a_callback_reach_a_compiled_step(name):
    changes = {x: 0.5 for x in ("momentum", "threshold") if x in SETTINGS[name]}
    model = network(make(name), jit_compile=BACKEND != "torch")
    fit(model, callbacks=[Change(changes | {"learning_rate": rate_of(name) / 2})])

    def before_step(t, references):
        for one in references if changes and t >= 2 else ():
            one.settings |= changes
        return rate_of(name) / 2 if t >= 2 else rate_of(name)

    wanted = weights_of(fit_by_hand(name, before_step=before_step))
    assert_close(model.get_weights(), wanted, TOLERANCE)


def test_settings_from_a_callback_pass_through_the_loss_scale_wrapper():
    inner = make("SSM-history")
    model = network(keras.optimizers.LossScaleOptimizer(inner))
    fit(model, callbacks=[Change({"threshold": 0.5, "momentum": 0.25})])
    assert (inner.threshold, inner.momentum) == (0.5, 0.25)
    assert model.optimizer.threshold == 0.5


@on("jax")
def test_write_through_a_stale_reference_is_refused():
    optimizer = keras_ssm.SSM()
    stale = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: setattr(optimizer, "threshold", 1.0)
    )
    with pytest.raises(RuntimeError, match=r"self\.model\.optimizer"):
        fit(network(optimizer), callbacks=[stale])


@every_kind
def test_reduce_lr_on_plateau(name):
    model = network(make(name))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    fit(model, 3, callbacks=[plateau])
    assert numpy(model.optimizer.learning_rate) == rate_of(name) / 4
    wanted = fit_by_hand(
        name, 12, before_step=lambda t, _: rate_of(name) / 2 if t >= 8 else rate_of(name)
    )
    assert_close(model.get_weights(), weights_of(wanted), TOLERANCE)


@needs_multi
@every_kind
def test_multi_optimizer(name):
    parts = keras.optimizers.OptimizerMap(make(name), {".*hidden.*": make(name)})
    model = network(keras.optimizers.MultiOptimizer(parts))
    fit(model)
    assert [int(numpy(x.iterations)) for x in model.optimizer.optimizers] == [8, 8]
    assert_close(model.get_weights(), weights_of(fit_by_hand(name, by_layer=True)), TOLERANCE)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_swap_ema_weights_scores_the_averages_and_changes_no_bit_of_the_run(dtype):
    keras.config.set_dtype_policy(dtype)
    model, plain = (network(keras_ssm.SSM(use_ema=True, ema_momentum=0.5)) for _ in range(2))
    callbacks = [keras.callbacks.SwapEMAWeights()]
    history = fit(model, validation_data=regression(), callbacks=callbacks).history
    assert history["val_loss"][-1] == model.evaluate(*regression(), 4, verbose=0)
    fit(plain)
    assert_same(snapshot(model.optimizer.variables), snapshot(plain.optimizer.variables))


def test_swap_ema_weights_on_each_epoch_ends_at_the_averages():
    model, plain = (network(keras_ssm.SSM(use_ema=True, ema_momentum=0.5)) for _ in range(2))
    fit(model, callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)])
    fit(plain)
    assert_same(model.get_weights(), plain.get_weights())


@on("tensorflow")
def test_many_shapes_and_optimizers_cause_no_retracing_warning(caplog):
    start, gradients = draw(2, [(size,) for size in range(1, 9)] * 3)
    wanted = expected("SSM-secant", start, gradients)
    for _ in range(6):
        assert_close(drive(make("SSM-secant"), start, gradients), wanted)
    assert "retracing" not in caplog.text
