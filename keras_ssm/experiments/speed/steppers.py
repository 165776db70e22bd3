"""One optimizer step in each framework, as a call that returns when the device has finished."""

import ctypes
import dataclasses
import functools
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm.experiments.speed.sizes import Load


@dataclasses.dataclass(frozen=True)
class Stepper:
    """A step to time.

    Attributes:
        state_bytes: The size of the optimizer's state, once it has taken a step.
        peak_bytes: The most memory that a step needs beyond weights, gradients and state.
    """

    step: Callable[[], Any]
    state_bytes: Callable[[], int] = lambda: 0
    peak_bytes: Callable[[], float] = lambda: math.nan


def modes() -> tuple[str, ...]:
    """Return the ways in which the active backend runs a training step."""
    return {"tensorflow": ("graph", "xla"), "jax": ("xla",)}.get(keras.config.backend(), ("eager",))


def device() -> str:
    """Return the kind of device on which the active backend computes."""
    return "gpu" if re.search("gpu|cuda", str(keras.ops.zeros(1).device), re.I) else "cpu"


def with_keras(optimizer: keras.Optimizer, load: Load, mode: str) -> Stepper:
    """Step a Keras optimizer as the active backend's `fit` would."""
    weights = [keras.Variable("ones", shape, "float32") for shape in load.shapes]
    optimizer.build(weights)
    size = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in optimizer.variables)
    if keras.config.backend() == "tensorflow":
        grads = _tf_gradients(load)
        stepper = _tf_stepper(lambda grads: optimizer.apply(grads, weights), grads, mode == "xla")
    elif keras.config.backend() == "jax":
        state = ([x.value for x in weights], [x.value for x in optimizer.variables])
        stepper = _jax_stepper(
            lambda state, grads: optimizer.stateless_apply(state[1], grads, state[0]),
            state,
            load,
        )
    else:
        grads = [keras.ops.convert_to_tensor(g) for g in load.gradients]
        stepper = _torch_stepper(lambda: optimizer.apply(grads, weights))
    return dataclasses.replace(stepper, state_bytes=lambda: size)


def with_optax(name: str, arguments: dict[str, Any], load: Load) -> Stepper | None:
    """Step an optax optimizer under `jax.jit`, if JAX has the same kind of device."""
    import jax
    import optax

    if jax.default_backend() != device():
        return None
    optimizer = getattr(optax, name)(0.001, **arguments)
    weights = [jax.numpy.ones(shape) for shape in load.shapes]
    slots = optimizer.init(weights)
    size = sum(x.nbytes for x in jax.tree.leaves(slots))

    def update(state: Any, grads: Any) -> Any:
        updates, slots = optimizer.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), slots

    stepper = _jax_stepper(update, (weights, slots), load)
    return dataclasses.replace(stepper, state_bytes=lambda: size)


def with_torch(name: str, arguments: dict[str, Any], load: Load) -> Stepper | None:
    """Step a `torch.optim` optimizer, if it has the requested form on this kind of device."""
    import torch

    place = "cuda" if device() == "gpu" else "cpu"
    fusable = ("SGD", "Adam", "Adagrad") if place == "cpu" else ("SGD", "Adam")
    if (place == "cuda" and not torch.cuda.is_available()) or (
        arguments.get("fused") and name not in fusable
    ):
        return None
    weights = [torch.ones(shape, device=place) for shape in load.shapes]
    for weight, gradient in zip(weights, load.gradients, strict=True):
        weight.grad = torch.from_numpy(gradient).to(place)
    optimizer = getattr(torch.optim, name)(weights, lr=0.001, **arguments)
    return dataclasses.replace(
        _torch_stepper(optimizer.step),
        state_bytes=lambda: sum(x.nbytes for s in optimizer.state.values() for x in s.values()),
    )


def copier(load: Load) -> Stepper:
    """Copy the gradients into arrays that exist, negated so that no compiler can skip the work."""
    if keras.config.backend() == "jax":
        targets = [keras.ops.ones(shape) for shape in load.shapes]
        return _jax_stepper(lambda _, sources: [-x for x in sources], targets, load)
    sources = [keras.ops.convert_to_tensor(g) for g in load.gradients]
    if keras.config.backend() == "torch":
        import torch

        pairs = [(x, x.clone()) for x in sources]
        return _torch_stepper(lambda: [torch.neg(source, out=x) for source, x in pairs])
    targets = [keras.Variable("ones", shape, "float32") for shape in load.shapes]

    def copy(sources: list[Any]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.assign(-source)

    return _tf_stepper(copy, sources, jit=True)


def _tf_gradients(load: Load) -> list[Any]:
    import tensorflow as tf

    grads = [tf.identity(g) for g in load.gradients]
    if load.rows is None:
        return grads
    return [tf.IndexedSlices(grads[0], tf.identity(load.rows), tf.constant(load.shapes[0]))]


def _tf_stepper(update: Callable[[Any], None], grads: list[Any], jit: bool) -> Stepper:
    import tensorflow as tf

    place = f"{device().upper()}:0"
    trace = tf.function(update, jit_compile=jit).get_concrete_function
    traced = functools.cache(lambda: trace(grads))  # So that the first step pays for it.

    def step() -> None:
        traced()(grads)
        if place != "CPU:0":
            tf.test.experimental.sync_devices()

    def peak() -> float:
        if place == "CPU:0":  # Not every CPU's allocator keeps statistics.
            return _resident_growth(step)
        tf.config.experimental.reset_memory_stats(place)
        before = tf.config.experimental.get_memory_info(place)["current"]
        step()
        return tf.config.experimental.get_memory_info(place)["peak"] - before

    return Stepper(step, peak_bytes=peak)


def _jax_stepper(update: Callable[[Any, Any], Any], state: Any, load: Load) -> Stepper:
    import jax

    grads = [jax.numpy.asarray(g) for g in load.gradients]
    function = jax.jit(update, donate_argnums=0, keep_unused=True)
    compiled = functools.cache(lambda: function.lower(state, grads).compile())

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled()(state, grads))

    def peak() -> float:
        use = compiled().memory_analysis()
        return use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes

    return Stepper(step, peak_bytes=peak)


def _torch_stepper(update: Callable[[], Any]) -> Stepper:
    import torch

    on_gpu = device() == "gpu"

    def step() -> None:
        with torch.no_grad():
            update()
        if on_gpu:
            torch.cuda.synchronize()

    def peak() -> float:
        if not on_gpu:
            return _resident_growth(step)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    return Stepper(step, peak_bytes=peak)


def _resident_growth(action: Callable[[], None]) -> float:
    """Return how far `action` raises the process's resident memory. Only Linux can tell."""
    if sys.platform != "linux":
        return math.nan

    def high_water() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    action()
    return high_water() - before
