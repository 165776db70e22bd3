"""What a matrix rule needs of the engine, through the Shampoo that docs/rules.md shows."""

import dataclasses
import re

import keras
import numpy as np
import pytest
from resume import state
from support import (
    BACKEND,
    RATE,
    ROOT,
    assert_close,
    assert_same,
    draw,
    drive,
    fit,
    network,
    on,
    snapshot,
    stepper,
    trained,
    variables_of,
)

from keras_ssm import Composed, rules

_page = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
(_code,) = [x for x in re.findall(r"```python\n(.*?)```", _page, re.S) if "class Shampoo" in x]
exec(_code, _names := {"__name__": __name__})


def shampoo(**arguments):
    return Composed(RATE, rules.Velocity(0.5), _names["Shampoo"](every=3, damping=0.1), **arguments)


def by_hand(weight, gradients):
    def root(x):
        u, s, _ = np.linalg.svd(x + 0.1 * np.eye(len(x)))
        return u @ np.diag(s**-0.25) @ u.T

    flat = [g.reshape(-1, g.shape[-1]).astype("float64") for g in gradients]
    left, right, velocity = np.eye(len(flat[0])), np.eye(weight.shape[-1]), 0
    for t, g in enumerate(flat, 1):
        if t % 3 == 0:
            left, right = (
                root(sum(x @ x.T for x in xs)) for xs in (flat[:t], [x.T for x in flat[:t]])
            )
        velocity = 0.5 * velocity + RATE * g
        weight = weight - (left @ velocity @ right).reshape(weight.shape)
    return weight


def test_shampoo_in_a_compiled_step_tells_kernels_tables_and_vectors_apart():
    start, gradients = draw(7, [(4, 3), (4, 3), (2, 2, 2, 3), (4, 3), (4, 3), (3,)])
    variables = variables_of(start)
    variables[3:5] = [keras.Variable(x, name="embeddings") for x in start[3:5]]
    step = stepper(shampoo(), variables, jit=False)
    for grads in gradients:
        step(grads)
    wanted = [by_hand(start[i], [grads[i] for grads in gradients]) for i in range(3)]
    plain = drive(Composed(RATE, rules.Velocity(0.5)), start, gradients)
    assert_close(snapshot(variables), wanted + plain[3:], 1e-4)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_shampoo_resumes(suffix, tmp_path):
    model = trained(shampoo(gradient_accumulation_steps=2))
    model.save(tmp_path / f"x.{suffix}")
    loaded = keras.models.load_model(tmp_path / f"x.{suffix}")
    fit(model), fit(loaded)
    assert_same(state(loaded), state(model))


@on("tensorflow", "jax")
def test_shampoo_on_two_devices(request):
    if BACKEND == "tensorflow":
        scope = request.getfixturevalue("mirrored").scope()
    else:
        mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
        layout = keras.distribution.LayoutMap(mesh)
        layout[".*hidden.*kernel"] = (None, "model")
        scope = keras.distribution.ModelParallel(layout_map=layout).scope()
    with scope:
        model = trained(shampoo())
    assert_close(state(model), state(trained(shampoo())), 1e-3)


@dataclasses.dataclass(frozen=True)
class Trust(rules.FirstMoment):
    """Steps by a share of the weight's norm. Every other step adds t to a scalar slot."""

    reads_weight = True

    def slots_for(self, form):
        return {"total": rules.Slot((), 1.0)}

    def __call__(self, state, gradient, step):
        def count():
            return step.once("count", lambda: step.count + 0)

        total = step.when(
            lambda t: t % 2 == 0, lambda: state["total"] + count(), lambda: state["total"]
        )
        ratio = keras.ops.sqrt(keras.ops.sum(step.weight**2) / keras.ops.sum(gradient**2))
        return step.rate * ratio * gradient * count() / total, {"total": total}


def test_rule_with_the_weight_a_scalar_slot_and_a_shared_scalar_in_a_branch():
    start, gradients = draw(4, [(3,), (3,), (3,), (2, 2)])
    variables, wanted = variables_of(start), start
    step = stepper(Composed(RATE, Trust()), variables)
    for grads, factor in zip(gradients, (1, 2 / 3, 1, 4 / 7), strict=True):
        step(grads)
        pairs = zip(wanted, grads, strict=True)
        wanted = [w - RATE * factor * np.linalg.norm(w) / np.linalg.norm(g) * g for w, g in pairs]
    assert_close(snapshot(variables), wanted)


def test_fresh_start_restores_a_slot_that_starts_as_the_identity(tmp_path):
    model, fresh = trained(shampoo()), network(shampoo())
    fresh.save_weights(tmp_path / "x.weights.h5")
    model.load_weights(tmp_path / "x.weights.h5")
    roots = model.optimizer.slots_of(model.weights[0])
    assert_same(snapshot([roots["left_root"], roots["left"]]), [np.eye(4), np.zeros((4, 4))])
