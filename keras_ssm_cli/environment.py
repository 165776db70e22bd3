"""The environment variables that a command sets. They count only if set before Keras loads."""

import os

# TensorFlow leaves oneDNN off on some CPUs, where LeNet then takes three times as long.
_FAST_CONVOLUTIONS = {"TF_ENABLE_ONEDNN_OPTS": "1"}
# Three frameworks may share one GPU, so none may claim all of its memory at the start.
_SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_DEFAULTS = {
    "compare": _FAST_CONVOLUTIONS,
    "reproduce": _FAST_CONVOLUTIONS,
    "study": {"KERAS_BACKEND": "jax"},
    "speed": _SHARED_GPU,
    "verify": _SHARED_GPU,
}


def missing(command: str) -> dict[str, str]:
    """Return the command's defaults for the variables that the user has not set."""
    return {name: x for name, x in _DEFAULTS.get(command, {}).items() if name not in os.environ}
