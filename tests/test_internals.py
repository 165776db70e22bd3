"""Pins what keras_ssm/compat/internals.py assumes of Keras, TensorFlow and torch."""

import inspect
import re

import keras
import numpy as np
import pytest
from support import (
    ROOT,
    assert_close,
    draw,
    fit,
    multi,
    needs_multi,
    network,
    numpy,
    on,
    tensors,
    variables_of,
)

import keras_ssm
from keras_ssm.compat import hooks, internals


def test_apply_hands_filtered_and_unscaled_gradients_to_the_hook(recwarn):
    seen = []

    class Spy(internals.Optimizer):
        def _advance(self, grads, variables):
            seen.append((numpy(grads[0]), [self._index(v) for v in variables]))

    start, (grads,) = draw(1)
    spy = Spy(0.5, loss_scale_factor=4.0)
    spy.apply([None, *tensors(grads[1:])], variables_of(start))
    ((gradient, indices),) = seen
    assert_close([gradient], [grads[1] / 4])
    assert (indices, numpy(spy._batches()), numpy(spy._rate_variable())) == ([1], 1, 0.5)


def test_private_parts_of_a_built_optimizer():
    optimizer = keras_ssm.SGD(lambda: 0.1, clipvalue=1, use_ema=True, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["w1"])
    weights = variables_of(draw(0)[0])
    optimizer.build(weights)
    assert optimizer._rate_variable() is None
    assert list(map(id, optimizer._built_on())) == list(map(id, weights))
    assert [optimizer._decays(weight) for weight in weights] == [True, False]
    assert numpy(optimizer._clip(tensors([np.array(3.0, "float32")]))[0]) == 1
    made = [id(x) for slots in optimizer._keras_slots().values() for x in slots]
    assert made == list(map(id, optimizer.variables[1:]))


def test_private_settings_of_keras_own_optimizers():
    optimizer, weights = keras.optimizers.AdamW(abs), variables_of(draw(0)[0])
    assert internals.given_rate(optimizer) is abs
    assert internals.decay_exclusions(optimizer) == (set(), None)
    optimizer.exclude_from_weight_decay(weights[:1], ["bias"])
    variables, pattern = internals.decay_exclusions(optimizer)
    assert (len(variables), pattern.pattern) == (1, "bias")


def test_stateless_scope_and_detached_variables():
    (variable,) = variables_of([np.ones(2)])
    with keras.StatelessScope():
        assert internals.is_stateless()
    assert not internals.is_stateless()
    assert not internals.is_detached(variable)


@on("tensorflow")
def test_checkpoint_has_our_names(tmp_path):
    import tensorflow as tf

    optimizer = keras_ssm.Momentum()
    optimizer.build(variables_of([np.ones(2)]))
    path = tf.train.Checkpoint(o=optimizer).write(str(tmp_path / "x"))
    names = {name.split("/")[1] for name, _ in tf.train.list_variables(path) if "/" in name}
    assert names == {"manifest", "iteration", "learning_rate", "momentum", "0..velocity"}


def test_swap_ema_weights_has_the_methods_that_are_replaced():
    for name in (*internals.EMA_SWAPS, *internals.EMA_FINALIZERS):
        method = getattr(keras.callbacks.SwapEMAWeights, name)
        assert list(inspect.signature(method).parameters) == ["self", "optimizer"]


def test_a_name_that_keras_lacks_gets_no_hook_and_stops_no_training(monkeypatch):
    class Renamed:
        pass

    hooks._hook(Renamed, "set_model", print)
    assert not hasattr(Renamed, "set_model")
    monkeypatch.setattr(internals, "EMA_SWAPS", ("_renamed",))
    model = network(keras_ssm.SGD(use_ema=True), run_eagerly=True)
    fit(model, 1, callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)])
    assert numpy(model.optimizer.iterations) == 4


@needs_multi
def test_multi_optimizer_keeps_its_optimizers_where_they_are_looked_for():
    first, second = keras.optimizers.SGD(), keras.optimizers.Adam()
    mapping = keras.optimizers.OptimizerMap(second, {"x": first})
    assert internals.mapped(keras.optimizers.MultiOptimizer(mapping)) == [first, second]
    by_function = multi(first)
    assert internals.mapped(by_function) == []
    by_function.build(variables_of([np.ones(2)]))
    assert internals.mapped(by_function) == [first]


@on("torch")
def test_torch_counts_one_write_for_each_assignment():
    (variable,) = variables_of([np.ones(2)])
    before = internals.torch_writes(variable.value)
    variable.assign_add(1)
    assert internals.torch_writes(variable.value) == before + 1


def test_keras_2_is_told_that_it_needs_keras_3():
    with pytest.raises(ValueError, match="needs Keras 3"):
        getattr(keras_ssm.SSM(), "_weights", [])  # As `tf_keras.Model.compile` does.


def test_no_other_file_reaches_into_keras():
    own = {name for name in vars(internals.Optimizer) if not hasattr(keras.Optimizer, name)}
    theirs = {x for x in dir(keras.optimizers.SGD()) if re.match("_[a-z]", x)} - own
    for path in (ROOT / "keras_ssm").rglob("*.py"):
        if path.name != "internals.py":
            text = path.read_text(encoding="utf-8")
            assert "keras.src" not in text, path
            assert not theirs & set(re.findall(r"\.(_\w+)", text)), path
