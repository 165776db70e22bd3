"""All that leans on the insides of Keras, TensorFlow or torch.

`internals` has every private name. The `*_patches` modules change Keras's classes when they are
imported. Around optimizers that are not ours, each patch does what Keras does.
"""
