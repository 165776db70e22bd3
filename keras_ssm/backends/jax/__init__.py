"""JAX: the whole step is already compiled, and state changes only through return values."""

from keras_ssm.backends.jax.runner import JaxRunner
from keras_ssm.backends.jax.storage import JaxStorage

ARRAYS, RUNNER, STORAGE = JaxRunner.arrays, JaxRunner, JaxStorage()
