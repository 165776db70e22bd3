"""With `lazy=True`, rows without a gradient rest."""

import numpy as np
import pytest
from support import (
    assert_close,
    assert_same,
    both_forms,
    drive,
    expected,
    make,
    on,
    snapshot,
    variables_of,
)

NAMES = ["SSM-auto", "SSM-secant", "Momentum", "NAG", "RMSprop", "Adam", "NAdam"]


@pytest.mark.parametrize("name", NAMES)
def test_sparse_and_dense_gradients_move_and_decay_only_their_rows(name):
    start, sparse_steps, dense_steps = both_forms()
    wanted = expected(name, start, dense_steps, decay=[0.5, 0.5], lazy=True)
    assert not np.allclose(wanted[0], expected(name, start, dense_steps, decay=[0.5, 0.5])[0])
    for steps in (sparse_steps, dense_steps):
        assert_close(drive(make(name, lazy=True, weight_decay=0.5), start, steps), wanted)


@on("torch")
def test_lazy_adam_is_torch_sparse_adam():
    import torch

    start, steps, _ = both_forms(([4, 1, 4], [0, 0], [5, 1, 2], [4, 2, 4, 0]))
    table = torch.tensor(start[0])
    theirs = torch.optim.SparseAdam([table], 0.125, eps=1e-12)
    for step in steps:
        table.grad = step[0].cpu()
        theirs.step()
    ours = drive(make("Adam", lazy=True, epsilon=1e-12), start, steps)
    assert_close(ours[:1], [table.numpy()])
    assert_same([ours[0][3]], [start[0][3]])


def test_average_still_follows_every_row():
    start, steps, _ = both_forms(([0], [0], [1]))
    optimizer = make("Momentum", lazy=True, use_ema=True, ema_momentum=0.5)
    variables, seen = variables_of(start), []
    for step in steps:
        optimizer.apply(step[:1], variables[:1])
        seen += snapshot(variables[:1])
    optimizer.finalize_variable_values(variables[:1])
    assert_close(snapshot(variables[:1]), [seen[0] / 4 + seen[1] / 4 + seen[2] / 2])


@on("tensorflow")
@pytest.mark.parametrize("name", ["SSM-auto", "Adam"])
def test_no_tensor_of_a_sparse_step_is_as_large_as_the_table(name):
    import tensorflow as tf

    variables = variables_of([np.zeros((1000, 3))])
    optimizer = make(name, lazy=True, weight_decay=0.1, global_clipnorm=1.0)
    optimizer.build(variables)

    @tf.function
    def step(values, indices):
        optimizer.apply([tf.IndexedSlices(values, indices)], variables)

    graph = step.get_concrete_function(tf.ones((2, 3)), tf.constant([1, 7])).graph
    ops = graph.get_operations()
    assert sum(op.type == "ResourceScatterUpdate" for op in ops) == 2 + (name == "Adam")
    # TensorFlow follows each write with a read that nothing uses, and that it then prunes.
    large = [x for op in ops for x in op.outputs if x.shape == (1000, 3) and x.consumers()]
    assert not large
