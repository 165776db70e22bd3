"""EigenSSM's own mathematics and promises. The contract suite covers it too."""

import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    BACKEND,
    assert_close,
    assert_same,
    draw,
    drive,
    expected,
    fit,
    make,
    multi,
    needs_multi,
    network,
    numpy,
    on,
    snapshot,
    stepper,
    variables_of,
    weights_of,
)

from keras_ssm import SOAP, SSM, Composed, EigenSSM, SwitchMonitor, rules
from keras_ssm.experiments.references.eigen import EigenReference


def run(optimizer, variables, gradients):
    step = stepper(optimizer, variables)
    for grads in gradients:
        step(grads)
    return snapshot(variables)


def test_many_refreshes_match_the_reference_for_every_kind_of_weight():
    # A kernel in padded blocks, one too wide for its output side, a table, and a vector.
    start, gradients = draw(65, [(3, 1, 3, 4), (4, 9), (9, 3), (5,)])
    variables = variables_of(start)
    variables[2] = keras.Variable(start[2], name="embeddings")
    optimizer = EigenSSM(block=5)
    oracle = EigenReference(optimizer.get_config(), start, tables=[2])
    for grads in gradients:
        oracle.step(grads, 0.1)
    wanted = weights_of(oracle.parts)
    found = run(optimizer, variables, gradients)
    assert_close(map(np.subtract, found, start), map(np.subtract, wanted, start), 1e-3)
    bases = [[x.shape for k, x in optimizer.slots_of(v).items() if "basis" in k] for v in variables]
    assert bases == [[(2, 5, 5), (4, 4)], [(1, 4, 4)], [], []]


@pytest.mark.parametrize("ceiling", [0.1, pytest.param(0.001, marks=on("jax"))])
def test_gain_matches_the_reference_as_it_rises_is_held_and_starts_anew(ceiling):
    start, noise = draw(330, [(4, 1), (3,)])
    # A steady slope, overshooting in every step, and then other data.
    slopes = [1] * 120 + [2, -2] * 70 + [-300] * 70
    gradients = [[x + 0.3 * g for g in grads] for x, grads in zip(slopes, noise, strict=True)]
    optimizer, variables, levels = EigenSSM(ceiling, block=1), variables_of(start), []
    oracle = EigenReference(optimizer.get_config(), start)
    for grads in gradients:
        oracle.step(grads, ceiling)
        levels.append(oracle.log_gain)
    assert oracle.restarts == 1
    assert levels[0] + 0.5 < levels[200] == levels[260] != levels[-1]
    assert_close(run(optimizer, variables, gradients), weights_of(oracle.parts), 1e-3)
    assert numpy(optimizer.model_slots["log_gain"]) == pytest.approx(oracle.log_gain, abs=1e-3)


@on("torch")
def test_bases_become_the_eigenvectors_of_the_gradients():
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(3, 3)))[0] for _ in range(2))
    (start,), noise = draw(200, [(3, 3)])
    scales = np.array([1, 30, 0.03])
    gradients = [[(left * scales @ g @ (right * scales).T).astype("float32")] for (g,) in noise]
    optimizer, (variable,) = EigenSSM(), variables_of([start])
    run(optimizer, [variable], gradients)
    for side, wanted in (("input", left), ("output", right)):
        basis = numpy(optimizer.slots_of(variable)[f"{side}_basis"]).reshape(3, 3)
        np.testing.assert_allclose(abs(basis.T @ wanted[:, [1, 0, 2]]), np.eye(3), atol=0.03)


@on("torch")
def test_soap_is_adam_in_the_basis():
    (start,), gradients = draw(9, [(5, 3)])
    optimizer, wanted, mean = SOAP(0.1), start, 0
    (bases,) = EigenReference(EigenSSM().get_config(), [start]).parts
    for t, (g,) in enumerate(gradients, 1):
        left, right, mean = bases.left.basis.copy(), bases.right.basis.copy(), 0.9 * mean + 0.1 * g
        bases.whitened(g, t, 0.99, 1e-8)
        ratio = left.T @ mean @ right / (1 - 0.9**t) / np.sqrt(bases.v / (1 - 0.99**t))
        wanted = wanted - 0.1 * left @ ratio @ right.T
    assert_close(drive(optimizer, [start], gradients), [wanted], 1e-4)


@on("torch")
def test_lead_keeps_the_weight_between_the_path_and_its_weighted_mean():
    (start,), gradients = draw(14, [(3,)])
    t = np.arange(1, 15)
    path = start - 0.1 * np.cumsum(np.minimum(t / 10, 1)[:, None] * np.squeeze(gradients), axis=0)
    mean = np.average(path, axis=0, weights=t * (t + 1) * (t + 2) * (t + 3))
    found = drive(Composed(0.1, rules.Lead(0.75)), [start], gradients)
    assert_close(found, [0.75 * mean + 0.25 * path[-1]])


def assert_sound(optimizer, variable):
    assert np.isfinite(numpy(variable)).all()
    for side in ("input", "output"):
        basis = numpy(optimizer.slots_of(variable)[f"{side}_basis"]).squeeze()
        np.testing.assert_allclose(basis.T @ basis, np.eye(len(basis)), atol=1e-5)


@pytest.fixture(scope="module")
def shared():
    """One compiled step for many runs, each of which starts from the same state."""
    optimizer, variables = EigenSSM(), variables_of(draw(0, [(6, 4)])[0])
    step = stepper(optimizer, variables)
    first = snapshot(variables + optimizer.variables)

    def restart(gradients):
        for variable, value in zip(variables + optimizer.variables, first, strict=True):
            variable.assign(value)
        for gradient in gradients:
            step([np.asarray(gradient, "float32")])
        return optimizer, variables[0]

    return restart


@given(rank=st.integers(0, 2), power=st.integers(-30, 15), seed=st.integers(0, 99))
def test_gradients_of_any_rank_and_size_leave_the_bases_orthogonal(shared, rank, power, seed):
    random = np.random.default_rng(seed)
    left, right = random.integers(-1, 2, (6, rank)), random.integers(-1, 2, (rank, 4))
    assert_sound(*shared(10.0**power * random.normal() * (left @ right) for _ in range(8)))


def test_refresh_that_overflows_keeps_the_basis(shared):
    gradients = [g for (g,) in draw(9, [(6, 4)])[1]]  # The tenth step refreshes.
    optimizer, variable = shared(gradients)
    before = numpy(optimizer.slots_of(variable)["input_basis"])
    shared([*gradients, np.full((6, 4), 1e25)])
    assert not np.isfinite(numpy(optimizer.slots_of(variable)["input_covariance"])).all()
    assert_close([abs(numpy(optimizer.slots_of(variable)["input_basis"]))], [abs(before)])
    assert_sound(optimizer, variable)


@on("torch")
@pytest.mark.parametrize(
    ("form", "most"),
    [
        (rules.Form((50_000, 768), table=True), 2.001),
        (rules.Form((768, 50_000)), 2.01),
        (rules.Form((1_000_000, 2)), 2.001),
        (rules.Form((4096, 4096)), 2.07),
        (rules.Form((3, 3, 512, 512)), 2.51),
        (rules.Form((128, 128)), 6.001),
        (rules.Form((16_000, 16)), 6),
    ],
    ids=str,
)
def test_state_for_each_number_of_a_weight_is_bounded(form, most):
    optimizer = EigenSSM()
    slots = optimizer.first.slots_for(form) | optimizer.second.slots_for(form)
    assert 2 < sum(math.prod(x.shape) for x in slots.values()) / math.prod(form.shape) < most


@on("torch")
@given(st.integers(129, 20_000), st.integers(1, 300), st.booleans())
def test_state_of_a_large_weight_is_at_most_six_times_its_size(long, short, transposed):
    shape = (short, long) if transposed else (long, short)
    slots = EigenSSM().second.slots_for(rules.Form(shape))
    size, state = long * short, sum(math.prod(x.shape) for x in slots.values())
    assert size <= 128**2 or size + state <= 6 * size


@on("torch")
def test_forms_of_keras_layers():
    def form(layer, *shape):
        layer.build((None, *shape))
        return rules.Form.of(layer.weights[0])

    layers = keras.layers
    assert form(layers.Conv2D(1, 3), 8, 8, 256).inputs == 3 * 3 * 256
    assert form(layers.Conv1D(1, 3), 8, 256).inputs == 3 * 256
    assert form(layers.DepthwiseConv2D(3), 8, 8, 256).inputs == 3 * 3
    attention = layers.MultiHeadAttention(4, 8)
    attention.build((None, 5, 48), (None, 5, 48))
    assert [rules.Form.of(x).inputs for x in attention.weights[::2]] == [48, 48, 48, 32]
    both = layers.ReversibleEmbedding(50, 8, tie_weights=False)
    both.build()
    assert [rules.Form.of(x).table for x in both.weights] == [True, False]


@on("torch")
@pytest.mark.parametrize(("period", "rest"), [(2, None), (4, 0), (5, None)])
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_weight_with_a_gradient_in_some_steps_only_is_rotated(period, rest):
    start, gradients = draw(200, [(4, 3), (3,)])
    for t, grads in enumerate(gradients):
        grads[0] = grads[0] if t % period == 0 else None if rest is None else 0 * grads[0]
    optimizer, variables = EigenSSM(), variables_of(start)
    run(optimizer, variables, gradients)
    for side in ("input", "output"):
        assert abs(numpy(optimizer.slots_of(variables[0])[f"{side}_basis"])).max() < 0.999


@on("torch")
def test_nan_stays_in_its_weight():
    start, gradients = draw(6)
    gradients[2][0][0, 0] = np.nan
    optimizer = EigenSSM()
    broken, sound = drive(optimizer, start, gradients)
    assert np.isnan(broken).all()
    assert np.isfinite([*sound, numpy(optimizer.learning_rate)]).all()


@on("torch")
def test_default_rate_shows_the_rate_in_use_and_configs_and_resumes_keep_the_default(tmp_path):
    model, log = network(EigenSSM()), keras.callbacks.LearningRateScheduler(lambda _, rate: rate)
    logged = fit(model, 3, callbacks=[log, SwitchMonitor()]).history
    assert logged["learning_rate"] == pytest.approx(logged["rate_in_use"])
    assert len(set(logged["learning_rate"])) == 3
    assert max(logged["learning_rate"]) < 0.02
    assert model.optimizer.get_config()["learning_rate"] == 0.1
    model.save_weights(tmp_path / "x.weights.h5")
    resumed, whole = network(EigenSSM()), network(EigenSSM())
    resumed.load_weights(tmp_path / "x.weights.h5")
    fit(resumed, 1), fit(whole, 4)
    assert_same(resumed.get_weights(), whole.get_weights())
    model.optimizer.learning_rate = 0.001
    fit(model, 1)
    assert model.optimizer.get_config()["learning_rate"] == 0.001


def test_subclass_that_takes_the_step_decays_at_the_steered_rate():
    class Own(EigenSSM):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    start, gradients = draw(3, [(3,)])
    own = Own.from_config(make("EigenSSM", weight_decay=0.5).get_config())
    assert_close(drive(own, start, gradients), expected("EigenSSM", start, gradients, decay=[0.5]))


@on("torch")
@pytest.mark.parametrize("bad", [{"block": 0}, {"block": 2.5}, {"base_rate": 0}, {"shrinkage": -1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        EigenSSM(**bad)


def test_monitor_shows_each_gain():
    model, monitor = network(make("EigenSSM")), SwitchMonitor()
    history = fit(model, callbacks=[monitor]).history
    wanted = [math.exp(numpy(model.optimizer.model_slots["log_gain"]))] * 4
    assert list(monitor.reports[-1].gains) == [weight.path for weight in model.weights]
    assert list(monitor.reports[-1].gains.values()) == pytest.approx(wanted, rel=1e-4)
    assert history["median_gain"][-1] == pytest.approx(np.median(wanted), rel=1e-4)
    assert "momentum_dropped" not in history
    if BACKEND == "torch":
        assert [axes.get_title() for axes in monitor.plot().axes] == ["Gain", "By weight, epoch 2"]


@on("torch")
@needs_multi
def test_monitor_shows_a_switch_and_gains_together(tmp_path):
    monitor = SwitchMonitor()
    fit(network(multi(SSM(), EigenSSM())), callbacks=[monitor])
    assert (len(monitor.reports[0].layers), len(monitor.reports[0].gains)) == (1, 2)
    assert len(monitor.plot(tmp_path / "x.png").axes) == 5
    assert Image.open(tmp_path / "x.png").format == "PNG"
