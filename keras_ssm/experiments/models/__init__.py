"""The built-in networks."""

from keras_ssm.experiments.models.networks import by_name, densenet, lenet, mlp, resnet

__all__ = ["by_name", "densenet", "lenet", "mlp", "resnet"]
