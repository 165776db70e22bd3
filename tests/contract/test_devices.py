"""Several devices give what one device gives."""

import concurrent.futures
import json
import socket

import keras
import numpy as np
import pytest
from resume import state
from support import (
    CONTRACT,
    KERAS,
    ROOT,
    assert_close,
    assert_same,
    draw,
    drive,
    every_kind,
    fit,
    make,
    network,
    on,
    python,
    snapshot,
    variables_of,
)

import keras_ssm

FEATURES = {
    "clipnorm": 0.5,
    "weight_decay": 0.5,
    "gradient_accumulation_steps": 2,
    "use_ema": True,
    "ema_overwrite_frequency": 3,
}


def trained(name):
    model = network(make(name, **FEATURES))
    model.get_layer("out").bias.constraint = keras.constraints.NonNeg()
    fit(model)
    return model


def assert_mirrored(variables):
    for variable in variables:
        first, second = snapshot(variable.value.values)
        np.testing.assert_array_equal(first, second)


def run_on_both(strategy, optimizer, variables, steps):
    import tensorflow as tf

    step = tf.function(lambda grads: strategy.run(optimizer.apply, args=(grads, variables)))
    for pair in steps:
        step(
            strategy.experimental_distribute_values_from_function(
                lambda context, pair=pair: pair[context.replica_id_in_sync_group]
            )
        )


@on("tensorflow")
@every_kind
def test_mirrored_strategy(name, mirrored):
    with mirrored.scope():
        model = trained(name)
    assert_mirrored(model.weights + model.optimizer.variables)
    assert_close(state(model), state(trained(name)), 1e-4)


@on("tensorflow")
@every_kind
def test_mirrored_sparse_gradients_and_overflow_on_the_second_replica(name, mirrored):
    import tensorflow as tf

    def rows(dense):
        return tf.IndexedSlices(
            tf.constant(dense[[1, 4, 1]]), tf.constant([1, 4, 1]), tf.constant([6, 3])
        )

    start, parts = draw(6)
    parts[3][1][0] = np.inf
    with mirrored.scope():
        variables = variables_of(start)
        optimizer = keras.optimizers.LossScaleOptimizer(make(name, clipnorm=2.0), 2.0)
    steps = [[[rows(a), tf.constant(b)] for a, b in parts[i : i + 2]] for i in (0, 2, 4)]
    run_on_both(mirrored, optimizer, variables, steps)
    repeats = np.array([0, 2, 0, 0, 1, 0], "float32")[:, None]
    sums = [
        [repeats * (parts[i][0] + parts[i + 1][0]) / scale, (parts[i][1] + parts[i + 1][1]) / scale]
        for i, scale in ((0, 2), (4, 1))
    ]
    assert_mirrored(variables + optimizer.variables)
    assert_close(snapshot(variables), drive(make(name, clipnorm=2.0), start, sums))


@on("tensorflow")
def test_optimizer_made_outside_the_scope_is_refused(mirrored):
    start, (grads,) = draw(1)
    optimizer = keras_ssm.SSM()
    with mirrored.scope():
        variables = variables_of(start)
    with pytest.raises(ValueError, match=r"inside `strategy\.scope\(\)`"):
        run_on_both(mirrored, optimizer, variables, [[grads, grads]])
    assert_same(snapshot(variables), start)


@on("tensorflow")
def test_mirrored_run_resumes_from_one_device(mirrored, tmp_path):
    single = trained("SSM-secant")
    single.save_weights(tmp_path / "x.weights.h5")
    with mirrored.scope():
        model = network(make("SSM-secant", **FEATURES))
    model.get_layer("out").bias.constraint = keras.constraints.NonNeg()
    model.load_weights(tmp_path / "x.weights.h5")
    fit(model), fit(single)
    assert_mirrored(model.weights + model.optimizer.variables)
    assert_close(state(model), state(single), 1e-4)


@on("tensorflow")
def test_two_worker_processes(tmp_path):
    from tensorflow_worker import FEATURES

    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{x.getsockname()[1]}" for x in (a, b)]}

    def work(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        python(
            ROOT / "tests" / "tensorflow_worker.py",
            tmp_path,
            TF_CONFIG=config,
            no_proxy="127.0.0.1",
        )

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(work, (0, 1)))
    first, second = (draw(5, seed=seed)[1] for seed in (1, 2))
    # The second worker overflows in step 2, which both must skip.
    sums = [[x + y for x, y in zip(first[t], second[t], strict=True)] for t in (0, 1, 3, 4)]
    for name in CONTRACT:
        results = [list(np.load(tmp_path / f"{name}-{i}.npz").values()) for i in (0, 1)]
        assert_same(*results)
        assert_close(results[0], drive(make(name, **FEATURES), draw(0)[0], sums))


@on("jax")
@every_kind
def test_data_parallel_and_model_parallel(name):
    wanted = state(trained(name))
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    model = trained(name)
    assert len(model.weights[0].value.devices()) == 2
    assert_close(state(model), wanted, 1e-4)

    layout = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["batch", "model"]))
    layout[".*hidden.*kernel"] = (None, "model")
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layout))
    model = trained(name)
    assert_close(state(model), wanted, 1e-4)
    slots = [x for x in model.weights + model.optimizer.variables if x.shape == (4, 6)]
    assert len(slots) >= 3
    for slot in slots:
        assert slot.value.addressable_shards[0].data.shape == (4, 3)


@on("jax")
def test_refresh_of_large_blocks_on_as_many_devices_as_cores_does_not_hang():
    program = """
import faulthandler, os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
faulthandler.dump_traceback_later(300, exit=True)
import keras, keras_ssm, numpy as np
keras.distribution.set_distribution(keras.distribution.DataParallel())
model = keras.Sequential([keras.Input((256,)), *(keras.layers.Dense(256) for _ in range(4))])
model.compile(keras_ssm.EigenSSM(), "mse")
x = np.random.default_rng(0).normal(size=(200, 256))
assert np.isfinite(model.fit(x, x, 8, verbose=0).history["loss"]).all()
"""
    python("-c", program)


@on("torch")
@pytest.mark.skipif(KERAS < (3, 16), reason="Keras 3.16 added these on torch")
def test_torch_data_parallel_and_model_parallel(tmp_path):
    from torch_worker import NAMES, train

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "OMP_NUM_THREADS": "1"}

    def work(rank):
        python(ROOT / "tests" / "torch_worker.py", tmp_path, RANK=str(rank), **cluster, **loopback)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(work, (0, 1)))
    for name in NAMES:
        wanted = train(name)[1]
        for run in ("data-0", "data-1", "model-0", "model-1"):
            assert_close(np.load(tmp_path / f"{name}-{run}.npz").values(), wanted, 1e-4)
