"""Every migration of stored optimizer state, in NumPy.

A migration must leave what it does not recognize as it is. The state may be another optimizer's,
or for weights of other shapes, and is checked afterwards.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_ssm.backends.base.form import Form, matrix_shape
from keras_ssm.rules import Eigenbasis, Radius, SteeredLead
from keras_ssm.rules.formula import Formula

_UNGUARDED, _AUTO = -1.0, -2.0


def upgraded(
    arrays: dict[str, np.ndarray], formula: Formula, forms: Sequence[Form]
) -> dict[str, np.ndarray]:
    """Return today's entries for those of format 3 or less.

    `forms` has one for each weight. The scalars have been through `upgraded_settings`, and may be
    in use already, so only the slots are taken from the result.
    """
    return arrays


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
            rows, columns = matrix_shape(form.shape)
            rotated = len(form.shape) > 1 and not form.table and rows * columns and rule.block > 1
            names += ["rotated_mean_square"]
            if rotated and 1 < rows <= 16384:
                names += ["input_basis", "input_covariance"]
            if rotated and 1 < columns <= rule.block:
                names += ["output_basis", "output_covariance"]
        else:
            names += rule.slots_for(form)
    return names
