"""One of two local workers: `tensorflow_worker.py FOLDER`, with TF_CONFIG set."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

FEATURES = {"clipnorm": 1.0, "gradient_accumulation_steps": 2, "weight_decay": 0.5}


def train(strategy, name, start, parts):
    import keras
    from support import make, snapshot, variables_of

    with strategy.scope():
        variables = variables_of(start)
        optimizer = keras.optimizers.LossScaleOptimizer(make(name, **FEATURES), 2.0)
        optimizer.build(variables)

    def replica_step(grads):
        optimizer.apply([g * optimizer.dynamic_scale for g in grads], variables)

    step = tf.function(lambda grads: strategy.run(replica_step, args=(grads,)))
    for grads in parts:
        step(grads)
    return snapshot(variables)


if __name__ == "__main__":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # It must precede every other op.
    from support import CONTRACT, draw

    index = strategy.cluster_resolver.task_id
    start, parts = draw(0)[0], draw(5, seed=index + 1)[1]
    if index == 1:
        parts[2][1][0] = np.inf
    for name in CONTRACT:
        np.savez(Path(sys.argv[1]) / f"{name}-{index}.npz", *train(strategy, name, start, parts))
