"""How often EigenSSM's safeguards act in the study's workloads, and the error without them.

    KERAS_BACKEND=jax python benchmarks/safeguards.py --workloads regression cnn

It takes the data flags of `keras-ssm study`, and scores three seeds on validation.
"""

import statistics
import sys
from typing import Any
from unittest import mock

import numpy as np
from jax import numpy as jnp

import keras_ssm
from keras_ssm.experiments import report
from keras_ssm.experiments.study.training import Arrays, Trainer
from keras_ssm.experiments.study.workloads import WORKLOADS, Sources
from keras_ssm.rules import gain
from keras_ssm_cli.arguments import parser


def run(trainer: Trainer) -> tuple[float, np.ndarray]:
    """Return the median error, and a run's mean counts: restarts, clipped and bounded steps."""
    optimizer, weights = keras_ssm.EigenSSM(), trainer.model(0).trainable_variables
    optimizer.build(weights)
    place = {id(x): i for i, x in enumerate(optimizer.variables)}
    restart = place[id(optimizer.model_slots["restarted_at"])]
    activities = [place[id(optimizer.slots_of(x)["activity"])] for x in weights]
    counts = []

    def update(state: Any, grads: Arrays, old: Arrays, _: Any) -> Any:
        new, slots = optimizer.stateless_apply(state[0], grads, old)
        moves = jnp.array([abs(x - y).max() for x, y in zip(new, old, strict=True)])
        clipped = jnp.array([slots[i][1] for i in activities]) >= gain.LIMIT
        acted = [slots[restart] != state[0][restart], clipped.mean(), (moves > 0.0999).mean()]
        return new, (slots, state[1] + jnp.array(acted))

    def scored(weights: Arrays, state: Any) -> Arrays:
        counts.append(np.array(state[1]))
        return weights

    step, start = trainer.compile(update), ([x.value for x in optimizer.variables], jnp.zeros(3))
    unused = np.zeros(trainer.workload.steps)
    runs = [trainer.run(step, start, unused, i, scored=scored, curve=False) for i in range(3)]
    return statistics.median(errors[-1] for errors, _ in runs), np.mean(counts, axis=0)


def row(name: str, sources: Sources) -> report.Row:
    workload = WORKLOADS[name]
    trainer = Trainer(workload, workload.load(sources))
    error, (restarts, clipped, bounded) = run(trainer)
    with mock.patch.object(gain, "LIMIT", 1e30):  # Nothing is then clipped, or a surprise.
        without = run(trainer)[0]
    return {
        "workload": name,
        "restarts": round(float(restarts), 1),
        "percent_clipped": round(100 * float(clipped) / workload.steps, 2),
        "percent_at_ceiling": round(100 * float(bounded) / workload.steps, 2),
        "error": round(error, 5),
        "error_without_clip_and_restart": round(without, 5),
    }


if __name__ == "__main__":
    args = parser().parse_args(["study", *sys.argv[1:]])
    data = Sources(args.fashion_mnist, args.cifar10, args.cifar100, args.mnist, args.wordnet)
    print(report.table([row(name, data) for name in args.workloads or WORKLOADS]))
