"""When the update uses XLA on TensorFlow, and what it leaves behind."""

import gc
import re
import weakref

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
    fit,
    fit_by_hand,
    make,
    network,
    on,
    regression,
    snapshot,
    trained,
    variables_of,
    weights_of,
)

pytestmark = on("tensorflow")


def xla_functions(model):
    """Return the name of each XLA function that a training step calls."""
    import tensorflow as tf

    model.optimizer.build(model.trainable_variables)
    graph = tf.function(model.train_step).get_concrete_function(regression()).graph
    calls = [op for op in graph.get_operations() if op.type == "StatefulPartitionedCall"]
    return [op.get_attr("f").name for op in calls if op.get_attr("_XlaMustCompile")]


def assert_trains(model, name):
    fit(model)
    assert_close(model.get_weights(), weights_of(fit_by_hand(name)), 1e-4)


@pytest.mark.parametrize("name", ["Adagrad", "Adam-lazy", "SSM-secant", "SSM-auto"])
def test_update_is_one_xla_function_that_later_models_reuse(name):
    (first,), (second,) = (xla_functions(network(make(name, x))) for x in (0.1, 0.2))
    assert first == second


@pytest.mark.parametrize("name", ["SSM-auto", "SSM-secant", "Adam", "Adadelta"])
def test_late_models_of_any_shapes_share_one_function_and_get_the_same_bits(name, monkeypatch):
    from keras_ssm.backends.tensorflow import xla

    def run(shapes):
        optimizer = make(name, weight_decay=0.5, use_ema=True, gradient_accumulation_steps=2)
        optimizer.exclude_from_weight_decay(var_names=["w1"])
        return drive(optimizer, *draw(8, shapes)) + snapshot(optimizer.variables)

    shapes = [(37, 9), (9,), (), (2, 0)]
    own = run(shapes)
    monkeypatch.setattr(xla, "OWN_CODE_FOR", 0)
    xla.seen.clear()
    assert_same(run(shapes), own)
    compiled = xla._cell.cache_info().misses
    run([(11, 5), (5,), (5, 3)])
    assert xla._cell.cache_info().misses == compiled


def test_matrix_rules_leave_no_compiled_code_behind():
    import tensorflow as tf

    optimizer, (start, (grads,)) = make("EigenSSM"), draw(1)
    optimizer.build(variables_of(start))
    graph = str(tf.function(optimizer.apply).get_concrete_function(grads).graph.as_graph_def())
    assert "_XlaMustCompile" not in graph
    # oneDNN keeps code for every other kind of product.
    assert set(re.findall(r'op: "(\w*MatMul\w*)"', graph)) == {"BatchMatMulV3"}


@pytest.mark.parametrize("jit", [False, True])
def test_padded_matrices_get_their_own_q(jit):
    import tensorflow as tf

    from keras_ssm.backends import arrays

    stacks = draw(0, [(2, 2), (3, 9, 9), (8, 8), (40, 3, 3)])[0]
    stacks.append(stacks[2].astype("float64"))
    found = tf.function(arrays.qr, jit_compile=jit)(list(map(tf.constant, stacks)))
    assert_close([abs(q) for q in snapshot(found)], [abs(np.linalg.qr(x)[0]) for x in stacks], 1e-4)


def test_nothing_keeps_a_model_or_its_variables_alive():
    model = trained(make("SSM-auto", use_ema=True))
    references = [weakref.ref(x) for x in (model, model.optimizer, model.weights[0].value)]
    del model
    keras.utils.clear_session()
    gc.collect()
    assert [x() for x in references] == [None] * 3
    trained(make("SSM-auto", use_ema=True))  # It gets the function that was compiled for them.


@pytest.mark.parametrize("way", ["jit_compile", "run_eagerly", "attribute", "optimizer", "device"])
def test_xla_can_be_off(way, monkeypatch):
    arguments = {"jit_compile": {"jit_compile": False}, "run_eagerly": {"run_eagerly": True}}
    optimizer = make("SSM-auto", jit_compile=way != "optimizer")
    model = network(optimizer, **arguments.get(way, {}))
    if way == "attribute":
        model.jit_compile = False
    if way == "device":
        monkeypatch.setattr("keras_ssm.backends.tensorflow.xla.works_on", lambda device: False)
    assert not xla_functions(model)
    assert_trains(model, "SSM-auto")


def test_device_whose_compiler_fails_counts_as_without_xla(monkeypatch):
    import tensorflow as tf

    from keras_ssm.backends.tensorflow import xla

    assert xla.works_on.__wrapped__("CPU:0")
    # XLA has no kernel for this op, and fails as it does on a device that it does not know.
    monkeypatch.setattr(tf, "zeros", lambda shape: tf.constant("text"))
    assert not xla.works_on.__wrapped__("CPU:0")


@pytest.mark.parametrize("given", ["auto", False])
def test_a_file_keeps_the_choice(given, tmp_path):
    model = trained(make("SSM-auto"), jit_compile=given)
    model.save(tmp_path / "x.keras")
    loaded = keras.models.load_model(tmp_path / "x.keras")
    assert bool(xla_functions(loaded)) == bool(given)
    fit(model, 1), fit(loaded, 1)
    assert_same(loaded.get_weights(), model.get_weights())


@every_kind
def test_check_numerics_passes_a_sound_run_and_stops_a_broken_one(name):
    import tensorflow as tf

    tf.debugging.enable_check_numerics()
    try:
        model, (x, y) = network(make(name)), regression()
        assert not xla_functions(model)
        assert_trains(model, name)
        with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
            model.fit(x * np.nan, y, 4, verbose=0)
    finally:
        tf.debugging.disable_check_numerics()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
@pytest.mark.parametrize("kind", [tuple, list, np.array])
def test_indices_need_not_be_a_tensor(name, kind):
    import tensorflow as tf

    start, ((values,),) = draw(0, [(5, 3)])[0], draw(1, [(3, 3)])[1]
    dense = np.zeros((5, 3))
    np.add.at(dense, [4, 1, 4], values)
    rows = tf.IndexedSlices(tf.constant(values), kind([4, 1, 4]))
    assert_close(drive(make(name), start, [[rows]]), expected(name, start, [[dense]]))
