"""Sums over all weights, and the scalars that a rule keeps once for the model."""

import dataclasses

import keras
import numpy as np
import pytest
from resume import state
from support import (
    BACKEND,
    RATE,
    assert_close,
    assert_same,
    draw,
    drive,
    fit,
    numpy,
    on,
    snapshot,
    stepper,
    tensors,
    trained,
    variables_of,
)

from keras_ssm import Composed, rules
from keras_ssm.backends import arrays

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
SHAPES = [(4, 3), (3,), (4, 3), (3,)]


@keras.saving.register_keras_serializable("tests")
@dataclasses.dataclass(frozen=True)
class Norm(rules.FirstMoment):
    """Adagrad with one sum for all kernels, times the number of weights. It halves the rate."""

    def model_slots(self):
        return {"total": 1.0}

    def terms(self, state, gradient, step):
        kernel = {"squares": arrays.sum(gradient * gradient)} if step.form.kernel else {}
        return kernel | {"weights": 1.0}

    def advance(self, model, sums, step):
        total = model["total"] + sums["squares"] + sums["nothing"]
        factor = arrays.maximum(sums["weights"], 1.0) / arrays.sqrt(total)
        return {"factor": factor}, {"total": total, "learning_rate": step.rate / 2}

    def __call__(self, state, gradient, step):
        return step.rate * step.shared["factor"] * gradient, {}


class HandsBack(Composed):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate)


def by_hand(weights, gradients, fall=0.5):
    total = 1.0
    for t, grads in enumerate(gradients):
        given = [g for g in grads if g is not None]
        total += sum(np.sum(g * g) for g in given if g.ndim > 1)
        rate = RATE * fall**t * len(given) / np.sqrt(total)
        weights = [w if g is None else w - rate * g for w, g in zip(weights, grads, strict=True)]
    return weights, total


@pytest.mark.parametrize("kind", [Composed, HandsBack])
def test_compiled_steps_with_a_missing_gradient(kind):
    start, gradients = draw(3, SHAPES)
    gradients[1][2] = None
    optimizer, variables = kind(RATE, Norm()), variables_of(start)
    step = stepper(optimizer, variables)
    for grads in gradients:
        step(grads)
    wanted, total = by_hand(start, gradients)
    assert_close(snapshot([*variables, optimizer.model_slots["total"]]), [*wanted, total])
    assert numpy(optimizer.learning_rate) == RATE / 8


def test_a_schedule_is_not_written_to():
    start, gradients = draw(3, SHAPES)
    assert_close(
        drive(Composed(lambda: RATE, Norm()), start, gradients), by_hand(start, gradients, 1)[0]
    )


def test_accumulation_advances_once_and_counts_the_weights_that_had_a_gradient():
    start, (a, b) = draw(2, SHAPES)
    a[0] = b[0] = b[1] = None
    variables = variables_of(start)
    step = stepper(Composed(RATE, Norm(), gradient_accumulation_steps=2), variables)
    step(a), step(b)
    means = [None, a[1] / 2, (a[2] + b[2]) / 2, (a[3] + b[3]) / 2]
    assert_close(snapshot(variables), by_hand(start, [means])[0])


def test_a_skipped_step_and_a_direct_update_step_store_nothing():
    start, (grads,) = draw(1, SHAPES)
    optimizer, variables = Composed(RATE, Norm()), variables_of(start)
    wrapper = keras.optimizers.LossScaleOptimizer(optimizer)
    stepper(wrapper, variables)([g * np.inf for g in grads])
    optimizer.update_step(tensors(grads)[0], variables[0], RATE)
    assert_close(snapshot(variables), [start[0] - RATE * grads[0], *start[1:]])
    assert_same(snapshot([optimizer.model_slots["total"], optimizer.learning_rate]), [1, RATE])


@dataclasses.dataclass(frozen=True)
class Snapshots(rules.SecondMoment):
    """Every other step, a kernel notes its gradient less the mean of all kernels' notes."""

    def slots_for(self, form):
        return {"note": rules.Slot(form.shape)} if form.kernel else {}

    def decay_for(self, form, weight_decay):
        return weight_decay if form.kernel else 2.0

    def precondition(self, first, state, gradient, step):
        return 0 * gradient, {}

    def upkeep(self):
        def centred(notes):
            return [note - sum(notes) / len(notes) for note in notes]

        return (
            rules.Upkeep(lambda t: t % 2 == 0, ("note",), lambda _, g, s: {"note": g}, centred),
        )


@pytest.mark.parametrize("decay", [None, 1.0])
def test_upkeep_runs_when_due_and_each_weight_has_its_own_decay(decay):
    start, gradients = draw(3, SHAPES)
    optimizer, variables = (
        Composed(RATE, second=Snapshots(), weight_decay=decay),
        variables_of(start),
    )
    optimizer.exclude_from_weight_decay(variables[3:])
    step = stepper(optimizer, variables)
    for grads in gradients:
        step(grads)
    note = (gradients[1][0] - gradients[1][2]) / 2
    assert_close(snapshot(optimizer.slots_of(x)["note"] for x in variables[::2]), [note, -note])
    factors = (1 - RATE * np.array([decay or 0, 2, decay or 0, 0])) ** 3
    assert_close(snapshot(variables), [f * w for f, w in zip(factors, start, strict=True)])


def test_a_file_resumes(tmp_path):
    model = trained(Composed(RATE, Norm()))
    model.save(tmp_path / "x.keras")
    loaded = keras.models.load_model(tmp_path / "x.keras")
    fit(model), fit(loaded)
    assert_same(state(loaded), state(model))


@on("tensorflow", "jax")
def test_two_devices(request):
    tensorflow = BACKEND == "tensorflow"
    both = request.getfixturevalue("mirrored") if tensorflow else keras.distribution.DataParallel()
    with both.scope():
        model = trained(Composed(RATE, Norm()))
    assert_close(state(model), state(trained(Composed(RATE, Norm()))), 1e-4)
