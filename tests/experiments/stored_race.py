"""The race that the run records in tests/golden/runs-* belong to. Never change it.

Each release there ran `race` on torch twice: to its end, in `whole`, and until it was killed in
the second epoch of the second seed, in `killed`. The layer has no config of Keras's, so that the
records' hashes hold for every version of Keras.
"""

import keras
import numpy as np

import keras_ssm

X = np.sin(np.arange(128.0).reshape(32, 4) ** 2).astype("float32")
Y = X @ np.float32([[9], [-20], [4], [0]])


class Linear(keras.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((4, 1), "zeros", name="kernel")

    def call(self, x):
        return keras.ops.matmul(x, self.kernel)

    def get_config(self):
        return {}


def race(out, optimizers=("ssm",), **changes):
    return keras_ssm.compare(
        lambda: keras.Sequential([Linear()]),
        ((X[:24], Y[:24]), (X[24:], Y[24:])),
        **{"loss": "mse", "epochs": 3, "batch_size": 4, "seeds": 2} | changes,
        optimizers=optimizers,
        out=out,
    )
