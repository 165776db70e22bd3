"""EigenSSM's state of format 3 opens whole under today's rules."""

import math

import h5py
import keras
import numpy as np
import pytest
from resume import compiled
from support import KERAS, ROOT, assert_close, assert_same, fit, numpy, on, starts_afresh

from keras_ssm import EigenSSM, rules
from keras_ssm.engine.upgrade import upgraded
from keras_ssm.rules.formula import Formula

GOLDEN = ROOT / "tests" / "golden" / "format-3"


@pytest.mark.parametrize("suffix", ["weights.h5", "keras"])
def test_golden_state_keeps_its_slots_and_count_and_goes_on(suffix):
    with h5py.File(GOLDEN / "EigenSSM.weights.h5") as file:
        stored = {key: np.array(x) for key, x in file["optimizer/vars"].items()}
    model = compiled("EigenSSM")
    if suffix == "keras" and KERAS < (3, 15):
        pytest.skip("the file is of a later Keras")
    with starts_afresh(None):
        if suffix == "keras":
            model = keras.models.load_model(GOLDEN / "EigenSSM.keras")
        else:
            model.load_weights(GOLDEN / "EigenSSM.weights.h5")
        model.optimizer.build(model.trainable_variables)
    optimizer = model.optimizer
    slots = {
        f"{i}.{name}": numpy(slot)
        for i, weight in enumerate(model.trainable_variables)
        for name, slot in optimizer.slots_of(weight).items()
    }
    kept = [name for name in stored if "." in name and "steering" not in name]
    assert {"0.lead", "0.rotated_mean_square", "0.input_basis", "2.output_covariance"} <= set(kept)
    assert_same([slots[x] for x in kept], [stored[x] for x in kept])
    assert numpy(optimizer.variables[0]) == stored["iteration"] > 0
    levels = [stored[f"{i}.steering"][0] - 2 for i in range(4)]
    assert numpy(optimizer.model_slots["log_gain"]) == pytest.approx(np.mean(levels))
    assert numpy(optimizer.model_slots["peak_rate"]) == stored["0.steering"][-1]
    losses = fit(model, 4).history["loss"]
    assert losses[-1] < losses[0]


def state_of(form, bases, rate=0.1):
    """Return one weight's entries as format 3 had them, with a peak rate of 0.1."""
    random = np.random.default_rng(0)
    arrays = {"0.rotated_mean_square": random.uniform(size=form.shape), "learning_rate": rate}
    arrays |= {"0.lead": random.normal(size=form.shape), "0.steering": np.array([0.5] * 6 + [0.1])}
    for side, shape in bases.items():
        arrays[f"0.{side}_basis"] = np.linalg.qr(random.normal(size=shape))[0]
        arrays[f"0.{side}_covariance"] = np.ones(shape)
    return arrays


def upgrade(arrays, form, **settings):
    optimizer = EigenSSM(**settings)
    formula = Formula(optimizer.first, optimizer.second, None)
    return upgraded(dict(arrays), formula, [form]), formula.slots_for(form)


@on("torch")
@pytest.mark.parametrize(
    ("form", "bases"),
    [
        (rules.Form((5, 3), constrained=True), {"input": (1, 5, 5), "output": (3, 3)}),
        (rules.Form((2100, 4)), {"input": (17, 124, 124), "output": (4, 4)}),
        (rules.Form((5, 3), path="head/reverse_embeddings"), {}),
    ],
    ids=["constrained", "thin", "head"],
)
def test_weights_that_are_rotated_otherwise_today_keep_their_mean_squares(form, bases):
    old = state_of(form, bases)
    new, slots = upgrade(old, form)
    shapes = {name[2:]: x.shape for name, x in new.items() if name.startswith("0.")}
    assert shapes == {name: slot.shape for name, slot in slots.items()}
    squares = new["0.rotated_mean_square"]
    assert squares.sum() == pytest.approx(old["0.rotated_mean_square"].sum(), rel=0.01)
    if form.constrained:  # Each entry's variance, if the rotated entries are independent.
        turn = np.kron(old["0.input_basis"][0], old["0.output_basis"])
        covariance = turn * old["0.rotated_mean_square"].ravel() @ turn.T
        assert_close([squares.ravel()], [np.diag(covariance)])


@on("torch")
def test_default_rate_stays_the_default_a_lowered_one_a_cut_and_other_blocks_foreign():
    form, bases = rules.Form((5, 3)), {"input": (1, 5, 5), "output": (3, 3)}
    assert upgrade(state_of(form, bases), form)[0]["model.peak_rate"] == 0
    lowered, _ = upgrade(state_of(form, bases, 0.01), form)
    assert math.isclose(lowered["model.peak_rate"], 0.1)
    assert upgrade(state_of(form, bases), form, block=2)[0]["0.input_basis"].shape == (1, 5, 5)
