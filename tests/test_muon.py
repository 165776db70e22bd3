"""Muon, SOAP and AdamW against optax, Keras and an SVD."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from resume import state
from support import (
    assert_close,
    assert_same,
    draw,
    drive,
    expected,
    fit,
    on,
    snapshot,
    stepper,
    trained,
    variables_of,
)

import keras_ssm
from keras_ssm import SOAP, AdamW, Composed, Muon, rules

# A dense layer each way, a convolution, attention's two kinds of kernel, and a vector.
SHAPES = [(6, 4), (3, 7), (3, 3, 2, 5), (6, 2, 3), (2, 3, 6), (5,)]


@on("jax")
@pytest.mark.parametrize(("nesterov", "scale"), [(True, 1.0), (False, 1e-3)])
def test_muon_matches_optax_on_every_kind_of_kernel(nesterov, scale):
    import jax
    import optax

    start, gradients = draw(6, SHAPES[:-1], scale)
    axes = [((0,), (1,)), ((0,), (1,)), ((0, 1, 2), (3,)), ((0,), (1, 2)), ((0, 1), (2,))]
    oracle = optax.contrib.muon(
        0.1,
        nesterov=nesterov,
        weight_decay=0.3,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=[optax.contrib.MuonDimensionNumbers(*x) for x in axes],
    )
    wanted, slots, update = start, oracle.init(start), jax.jit(oracle.update)
    variables = variables_of(start)
    step = stepper(Muon(0.1, weight_decay=0.3, nesterov=nesterov), variables)
    for grads in gradients:
        changes, slots = update(grads, slots, wanted)
        wanted = optax.apply_updates(wanted, changes)
        step(grads)
    assert_close(snapshot(variables), wanted, 1e-4)


@on("torch")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"weight_decay": None, "adam_weight_decay": 0.5, "adam_lr_ratio": 0.25, "rms_rate": None},
        {"weight_decay": 0.5, "adam_weight_decay": None, "exclude_layers": ["w1$"], "ns_steps": 3},
        {"exclude_embeddings": False, "muon_a": 1.5, "muon_b": -0.5, "muon_c": 0.0},
        {"adam_beta_1": 0.5, "adam_beta_2": 0.9, "momentum": 0.5},
    ],
)
def test_muon_means_by_its_arguments_what_keras_does(arguments):
    start, gradients = draw(4, [(6, 4), (3, 7), (5,), (5, 3)])

    def run(kind):
        variables = [*variables_of(start[:3]), keras.Variable(start[3], name="embeddings")]
        optimizer = kind(0.1, nesterov=False, **arguments)  # Keras's look-ahead is not debiased.
        step = stepper(kind.from_config(optimizer.get_config()), variables)
        for grads in gradients:
            step(grads)
        return snapshot(variables)

    assert_close(run(Muon), run(keras.optimizers.Muon), 1e-4)


@on("torch")
@given(st.integers(1, 9), st.integers(1, 9), st.integers(-12, 12), st.integers(0, 99))
def test_muon_keeps_the_singular_vectors_of_a_gradient_of_any_size(rows, columns, power, seed):
    _, [[gradient]] = draw(1, [(rows, columns)], 10.0**power, seed)
    optimizer = Muon(1.0, weight_decay=None, rms_rate=None)
    left, values, right = np.linalg.svd(gradient.astype("float64"), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert_close(drive(optimizer, [0 * gradient], [[gradient]]), [-left * values @ right], 1e-3)


@on("torch")
@pytest.mark.parametrize("arguments", [(), (0.1, 0.5, 0.8, 0.9, 1e-7, True, 0.5)])
def test_adamw_takes_keras_arguments_in_its_order(arguments):
    start, gradients = draw(6)
    theirs = keras.optimizers.AdamW(*arguments)
    assert_close(drive(AdamW(*arguments), start, gradients), drive(theirs, start, gradients), 1e-4)


@on("torch")
def test_soap_without_rotation_is_adam():
    start, gradients = draw(9)
    found = drive(SOAP(0.125, beta_2=0.999, block=1), start, gradients)
    assert_close(found, expected("Adam", start, gradients))


@pytest.mark.parametrize("name", ["Muon", "SOAP", pytest.param("AdamW", marks=on("torch"))])
def test_resumes_with_keras_features(name, tmp_path):
    features = {"gradient_accumulation_steps": 2, "use_ema": True, "global_clipnorm": 1.0}
    own = {"exclude_layers": ["out"]} if name == "Muon" else {}
    model = trained(getattr(keras_ssm, name)(0.01, **features, **own))
    model.save(tmp_path / "x.keras")
    loaded = keras.models.load_model(tmp_path / "x.keras")
    before, after = fit(model).history["loss"]
    fit(loaded)
    assert after < before
    assert_same(state(loaded), state(model))


@on("torch")
@pytest.mark.parametrize(
    "bad",
    [{"ns_steps": 0}, {"exclude_layers": "head"}, {"adam_beta_1": 1}, {"rms_rate": -1}],
    ids=str,
)
def test_bad_settings_of_muon_are_named(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        Muon(**bad)


@on("torch")
def test_orthogonal_needs_a_mean():
    with pytest.raises(ValueError, match="`first` must be a"):
        drive(Composed(0.1, second=rules.Orthogonal()), *draw(1))
