"""Weights of one shape step as a stack, and go where they would go one by one."""

import contextlib

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BACKEND,
    assert_close,
    draw,
    expected,
    fit,
    make,
    on,
    snapshot,
    stepper,
    variables_of,
)

import keras_ssm
from keras_ssm import Composed, rules
from keras_ssm.backends import ActiveRunner

pytestmark = on("jax", "torch")


@contextlib.contextmanager
def stacking(limit):
    """Stack up to `limit` elements on any device, and collect the heights of the stacks."""
    heights, batches = set(), ActiveRunner.batches

    def counting(*arguments):
        found = batches(*arguments)
        heights.update(len(batch.members) for batch in found if batch.stacked)
        return found

    with pytest.MonkeyPatch.context() as patch:
        module = "jax.runner" if BACKEND == "jax" else "torch.batches"
        patch.setattr(f"keras_ssm.backends.{module}.PIECE", limit)
        patch.setattr(ActiveRunner, "batches", counting)
        yield heights


def stacked(optimizer, variables, gradients, limit):
    with stacking(limit) as heights:
        step = stepper(optimizer, variables)
        for grads in gradients:
            step(grads)
    return snapshot(variables), heights


def test_stacks_keep_to_their_limit_and_match_the_reference():
    shapes = [(5, 3)] * 5 + [(3,), (7, 6), (3,), (7, 6), (3,), (3,)]
    start, gradients = draw(9, shapes)
    optimizer, decay = make("EigenSSM", weight_decay=0.5), [0.5] * 10 + [0]
    variables = variables_of(start)
    optimizer.exclude_from_weight_decay(variables[-1:])
    found, heights = stacked(optimizer, variables, gradients, limit=40)
    assert heights == {2, 3}
    assert_close(found, expected("EigenSSM", start, gradients, decay=decay), 1e-3)


def test_tables_half_precision_and_a_nan_stay_apart_from_their_neighbours():
    start, gradients = draw(5, [(4, 3)] * 6)
    gradients[2][0][0, 0] = np.nan

    def run(limit):
        tables = [keras.Variable(x, name="embeddings") for x in start[2:4]]
        variables = [*variables_of(start[:2]), *tables, *variables_of(start[4:], "float16")]
        return stacked(make("EigenSSM"), variables, gradients, limit)

    (together, heights), (alone, none) = run(1000), run(0)
    assert (min(heights), none) == (2, set())
    assert np.isnan(together[0]).all()
    assert_close(together[1:], alone[1:], 1e-3)


@on("torch")
@given(
    st.lists(st.lists(st.integers(0, 5), max_size=3).map(tuple), min_size=1, max_size=3),
    st.integers(0, 200),
)
def test_any_shapes_and_limit_give_the_steps_of_single_weights(shapes, limit):
    start, gradients = draw(5, shapes * 3)
    (together, _), (alone, _) = (
        stacked(make("EigenSSM"), variables_of(start), gradients, x) for x in (limit, 0)
    )
    assert_close(together, alone, 1e-3)


@on("torch")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("second", [rules.Eigenbasis(), rules.EigenbasisFirst(), rules.One()])
@pytest.mark.parametrize(
    ("first", "switch"),
    [
        (rules.Lead(), None),
        (rules.SteeredLead(), None),
        (rules.Velocity(), rules.Radius(2.0)),
        (rules.LookAheadVelocity(), None),
        (rules.LookAheadMean(), None),
    ],
)
def test_torch_warns_of_no_operation_that_it_cannot_map(first, second, switch):
    start, gradients = draw(5, [(4, 3)] * 2)
    (together, _), (alone, _) = (
        stacked(Composed(0.1, first, second, switch), variables_of(start), gradients, limit)
        for limit in (1000, 1)
    )
    assert_close(together, alone, 1e-3)


@on("torch")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [keras_ssm.Muon, keras_ssm.SOAP])
def test_stacks_of_the_other_matrix_optimizers(kind):
    start, gradients = draw(5, [(4, 3), (3,)] * 2)
    (together, heights), (alone, _) = (
        stacked(kind(0.1, use_ema=True), variables_of(start), gradients, x) for x in (1000, 1)
    )
    assert heights == {2}
    assert_close(together, alone, 1e-3)


@on("jax")
def test_stacks_of_weights_that_are_sharded_differently_accumulate_in_fit():
    def run(limit):
        layers = [keras.layers.Dense(size, name=f"d{i}") for i, size in enumerate((4, 4, 2))]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.set_weights(draw(0, [tuple(x.shape) for x in model.weights], seed=1)[0])
        model.compile(make("EigenSSM", gradient_accumulation_steps=2, block=1), "mse")
        with stacking(limit) as heights:
            fit(model)
        return model.get_weights(), heights

    alone, _ = run(0)
    layout = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["batch", "model"]))
    layout["d0.*kernel"] = (None, "model")
    with keras.distribution.ModelParallel(layout_map=layout).scope():
        together, heights = run(1000)
    assert heights == {2}
    assert_close(together, alone, 1e-3)
