"""Every migration of stored optimizer state, in NumPy.

A migration must leave what it does not recognize as it is. The state may be another optimizer's,
or for weights of other shapes, and is checked afterwards.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_ssm.backends.base.form import Form, Shape, matrix_shape
from keras_ssm.rules import Eigenbasis, Radius, Slot, SteeredLead, gain
from keras_ssm.rules.formula import Formula

_UNGUARDED, _AUTO = -1.0, -2.0
_SIDES = ("input", "output")


def upgraded(
    arrays: dict[str, np.ndarray], formula: Formula, forms: Sequence[Form]
) -> dict[str, np.ndarray]:
    """Return today's entries for those of format 3 or less.

    `forms` has one for each weight. The scalars have been through `upgraded_settings`, and may be
    in use already, so only the slots are taken from the result.
    """
    if isinstance(formula.second, Eigenbasis):
        for i, form in enumerate(forms):
            found = {x: arrays[name].shape for x in _SIDES if (name := f"{i}.{x}_basis") in arrays}
            if found == _earlier_bases(form, formula.second.block):  # Else it is another's state.
                _reblock(arrays, f"{i}.", formula.second.slots_for(form), form.shape)
    if isinstance(formula.first, SteeredLead):
        _share_gain(arrays, forms)
    return arrays


def _share_gain(arrays: dict[str, np.ndarray], forms: Sequence[Form]) -> None:
    """Replace each weight's gain by their mean.

    A slot `steering` began with the gain's logarithm plus 2, and ended with the peak of the rate.
    """
    found = {i: arrays.pop(name) for i in range(len(forms)) if (name := f"{i}.steering") in arrays}
    if not found:
        return
    for i in found:
        arrays[f"{i}.activity"] = np.array([1.0, 0.0, 0.0])
    level = np.mean([x[0] - 2 for i, x in found.items() if not forms[i].table] or gain.START)
    peak = max(x[-1] for x in found.values())
    default = np.allclose(np.array([peak, arrays.get("learning_rate", 0)]), gain.CEILING)
    scalars = {"log_gain": level, "mean_log_gain": level, "peak_rate": 0 if default else peak}
    scalars["highest_ceiling"] = peak
    arrays |= {f"model.{name}": np.array(x) for name, x in scalars.items()}


def _reblock(
    arrays: dict[str, np.ndarray], key: str, slots: Mapping[str, Slot], shape: Shape
) -> None:
    """Fit a weight's bases to today's blocks, where those differ.

    Such a side starts from the identity, and the mean squares are turned back to match it.
    """
    squares = arrays.get(f"{key}rotated_mean_square")
    if squares is None or squares.shape != shape:
        return
    squares = squares.reshape(matrix_shape(shape))
    for side in _SIDES:
        names = [f"{side}_basis", f"{side}_covariance"]
        basis, today = arrays.get(key + names[0]), slots.get(names[0])
        if getattr(basis, "shape", None) == getattr(today, "shape", None):
            continue
        if basis is not None and side == "output":
            squares = squares @ (basis**2).T
        elif basis is not None:
            padded = np.pad(squares, [(0, len(basis) * basis.shape[1] - len(squares)), (0, 0)])
            turned = basis**2 @ padded.reshape(*basis.shape[:2], -1)
            squares = turned.reshape(padded.shape)[: len(squares)]
        for name in names:
            arrays.pop(key + name, None)
            arrays |= {key + name: slots[name].first_value("float32")} if today else {}
    arrays[f"{key}rotated_mean_square"] = squares.reshape(shape)


def _earlier_bases(form: Form, block: int) -> dict[str, Shape]:
    """Return the shape that the basis of each rotated side had."""
    (rows, columns), bases = matrix_shape(form.shape), dict[str, Shape]()
    table = form.table or (len(form.shape) == 2 and "reverse_embedding" in form.path)
    if len(form.shape) > 1 and not table and rows * columns and block > 1:
        if 1 < rows <= 16384:
            count = math.ceil(rows / block)
            bases["input"] = (count, *[math.ceil(rows / count)] * 2)
        if 1 < columns <= block:
            bases["output"] = (columns, columns)
    return bases


def upgraded_settings(settings: Mapping[str, Any], formula: Formula) -> dict[str, Any]:
    """Return stored settings, be they entries or part of the origin, with today's numbers."""
    if isinstance(formula.switch, Radius) and settings.get("threshold") == _UNGUARDED:
        return {**settings, "threshold": _AUTO}
    return dict(settings)


def earlier_slots(formula: Formula, form: Form) -> list[str]:
    """Return a weight's slots in format 3 or less, in their order. Legacy .h5 has no names."""
    names: list[str] = []
    for rule in formula.rules:
        if isinstance(rule, SteeredLead):
            names += ["lead", "steering"]
        elif isinstance(rule, Eigenbasis):
            names += ["rotated_mean_square"]
            for side in _earlier_bases(form, rule.block):
                names += [f"{side}_basis", f"{side}_covariance"]
        else:
            names += rule.slots_for(form)
    return names
