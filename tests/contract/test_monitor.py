"""`SwitchMonitor` reports what the reference's switch did."""

import csv
import dataclasses
import math
import os
import re

import keras
import numpy as np
import pytest
from support import (
    BACKEND,
    RATE,
    assert_close,
    assert_same,
    every_switch,
    fit,
    fit_by_hand,
    make,
    multi,
    needs_multi,
    network,
    on,
    python,
    regression,
    snapshot,
)

import keras_ssm
from keras_ssm import StuckSwitchWarning, SwitchMonitor, rules
from keras_ssm.callbacks.probe import Probe

NAME = "SSM-history"


def radii(references, epoch, steps=4):
    return np.concatenate([x for one in references for x in one.radii[steps * epoch :][:steps]])


def share(references, epoch, steps=4):
    kept = [x for one in references for x in one.kept[steps * epoch :][:steps]]
    return 1 - np.concatenate(kept).mean()


def assert_shares(model, name=NAME, batch_size=4, steps=4):
    history = fit(model, batch_size=batch_size, callbacks=[SwitchMonitor()]).history
    references = fit_by_hand(name, 2 * steps, 16 // steps)
    wanted = [share(references, epoch, steps) for epoch in (0, 1)]
    assert all(0 < x < 1 for x in wanted)
    assert history["momentum_dropped"] == pytest.approx(wanted)


@every_switch
def test_report_matches_the_reference(name):
    monitor = SwitchMonitor(quantiles=[0.25, 0.75])
    history = fit(network(make(name)), callbacks=[monitor]).history
    references = fit_by_hand(name)
    assert [report.epoch for report in monitor.reports] == [0, 1]
    for epoch, report in enumerate(monitor.reports):
        assert report.dropped == history["momentum_dropped"][epoch]
        assert report.dropped == pytest.approx(share(references, epoch))
        assert report.layers == {
            "net/hidden": pytest.approx(share(references[:2], epoch)),
            "net/out": pytest.approx(share(references[2:], epoch)),
        }
        for q, found in report.radius.items():
            low, high = np.quantile(radii(references, epoch), [q - 0.02, q + 0.02])
            assert low / 1.05 < found < high * 1.05
        assert report.advice is None


def test_share_reaches_loggers_that_are_listed_before_the_monitor(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loggers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    history = fit(network(make(NAME)), callbacks=[*loggers, SwitchMonitor()]).history
    with open(tmp_path / "log.csv") as file:
        logged = [float(row["momentum_dropped"]) for row in csv.DictReader(file)]
    assert logged == history["momentum_dropped"]
    events = EventAccumulator(str(tmp_path / "train")).Reload()
    assert len(events.Tensors("epoch_momentum_dropped")) == 2


def test_under_loss_scaling():
    assert_shares(network(keras.optimizers.LossScaleOptimizer(make(NAME), 1024.0)))


@needs_multi
def test_under_multi_optimizer():
    assert_shares(network(multi(make(NAME), make(NAME))))


def test_micro_batches_are_not_counted():
    assert_shares(network(make(NAME, gradient_accumulation_steps=2)), batch_size=2)


@on("tensorflow", "jax")
def test_under_xla_with_steps_per_execution():
    assert_shares(network(make(NAME), jit_compile=True, steps_per_execution=2))


@on("tensorflow", "jax")
def test_across_devices(request):
    if BACKEND == "tensorflow":
        with request.getfixturevalue("mirrored").scope():
            model = network(keras.optimizers.LossScaleOptimizer(make(NAME), 1024.0))
        assert_shares(model)
        return
    layout = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["batch", "model"]))
    layout[".*hidden.*kernel"] = (None, "model")
    for distribution in (
        keras.distribution.DataParallel(),
        keras.distribution.ModelParallel(layout_map=layout),
    ):
        keras.distribution.set_distribution(distribution)
        assert_shares(network(make(NAME)))


@on("jax")
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs a choice of cores")
def test_counting_many_weights_on_one_core_does_not_hang():
    program = """
import faulthandler, os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
faulthandler.dump_traceback_later(60, exit=True)
import jax, numpy as np
from keras_ssm.backends import storage
tally = storage.tally((100, 802), None)
add = jax.jit(lambda x: (tally.add(list(range(100)), x + np.arange(100)[:, None]), x @ x.T)[1])
for _ in range(20):
    add(np.ones((100, 802), "int32"))
assert (tally.take() == 20 * np.arange(1, 101)[:, None]).all()
"""
    python("-c", program, JAX_NUM_CPU_DEVICES="1")


def test_model_that_is_built_by_its_first_batch():
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile(make(NAME, threshold=math.inf), "mse")
    with pytest.warns(StuckSwitchWarning):
        assert fit(model, callbacks=[SwitchMonitor()]).history["momentum_dropped"] == [1.0, 1.0]


@pytest.mark.parametrize(("threshold", "words"), [(0, "on.*Momentum"), (math.inf, "off.*SGD")])
def test_stuck_switch_is_reported_once_with_a_threshold_that_acts(threshold, words):
    def watch(threshold):
        monitor = SwitchMonitor()
        fit(network(make(NAME, threshold=threshold)), batch_size=1, callbacks=[monitor])
        return monitor.reports[0]

    with pytest.warns(StuckSwitchWarning, match=f"stuck {words}") as caught:
        report = watch(threshold)
    assert sum(x.category is StuckSwitchWarning for x in caught) == 1
    assert report.dropped == (1.0 if threshold else 0.0)
    suggested = float(re.search(r"threshold=(\S+)", report.advice)[1])
    assert 0.001 < watch(suggested).dropped < 0.1


def test_auto_is_reported_only_when_it_drops_everything():
    def watch(rate):
        model, monitor = keras.Sequential([keras.layers.Dense(1, use_bias=False)]), SwitchMonitor()
        model.compile(keras_ssm.SSM(rate), "mae")
        x, y = np.ones((8, 1)), np.tile([[9.0], [-9.0]], (4, 1))  # Each step turns back.
        model.fit(x, y, 1, shuffle=False, verbose=0, callbacks=[monitor])
        return monitor.reports[0]

    quiet = watch(1e-6)
    assert (quiet.dropped, quiet.advice) == (0, None)
    with pytest.warns(StuckSwitchWarning, match="stuck off.*lower learning rate"):
        watch(0.05)


@pytest.mark.filterwarnings("error::keras_ssm.StuckSwitchWarning")
def test_weights_that_are_not_finite_are_reported_as_a_divergence():
    monitor, (x, y) = SwitchMonitor(), regression()
    with pytest.warns(RuntimeWarning, match="diverged"):
        network(keras_ssm.SSM()).fit(x * np.nan, y, 4, epochs=2, verbose=0, callbacks=[monitor])
    assert math.isnan(monitor.reports[-1].dropped)


def test_rows_that_rest_are_not_counted():
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(4, 3)])
    model.compile(keras_ssm.SSM(threshold=math.inf, lazy=True), "mse")
    probe = Probe(model.optimizer)
    for row in (0, 1, 0, 2):
        model.train_on_batch(np.array([[row]]), np.ones((1, 1, 3)))
    assert [(x.dropped, x.moving) for _, x in probe.take()] == [(3, 3)]


def test_monitor_changes_neither_training_nor_saved_state_and_leaves_no_trace(monkeypatch):
    plain, watched = network(make(NAME)), network(make(NAME))
    fit(plain, 3)
    fit(watched, 1)  # A step that was compiled without the monitor must not be reused.
    assert fit(watched, 1, callbacks=[SwitchMonitor()]).history["momentum_dropped"][0] > 0
    monkeypatch.delattr("keras_ssm.callbacks.probe.Probe.job")
    fit(watched, 1)
    assert_close(watched.get_weights(), plain.get_weights())
    assert_same(*([x.shape for x in snapshot(m.optimizer.variables)] for m in (watched, plain)))


def test_own_switch_has_a_share_but_no_radius(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Downhill(rules.Switch):
        def __call__(self, state, gradient, velocity, step):
            return gradient * velocity >= 0, {}

    monitor = SwitchMonitor()
    fit(network(keras_ssm.Composed(RATE, rules.Velocity(), switch=Downhill())), callbacks=[monitor])
    assert 0 < monitor.reports[-1].dropped < 1
    assert all(map(math.isnan, monitor.reports[-1].radius.values()))
    figure = monitor.plot(tmp_path / "switch.png")
    assert list(figure.axes[0].lines[0].get_ydata()) == [x.dropped for x in monitor.reports]
    assert (tmp_path / "switch.png").read_bytes().startswith(b"\x89PNG")


def test_optimizer_without_a_switch_is_refused():
    with pytest.raises(ValueError, match=r"with a switch.*Adam"):
        network(make("Adam")).fit(*regression(), verbose=0, callbacks=[SwitchMonitor()])
