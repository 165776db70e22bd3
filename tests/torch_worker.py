"""One of two local workers: `torch_worker.py FOLDER`, with the variables that torchrun sets."""

import os
import sys
from pathlib import Path

import keras
import numpy as np
from support import CONTRACT, make, network, regression, snapshot

import keras_ssm

FEATURES = {"clipnorm": 0.5, "weight_decay": 0.5, "gradient_accumulation_steps": 2, "use_ema": True}
SWITCHES = {"Sign": keras_ssm.rules.Sign(), "Random": keras_ssm.rules.Random(0.5)}
NAMES = [*CONTRACT, *SWITCHES]


def train(name, rows=slice(None), batch_size=4):
    """Return the model, and its final weights followed by the monitor's shares."""
    if name in SWITCHES:
        velocity = keras_ssm.rules.Velocity()
        optimizer = keras_ssm.Composed(0.1, velocity, switch=SWITCHES[name], **FEATURES)
    else:
        optimizer = make(name, **FEATURES)
    model, x, y = network(optimizer), *regression()
    callbacks = [keras_ssm.SwitchMonitor()] if optimizer.switch else []
    history = model.fit(
        x[rows], y[rows], batch_size, epochs=2, shuffle=False, verbose=0, callbacks=callbacks
    ).history
    return model, [*snapshot(model.weights), history.get("momentum_dropped", [])]


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    keras.distribution.initialize()
    layout = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["batch", "model"]))
    layout[".*hidden.*kernel"] = (None, "model")
    for name in NAMES:
        with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
            np.savez(folder / f"{name}-data-{rank}.npz", *train(name, slice(rank, None, 2), 2)[1])
        with keras.distribution.ModelParallel(layout_map=layout, auto_shard_dataset=False).scope():
            model, result = train(name)
            np.savez(folder / f"{name}-model-{rank}.npz", *result)
            slots = [x.value for x in model.optimizer.variables if x.shape == (4, 6)]
            assert {x.to_local().shape for x in slots} == {(4, 3)}
