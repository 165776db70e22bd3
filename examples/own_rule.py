"""A rule of your own: Adamax's second moment, with Adam's first moment and SSM's switch."""

import dataclasses

import keras

import keras_ssm
from keras_ssm import rules
from keras_ssm.experiments import data, models


@keras.saving.register_keras_serializable("example")
@dataclasses.dataclass(frozen=True)
class DecayingPeak(rules.SecondMoment):
    decay: float = 0.999
    epsilon: float = 1e-12

    def slots(self):
        return {"peak": 0.0}

    def __call__(self, state, gradient, step):
        peak = keras.ops.maximum(self.decay * state["peak"], abs(gradient))
        return peak * peak, {"peak": peak}


keras.utils.set_random_seed(0)
train, test = data.load("fashion_mnist_small").arrays()
optimizer = keras_ssm.Composed(0.005, rules.Mean(), DecayingPeak(), rules.Radius(threshold=10))
model = models.lenet()
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer, loss, metrics=["accuracy"])
model.fit(*train, batch_size=64, epochs=3, verbose=2)
print(f"held-out accuracy: {model.evaluate(*test, verbose=0)[1]:.3f}")
