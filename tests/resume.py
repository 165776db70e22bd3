"""The second half of every saved run, for a fresh process: `resume.py FOLDER WAY...`."""

import sys
from pathlib import Path

import keras
import numpy as np
from support import CONTRACT, fit, make, network, snapshot

# Their state goes through every kind of file. The others' goes through `.keras`.
EVERY_WAY = ["SSM-auto", "EigenSSM"]


def names_for(way):
    return CONTRACT if way == "keras" else EVERY_WAY


def compiled(name, rate=None):
    """Return a model whose optimizer has every kind of state."""
    optimizer = make(name, rate, weight_decay=0.5, use_ema=True, gradient_accumulation_steps=3)
    model = network(optimizer)
    optimizer.exclude_from_weight_decay([model.get_layer("out").kernel], ["bias"])
    return model


def state(model):
    return snapshot(model.weights + model.optimizer.variables)


def resumed(folder, name, way):
    if way in ("keras", "h5"):
        return keras.models.load_model(folder / f"{name}.{way}")
    model = compiled(name)
    if way == "weights":
        model.load_weights(folder / f"{name}.weights.h5")
    elif way == "checkpoint":
        import tensorflow as tf

        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(folder / name))
    return model


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for way in sys.argv[2:]:
        for name in filter(lambda x: (folder / f"{x}.keras").exists(), names_for(way)):
            model = resumed(folder, name, way)
            assert "jit_compile" not in model.optimizer.get_config()  # Nobody turned XLA off.
            if way == "backup":
                fit(model, 2, callbacks=[keras.callbacks.BackupAndRestore(folder / name)])
            else:
                fit(model, 1)
            np.savez(folder / f"{name}-{way}.npz", *state(model))
