"""What `compare` and the study both read from their runs."""

import collections
import math
import statistics

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from support import on

from keras_ssm.experiments import sweeps

Outcome = collections.namedtuple("Outcome", "score failed")

pytestmark = on("torch")


@given(st.lists(st.floats(-1e6, 1e6), min_size=1), st.booleans())
def test_spread_of_finite_scores(scores, higher):
    assert sweeps.spread(scores, higher) == (statistics.median(scores), min(scores), max(scores))


def test_a_blow_up_ranks_worst_in_either_direction():
    assert sweeps.show([1, 2, math.nan], True) == "1 (diverged to 2)"
    assert sweeps.show([0.01, 0.02, math.inf], False, ".1f", 100) == "2.0 (1.0 to diverged)"


def test_best_rate_has_the_fewest_failures_and_then_the_best_median():
    sweep = {
        1: [Outcome(3, False)] * 3,
        2: [Outcome(2, False)] * 3,
        4: [Outcome(1, False), Outcome(1, False), Outcome(9, True)],
    }
    assert (sweeps.best(sweep, False), sweeps.best(sweep, True)) == (2, 1)
    line = sweeps.draw(Figure().subplots(), {"x": sweep}, False)["x"]
    np.testing.assert_array_equal(line.get_ydata(), [3, 2, math.nan])
    assert sweeps.draw(Figure().subplots(), {"x": {4: sweep[4]}}, False)["x"].get_ydata() == [1]


@given(st.sampled_from([1e-9, 1, 1e9]))
def test_collapse_does_not_depend_on_the_unit(unit):
    errors = [sweeps.collapsed(unit * x, unit, False) for x in (0.99, 0.9999, 2, math.nan)]
    gains = [sweeps.collapsed(unit * x, unit, True) for x in (1.01, 1.0001, 0.5, math.nan)]
    assert errors == gains == [False, True, True, True]
