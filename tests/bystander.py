"""A program that uses only Keras's optimizers, before and after one of ours exists."""

import importlib
import sys
import tempfile
import warnings

import keras
import numpy as np
from keras import optimizers

X = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)


class Comparable(optimizers.SGD):
    def __eq__(self, other):
        return self is other


def attributes():
    """Return every attribute of Keras's modules and classes."""
    modules = [x for name, x in list(sys.modules.items()) if name.split(".")[0] == "keras"]
    classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    return {
        (holder.__name__, name, id(holder)): value
        for holder in (*modules, *classes)
        for name, value in list(vars(holder).items())
        if not name.startswith("__warning")
    }


def changed(before):
    now, holders = attributes(), {key[2] for key in before}
    keys = (key for key in before | now if key[2] in holders)
    return {key[:2] for key in keys if now.get(key, before) is not before.get(key, now)}


def by_function():
    chosen = optimizers.Adam(0.1), optimizers.SGD(0.1, 0.9)
    return optimizers.MultiOptimizer(lambda weight: chosen["bias" in weight.path])


def outcome(make, folder):
    """Return the bits of a run that saves and resumes, and its warnings and errors."""
    keras.utils.set_random_seed(0)
    keras.utils.clear_session()
    seen = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for resumes in (False, True):
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
            model.compile(make(), "mse", run_eagerly=True)
            if resumes:
                model.load_weights(f"{folder}/x.weights.h5")
            swaps = getattr(getattr(model.optimizer, "inner_optimizer", None), "use_ema", False)
            callbacks = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)] * swaps
            model.fit(X, X, 4, 2, verbose=0, shuffle=False, callbacks=callbacks)
            model.save_weights(f"{folder}/x.weights.h5")
            seen += [x.numpy().tobytes() for x in model.weights + model.optimizer.variables]
    model.optimizer.clipnorm = 0.5
    for name in ("learning_rate", "momentum", "weight_decay", "clipnorm", "nothing"):
        try:
            seen.append(repr(getattr(model.optimizer, name)))
        except AttributeError as error:
            seen.append(str(error))
    told = [str(x.message) for x in caught if x.category is UserWarning]
    return seen, told, sorted(vars(model.optimizer))


def outcomes():
    makers = [Comparable, lambda: optimizers.LossScaleOptimizer(optimizers.Adam(use_ema=True))]
    makers += [by_function] * hasattr(optimizers, "MultiOptimizer")
    with tempfile.TemporaryDirectory() as folder:
        return [outcome(make, folder) for make in makers]


if __name__ == "__main__":
    alone, before = outcomes(), attributes()
    keras_ssm = importlib.import_module("keras_ssm")
    assert not changed(before), changed(before)
    keras_ssm.SSM()
    hooks = changed(before)
    assert 0 < len(hooks) <= 8, hooks
    assert outcomes() == alone
