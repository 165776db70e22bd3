"""torch: nothing is compiled, so small weights are joined and large ones are cut in pieces."""

from keras_ssm.backends.torch.runner import TorchRunner
from keras_ssm.backends.torch.storage import TorchStorage

ARRAYS, RUNNER, STORAGE = TorchRunner.arrays, TorchRunner, TorchStorage()
