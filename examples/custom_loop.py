"""SSM in a TensorFlow training loop of your own, compiled with XLA."""

import keras
import tensorflow as tf

import keras_ssm
from keras_ssm.experiments import data

keras.utils.set_random_seed(0)
train, (x_test, y_test) = data.load("fashion_mnist_small").arrays()
layers = [keras.layers.Flatten(), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = keras_ssm.SSM()


@tf.function(jit_compile=True)
def step(x, y):
    with tf.GradientTape() as tape:
        value = loss(y, model(x, training=True))
    optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)


for threshold in (60, 30, "auto"):
    optimizer.threshold = threshold  # The compiled step sees this.
    for x, y in tf.data.Dataset.from_tensor_slices(train).shuffle(4000).batch(50):
        step(x, y)

print(f"held-out accuracy: {(model(x_test).numpy().argmax(1) == y_test).mean():.3f}")
