"""Fine-tune a SavedModel, the format of TensorFlow Hub, through `TFSMLayer`.

So that it needs no download, the example first makes its own: a backbone trained on five of the
ten classes. It then transfers that backbone to the other five.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_ssm
from keras_ssm.experiments import data

keras.utils.set_random_seed(0)
(x, y), (x_test, y_test) = data.load("fashion_mnist_small").arrays()


def train(model, x, y, rate):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # Whenever `trainable` changes, compile again with a new optimizer.
    model.compile(keras_ssm.SSM(rate), loss, metrics=["accuracy"])
    model.fit(x, y, batch_size=50, epochs=3, verbose=2)


def publish(folder):
    backbone = keras.Sequential([keras.Input((28, 28, 1)), layers.Conv2D(16, 5, 2)])
    for layer in (layers.BatchNormalization(momentum=0.9), layers.ReLU(), layers.Flatten()):
        backbone.add(layer)
    backbone.add(layers.Dense(64, "relu"))
    train(keras.Sequential([backbone, layers.Dense(5)]), x[y < 5], y[y < 5], 0.02)
    archive, images = keras.export.ExportArchive(), [tf.TensorSpec((None, 28, 28, 1))]
    archive.track(backbone)
    archive.add_endpoint("serve", lambda x: backbone(x, training=False), images)
    # Batch normalisation learns only through an endpoint that was exported in training mode.
    archive.add_endpoint("train", lambda x: backbone(x, training=True), images)
    archive.write_out(folder, verbose=False)


def attach(folder, head, **arguments):
    backbone = layers.TFSMLayer(folder, **arguments)
    return backbone, keras.Sequential([keras.Input((28, 28, 1)), backbone, head])


with tempfile.TemporaryDirectory() as folder:
    publish(folder)
    head = layers.Dense(5)
    # A frozen backbone gets no training endpoint, through which its statistics would still move.
    frozen, frozen_model = attach(folder, head, trainable=False)
    backbone, model = attach(folder, head, call_training_endpoint="train")
pretrained = backbone.get_weights()

train(frozen_model, x[y >= 5], y[y >= 5] - 5, 0.05)
assert all(map(np.array_equal, frozen.get_weights(), pretrained)), "the frozen backbone changed"

before = [weight.numpy() for weight in backbone.trainable_weights]
train(model, x[y >= 5], y[y >= 5] - 5, 0.01)
assert not all(map(np.array_equal, backbone.trainable_weights, before)), "the backbone is unchanged"

accuracy = model.evaluate(x_test[y_test >= 5], y_test[y_test >= 5] - 5, verbose=0)[1]
print(f"held-out accuracy: {accuracy:.3f}")
