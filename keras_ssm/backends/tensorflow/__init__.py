"""TensorFlow: one XLA function over all weights, sparse rows, and `tf.distribute`."""

from keras_ssm.backends.tensorflow.runner import TensorFlowRunner
from keras_ssm.backends.tensorflow.storage import TensorFlowStorage

ARRAYS, RUNNER, STORAGE = TensorFlowRunner.arrays, TensorFlowRunner, TensorFlowStorage()
