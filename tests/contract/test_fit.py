"""`model.fit` against the same training done by hand in NumPy."""

import keras
import pytest
from support import (
    BACKEND,
    SETTINGS,
    assert_close,
    draw,
    drive,
    every_optimizer,
    expected,
    fit,
    fit_by_hand,
    make,
    network,
    numpy,
    on,
    rate_of,
    regression,
    weights_of,
)

import keras_ssm

TOLERANCE = 1e-4


@every_optimizer
def test_fit_with_steps_per_execution(name):
    keras_refuses = BACKEND == "torch" and keras.__version__.startswith("3.15")
    model = network(make(name), steps_per_execution=1 if keras_refuses else 3)
    fit(model)
    assert_close(model.get_weights(), weights_of(fit_by_hand(name)), TOLERANCE)


@every_optimizer
@on("tensorflow", "jax")
def test_jit_compile(name):
    model = network(make(name), jit_compile=True)
    fit(model)
    assert_close(model.get_weights(), weights_of(fit_by_hand(name)), TOLERANCE)


@on("torch")
def test_torch_compile():
    """One optimizer that has every kind of rule, because each compilation takes long."""
    model = network(make("SSM-secant"), jit_compile=True)
    fit(model)
    assert_close(model.get_weights(), weights_of(fit_by_hand("SSM-secant")), TOLERANCE)


@every_optimizer
@on("tensorflow")
def test_update_is_one_xla_function_in_a_step_that_is_not(name):
    import tensorflow as tf

    model = network(make(name), jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    graph = tf.function(model.train_step).get_concrete_function(regression()).graph
    calls = [op for op in graph.get_operations() if op.type == "StatefulPartitionedCall"]
    assert [op.get_attr("_XlaMustCompile") for op in calls] == [True]
    assert {id(w.handle) for w in model.weights} <= {id(x) for x, _ in graph.captures}
    assigned = [op.inputs[0] for op in graph.get_operations() if op.type == "AssignVariableOp"]
    weights = [inner for outer, inner in graph.captures for w in model.weights if outer is w.handle]
    assert not any(x is weight for x in assigned for weight in weights)


class Change(keras.callbacks.Callback):
    """Sets the optimizer's settings in the middle of the first epoch."""

    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def on_train_batch_end(self, batch, logs=None):
        if batch == 1:
            for setting, value in self.settings.items():
                setattr(self.model.optimizer, setting, value)


@every_optimizer
def test_settings_from_a_callback_reach_a_compiled_step(name):
    changes = {x: 0.5 for x in ("momentum", "threshold") if x in SETTINGS[name]}
    model = network(make(name), jit_compile=BACKEND != "torch")
    fit(model, callbacks=[Change(changes | {"learning_rate": rate_of(name) / 2})])

    def before_step(t, references):
        for one in references:
            one.settings |= changes if t >= 2 else {}
        return rate_of(name) / 2 if t >= 2 else rate_of(name)

    wanted = weights_of(fit_by_hand(name, before_step=before_step))
    assert_close(model.get_weights(), wanted, TOLERANCE)


def test_settings_from_a_callback_pass_through_the_loss_scale_wrapper():
    inner = make("SSM-history")
    model = network(keras.optimizers.LossScaleOptimizer(inner))
    fit(model, callbacks=[Change({"threshold": 0.5, "momentum": 0.25})])
    assert (inner.threshold, inner.momentum) == (0.5, 0.25)
    assert model.optimizer.threshold == 0.5


def test_settings_on_a_multi_optimizer_are_refused():
    model = network(keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(make("NAG"))))
    with pytest.raises(AttributeError, match=r"optimizer\.optimizers"):
        fit(model, callbacks=[Change({"momentum": 0.5})])


@on("jax")
def test_write_through_a_stale_reference_is_refused():
    optimizer = keras_ssm.SSM()
    stale = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: setattr(optimizer, "threshold", 1.0)
    )
    with pytest.raises(RuntimeError, match=r"self\.model\.optimizer"):
        fit(network(optimizer), callbacks=[stale])


@every_optimizer
def test_reduce_lr_on_plateau(name):
    model = network(make(name))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    fit(model, 3, callbacks=[plateau])
    assert numpy(model.optimizer.learning_rate) == rate_of(name) / 4
    wanted = fit_by_hand(
        name, 12, before_step=lambda t, _: rate_of(name) / 2 if t >= 8 else rate_of(name)
    )
    assert_close(model.get_weights(), weights_of(wanted), TOLERANCE)


@every_optimizer
def test_multi_optimizer(name):
    parts = keras.optimizers.OptimizerMap(make(name), {".*hidden.*": make(name)})
    model = network(keras.optimizers.MultiOptimizer(parts))
    fit(model)
    assert [int(numpy(x.iterations)) for x in model.optimizer.optimizers] == [8, 8]
    assert_close(model.get_weights(), weights_of(fit_by_hand(name)), TOLERANCE)


def test_swap_ema_weights_scores_the_averages():
    model = network(keras_ssm.SSM(use_ema=True, ema_momentum=0.5))
    callbacks = [keras.callbacks.SwapEMAWeights()]
    history = fit(model, validation_data=regression(), callbacks=callbacks).history
    assert history["val_loss"][-1] == pytest.approx(model.evaluate(*regression(), verbose=0), 1e-4)


@on("tensorflow")
def test_many_shapes_and_optimizers_cause_no_retracing_warning(caplog):
    start, gradients = draw(2, [(size,) for size in range(1, 9)] * 3)
    wanted = expected("SSM-secant", start, gradients)
    for _ in range(6):
        assert_close(drive(make("SSM-secant"), start, gradients), wanted)
    assert "retracing" not in caplog.text
