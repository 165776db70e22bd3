"""Train LeNet with SSM on the shipped Fashion-MNIST images, and watch the switch."""

import keras

import keras_ssm
from keras_ssm.experiments import data, models

keras.utils.set_random_seed(0)
(x_train, y_train), (x_test, y_test) = data.load("fashion_mnist_small").arrays()

model = models.lenet()
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer=keras_ssm.SSM(), loss=loss, metrics=["accuracy"])
monitor = keras_ssm.SwitchMonitor()
model.fit(x_train, y_train, batch_size=64, epochs=3, callbacks=[monitor], verbose=2)

print(f"momentum dropped: {monitor.reports[-1].dropped:.2%}")
print(f"held-out accuracy: {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")
