"""SSM under MirroredStrategy: on all GPUs or, without any, on two logical CPUs."""

import keras
import tensorflow as tf

import keras_ssm
from keras_ssm.experiments import data, models

if not tf.config.list_physical_devices("GPU"):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
strategy = tf.distribute.MirroredStrategy(devices)

keras.utils.set_random_seed(0)
train, test = data.load("fashion_mnist_small").arrays()
with strategy.scope():  # The optimizer belongs inside, like the model.
    model = models.lenet()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras_ssm.SSM(), loss, metrics=["accuracy"])
model.fit(*train, batch_size=64, epochs=3, verbose=2)

print(f"replicas: {strategy.num_replicas_in_sync}")
print(f"held-out accuracy: {model.evaluate(*test, verbose=0)[1]:.3f}")
