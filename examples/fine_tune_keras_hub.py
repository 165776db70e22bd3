"""Fine-tune MiniLM from keras-hub, in full and with LoRA. It needs the `hub` extra."""

import keras
import keras_hub
import numpy as np

import keras_ssm

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
KINDS = [
    "dog cat horse sheep goat lion tiger wolf fox bear rabbit deer",
    "bread rice soup cheese cake pasta butter salad pizza pie noodles yogurt",
    "hammer drill saw wrench chisel axe shovel pliers knife rake screwdriver ladder",
    "car bus train truck bicycle tram boat ship taxi van plane scooter",
]
FRAMES = ["I saw the {}", "where is the {}?", "this {} is ours", "a word about the {}"]
tokens = keras_hub.models.TextClassifierPreprocessor.from_preset(PRESET, sequence_length=8)


def sentences(part):
    """Return tokens and the kind of thing that they name, for a part of each kind's words."""
    pairs = [(word, i) for i, kind in enumerate(KINDS) for word in kind.split()[part]]
    texts, labels = zip(*((x.format(word), i) for word, i in pairs for x in FRAMES), strict=True)
    return keras.tree.map_structure(np.array, tokens(list(texts))), np.array(labels)


def fine_tune(optimizer, lora_rank=None):
    keras.utils.set_random_seed(0)
    model = keras_hub.models.TextClassifier.from_preset(PRESET, num_classes=4, preprocessor=None)
    if lora_rank:  # Before `compile`, because it changes which weights train.
        model.backbone.enable_lora(lora_rank)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"])
    model.fit(*sentences(slice(8)), batch_size=16, epochs=3, verbose=2)
    return model.evaluate(*sentences(slice(8, None)), verbose=0)[1]  # On words it has not seen.


print(f"with LoRA, held-out accuracy: {fine_tune(keras_ssm.EigenSSM(), lora_rank=8):.3f}")
# The ceiling keeps each pretrained weight from moving more than 2e-4 in a step.
print(f"in full, held-out accuracy: {fine_tune(keras_ssm.EigenSSM(2e-4)):.3f}")
