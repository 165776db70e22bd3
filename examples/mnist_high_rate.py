"""LeNet on MNIST at rate 0.1, where momentum collapses and SSM keeps learning.

Usage: python examples/mnist_high_rate.py [DATA [EPOCHS [OUT]]]

DATA is `mnist` (from tensorflow-datasets) or an .npz file. These are two of the runs of
`keras-ssm reproduce mnist`, and with OUT they are stored and resumed in the same way.
"""

import sys

import keras

import keras_ssm
from keras_ssm.experiments import models

source, epochs, out = [*sys.argv[1:], *["mnist", "20", None][len(sys.argv) - 1 :]]
result = keras_ssm.compare(
    models.lenet,
    source,
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metric="accuracy",
    optimizers={"SSM": keras_ssm.SSM(0.1), "Momentum": keras_ssm.Momentum(0.1)},
    epochs=int(epochs),
    batch_size=64,
    seeds=1,
    out=out,
)
for label, (run,) in result.runs.items():
    accuracy = run.curve()
    early, late = accuracy[:2][-1], accuracy[len(accuracy) // 2 :].mean()
    print(f"{label}: {early:.2%} after two epochs, {late:.2%} over the second half, {run.status}")
