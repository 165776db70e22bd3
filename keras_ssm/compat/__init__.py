"""All that leans on the insides of Keras, TensorFlow or torch.

`internals` has every private name, and `hooks` every change to one of Keras's classes.
"""
