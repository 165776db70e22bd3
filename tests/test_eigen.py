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
    draw,
    drive,
    expected,
    fit,
    fit_by_hand,
    make,
    multi,
    needs_multi,
    network,
    numpy,
    on,
    snapshot,
    stepper,
    variables_of,
)

from keras_ssm import SSM, Composed, EigenSSM, SwitchMonitor, rules
from keras_ssm.experiments.references.eigen import EigenReference
from keras_ssm.rules import gain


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
    references = [EigenReference(optimizer.get_config(), x, i == 2) for i, x in enumerate(start)]
    for grads in gradients:
        wanted = [one.step(g, 0.1) for one, g in zip(references, grads, strict=True)]
    found = run(optimizer, variables, gradients)
    assert_close(map(np.subtract, found, start), map(np.subtract, wanted, start), 1e-3)
    bases = [[x.shape for k, x in optimizer.slots_of(v).items() if "basis" in k] for v in variables]
    assert bases == [[(2, 5, 5), (4, 4)], [(1, 4, 4)], [], []]


@pytest.mark.parametrize("ceiling", [0.1, 0.002])
def test_gain_matches_the_reference_through_rises_brakes_drops_and_falls(ceiling):
    (start,), noise = draw(900, [(4,)])
    # A steady slope, a wall, slopes that take turns, and overshooting in every step.
    wall, turns = list(-np.geomspace(1, 100, 30)), ([-1] * 40 + [1] * 40) * 4
    slopes = [1] * 200 + wall + turns + [9, -9] * 175
    gradients = [[np.float32(slope + 0.3 * g)] for slope, (g,) in zip(slopes, noise, strict=True)]
    optimizer, levels = EigenSSM(ceiling), []
    one = EigenReference(optimizer.get_config(), start)
    for (gradient,) in gradients:
        one.step(gradient, ceiling)
        levels.append(one.log_gain)
    assert one.drops or ceiling < 0.1
    assert min(levels[500:]) < gain.FLOOR < 0 < max(levels)
    (variable,) = variables_of([start])
    assert_close(run(optimizer, [variable], gradients), [one.weight], 1e-3)
    moved = numpy(optimizer.slots_of(variable)["steering"])[0]
    assert moved + gain.START == pytest.approx(one.log_gain, abs=1e-3)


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
    unrotated = Composed(0.125, rules.Mean(), rules.Eigenbasis(0.999, block=1))
    assert_close(drive(unrotated, [start], gradients), expected("Adam", [start], gradients))
    optimizer, wanted, mean = Composed(0.1, rules.Mean(), rules.Eigenbasis()), start, 0
    bases = EigenReference(EigenSSM().get_config(), start)
    for t, (g,) in enumerate(gradients, 1):
        left, right, mean = bases.left.basis.copy(), bases.right.basis.copy(), 0.9 * mean + 0.1 * g
        bases.step(g, 0.1)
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
    gradients = [g for (g,) in draw(7, [(6, 4)])[1]]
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
    ],
    ids=str,
)
def test_state_for_each_number_of_a_weight_is_bounded(form, most):
    optimizer = EigenSSM()
    slots = optimizer.first.slots_for(form) | optimizer.second.slots_for(form)
    assert 2 < sum(math.prod(x.shape) for x in slots.values()) / math.prod(form.shape) < most


def travel(optimizer, steps=600):
    """Return each step's length down a slope that never ends, where the gain grows fastest."""
    (variable,) = variables_of([np.zeros(1)])
    step, path = stepper(optimizer, [variable]), [0.0]
    for _ in range(steps):
        step([np.ones(1, "float32")])
        path.append(numpy(variable).item())
    return -np.diff(path)


@on("jax")
def test_rate_is_a_ceiling_and_the_gain_does_not_undo_a_cut():
    assert 1e-5 < travel(EigenSSM(2e-5)).max() < 2e-5
    assert 0.05 < travel(EigenSSM()).max() < 0.1
    cut = travel(EigenSSM(keras.optimizers.schedules.PiecewiseConstantDecay([49], [0.1, 0.01])))
    assert cut[50:].max() < 0.2 * cut[49]
    assert cut[50] == pytest.approx(0.1 * cut[49], rel=0.1)


def test_subclass_that_takes_the_step_decays_at_the_steered_rate():
    class Own(EigenSSM):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    start, gradients = draw(3, [(3,)])
    own = Own.from_config(make("EigenSSM", weight_decay=0.5).get_config())
    assert_close(drive(own, start, gradients), expected("EigenSSM", start, gradients, decay=[0.5]))


@on("torch")
@pytest.mark.parametrize("bad", [{"block": 0}, {"block": 2.5}, {"base_rate": 0}, {"beta_1": 1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        EigenSSM(**bad)


def test_monitor_shows_each_gain():
    model, monitor = network(make("EigenSSM")), SwitchMonitor()
    history = fit(model, callbacks=[monitor]).history
    wanted = [math.exp(one.log_gain) for one in fit_by_hand("EigenSSM")]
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
