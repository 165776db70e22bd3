"""A setting on one of Keras's wrappers either reaches our optimizer or raises."""

import keras
import pytest
from support import (
    assert_close,
    draw,
    expected,
    make,
    multi,
    needs_multi,
    snapshot,
    stepper,
    variables_of,
)

BASE = {"weight_decay": 0.5, "clipnorm": 1.0, "ema_momentum": 0.5}
FIXED = {"beta_1": 0.5, "epsilon": 0.1, "use_ema": True, "gradient_accumulation_steps": 2}
OTHERS = {"momentum": 0.5, "rho": 0.5, "lr": 0.5}


def scaled(inner):
    return keras.optimizers.LossScaleOptimizer(inner, 1.0)


def test_base_settings_apply_until_the_optimizer_is_built():
    start, gradients = draw(3)
    wrapper = scaled(make("Adam"))
    wrapper.weight_decay = 0.5
    wrapper.exclude_from_weight_decay(var_names=["w1"])
    variables = variables_of(start)
    step = stepper(wrapper, variables)
    for grads in gradients:
        step(grads)
    assert_close(snapshot(variables), expected("Adam", start, gradients, decay=[0.5, 0]))
    assert (wrapper.weight_decay, wrapper.beta_1) == (0.5, 0.9)


@pytest.mark.parametrize("built", [False, True])
def test_what_cannot_apply_under_loss_scaling_raises(built):
    wrapper, settings = scaled(make("Adam")), FIXED | OTHERS | {"loss_scale_factor": 2.0}
    if built:
        wrapper.build(variables_of(draw(0)[0]))
        settings |= BASE | {"dynamic_growth_steps": 5, "initial_scale": 8.0}
    before = wrapper.get_config()
    for name, value in settings.items():
        with pytest.raises(AttributeError, match=name):
            setattr(wrapper, name, value)
    assert wrapper.get_config() == before


@needs_multi
@pytest.mark.parametrize("wrap", [lambda x: x, scaled])
def test_multi_optimizer_points_to_its_optimizers(wrap):
    inner = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(make("Adam")))
    wrapper = wrap(inner)
    wrapper.build(variables_of(draw(0)[0]))
    for name, value in (BASE | FIXED | OTHERS).items():
        with pytest.raises(AttributeError, match=rf"`{name}` on one of `optimizer\.optimizers`"):
            setattr(wrapper, name, value)
    with pytest.raises(AttributeError, match="loss_scale_factor"):
        wrapper.loss_scale_factor = 4.0
    assert inner.loss_scale_factor is None


@needs_multi
@pytest.mark.parametrize("name", ["clipnorm", "beta_1"])
def test_setting_on_a_multi_optimizer_that_has_no_optimizers_yet_raises_at_build(name):
    wrapper = multi(make("Adam"))
    setattr(wrapper, name, 0.5)
    with pytest.raises(AttributeError, match=name):
        wrapper.build(variables_of(draw(0)[0]))
