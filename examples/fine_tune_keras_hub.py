"""Fine-tune a pretrained ResNet-18 from keras-hub. It needs the `hub` extra and a network."""

import keras
import keras_hub
import numpy as np

import keras_ssm
from keras_ssm.experiments import data

keras.utils.set_random_seed(0)
splits = data.load("fashion_mnist_small").subset(train=640, test=320).arrays()
train, test = ((keras.ops.image.resize(np.repeat(x, 3, -1), (64, 64)), y) for x, y in splits)
model = keras_hub.models.ImageClassifier.from_preset(
    "hf://timm/resnet18.a1_in1k", num_classes=10, preprocessor=None
)


def fit(rate):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # Whenever `trainable` changes, compile again with a new optimizer.
    model.compile(optimizer=keras_ssm.SSM(rate), loss=loss, metrics=["accuracy"])
    model.fit(*train, batch_size=32, epochs=2, verbose=2)


pretrained = model.backbone.get_weights()
model.backbone.trainable = False
fit(0.02)
assert all(map(np.array_equal, model.backbone.get_weights(), pretrained)), "the frozen one changed"
print(f"with the backbone frozen: {model.evaluate(*test, verbose=0)[1]:.3f}")

model.backbone.trainable = True
for layer in model.backbone.layers:  # So few images would spoil the pretrained statistics.
    layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
fit(0.001)
assert not all(map(np.array_equal, model.backbone.get_weights(), pretrained)), "it is unchanged"
print(f"held-out accuracy: {model.evaluate(*test, verbose=0)[1]:.3f}")
