"""On torch, small weights are joined, so a step launches few operations and waits for none."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    SETTINGS,
    assert_close,
    assert_same,
    draw,
    drive,
    expected,
    make,
    on,
    snapshot,
    tensors,
    variables_of,
)

from keras_ssm import Composed, rules
from keras_ssm.callbacks.probe import Probe

pytestmark = on("torch")
# Reading a value makes Python wait for the device.
WAITS = {"aten._local_scalar_dense", "aten.nonzero", "aten.item"}
FEATURES = {
    "weight_decay": 0.1,
    "clipvalue": 1.0,
    "use_ema": True,
    "gradient_accumulation_steps": 2,
}


def operations(optimizer, weights):
    """Count what two steps dispatch, once the first two have prepared everything."""
    from torch.utils._python_dispatch import TorchDispatchMode

    counts = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            counts[str(function.overloadpacket)] += 1
            return function(*args, **kwargs or {})

    start, (grads,) = draw(1, [(4, 3), (3,)] * (weights // 2))
    variables, grads = variables_of(start), tensors(grads)
    for _ in range(2):
        optimizer.apply(grads, variables)
    with Counting():
        for _ in range(2):
            optimizer.apply(grads, variables)
    return counts


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("features", [{}, FEATURES])
def test_operations_do_not_grow_with_the_number_of_weights(name, features):
    few, many = (operations(make(name, **features), count) for count in (4, 100))
    assert few == many
    assert not WAITS & many.keys()


def test_monitor_adds_no_operation_for_each_weight_and_no_wait():
    optimizers = [make("SSM-auto") for _ in range(2)]
    probes = list(map(Probe, optimizers))
    few, many = map(operations, optimizers, (4, 100))
    assert few == many
    assert not WAITS & many.keys()
    assert [counts.moving for _, counts in probes[1].take()] == [36, 9] * 50


@pytest.mark.parametrize("name", ["EigenSSM", "SSM-auto"])
def test_autocast_changes_no_bit_of_a_step(name):
    import torch

    start, gradients = draw(9, [(6, 3), (6, 3), (5, 2), (3,)])
    with torch.autocast("cpu"):
        inside = drive(make(name, clipnorm=2.0), start, gradients)
    assert_same(inside, drive(make(name, clipnorm=2.0), start, gradients))


def test_random_switch_does_not_wait():
    assert not WAITS & operations(Composed(0.1, rules.Velocity(), switch=rules.Random()), 4).keys()


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@given(
    st.sampled_from(["SSM-secant", "Adam-lazy", "Adadelta"]),
    st.lists(st.lists(st.integers(0, 4), max_size=3).map(tuple), min_size=2, max_size=9),
    st.integers(0, 2**32),
)
def test_joined_and_single_steps_mix(name, shapes, seed):
    """A step in which a weight has no gradient takes that weight's neighbours one by one."""
    start, gradients = draw(5, shapes, seed=seed)
    for step in gradients:
        for g in step:
            g[np.random.default_rng(seed).random(g.shape[:1]) < 0.3] = 0
    if name != "Adam-lazy":  # Its reference counts each weight's steps apart.
        gradients[2][0] = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_ssm.backends.torch.batches.PIECE", 32)
        ours = drive(make(name, weight_decay=0.5), start, gradients)
    assert_close(ours, expected(name, start, gradients, decay=[0.5] * len(shapes)), 1e-4)


def test_state_that_is_set_between_steps_reaches_the_joined_slots():
    start, gradients = draw(4)
    optimizer, variables = make("Adam", gradient_accumulation_steps=3), variables_of(start)
    optimizer.build(variables)
    fresh = snapshot(optimizer.variables)
    optimizer.apply(tensors(gradients[3]), variables)
    optimizer.set_weights(fresh)
    for step in gradients[:3]:
        optimizer.apply(tensors(step), variables)
    wanted = drive(make("Adam", gradient_accumulation_steps=3), start, gradients[:3])
    assert_close(snapshot(variables), wanted)
