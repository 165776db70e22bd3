"""Weights of one shape step as a stack, and go where they would go one by one."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    draw,
    expected,
    make,
    on,
    snapshot,
    stepper,
    variables_of,
)

from keras_ssm.backends import ActiveRunner

pytestmark = on("jax", "torch")


def stacked(optimizer, variables, gradients, limit):
    """Return the weights after the steps, and the numbers of weights in the stacks."""
    heights, unstack = set(), ActiveRunner.unstack

    def counting(self, values, targets):
        heights.add(len(targets))
        unstack(self, values, targets)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ActiveRunner, "stack_limit", lambda *_: limit)
        patch.setattr(ActiveRunner, "unstack", counting)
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
    found, heights = stacked(optimizer, variables, gradients, limit=59)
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
    assert (heights, none) == ({2}, set())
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
