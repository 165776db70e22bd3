"""Which optimizers are timed, and against what."""

import dataclasses
from typing import Any

import keras
from keras import Optimizer

import keras_ssm
from keras_ssm.rules.matrix import REFRESHED_EVERY

Named = tuple[str, dict[str, Any]]
OURS, KERAS = "keras_ssm", "Keras"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One of our optimizers, and its peer in Keras, optax and torch.optim.

    Attributes:
        period: After so many steps its work repeats, so a time is their mean.
    """

    ours: Named
    keras: Named
    optax: Named
    torch: Named
    period: int = 1

    def in_keras(self) -> dict[str, Optimizer]:
        """Return new instances of ours and of Keras's."""
        pairs = ((OURS, keras_ssm, self.ours), (KERAS, keras.optimizers, self.keras))
        made = {who: getattr(module, name)(**settings) for who, module, (name, settings) in pairs}
        made[OURS].iterations.assign(self.period - 1)  # The first period does more than later ones.
        return made


_MOMENTUM = {"momentum": 0.9}
_CLIPPED = {"momentum": 0.9, "global_clipnorm": 1.0}
_NESTEROV = {"momentum": 0.9, "nesterov": True}
_MOMENTUM_PEERS = (("SGD", _MOMENTUM), ("sgd", _MOMENTUM), ("SGD", _MOMENTUM))
_ADAM_PEERS: tuple[Named, Named, Named] = (("Adam", {}), ("adam", {}), ("Adam", {}))
ENTRIES = {
    "ssm": Entry(("SSM", {}), *_MOMENTUM_PEERS),
    "ssm-clipped": Entry(("SSM", {}), ("SGD", _CLIPPED), *_MOMENTUM_PEERS[1:]),
    "eigenssm": Entry(("EigenSSM", {}), *_ADAM_PEERS, period=REFRESHED_EVERY),
    "soap": Entry(("SOAP", {}), *_ADAM_PEERS, period=REFRESHED_EVERY),
    "muon": Entry(("Muon", {}), *_ADAM_PEERS),
    "ssm-lazy": Entry(("SSM", {"lazy": True}), *_ADAM_PEERS),
    "adam-lazy": Entry(("Adam", {"lazy": True}), *_ADAM_PEERS),
    "ssm-gradient": Entry(("SSM", {"curvature": "gradient"}), *_ADAM_PEERS),
    "ssm-secant": Entry(("SSM", {"curvature": "secant"}), *_ADAM_PEERS),
    "momentum": Entry(("Momentum", {}), *_MOMENTUM_PEERS),
    "nag": Entry(("NAG", {}), ("SGD", _NESTEROV), ("sgd", _NESTEROV), ("SGD", _NESTEROV)),
    **{
        name.lower(): Entry((name, {}), (name, {}), (name.lower(), {}), (name, {}))
        for name in ("SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW")
    },
    "nadam": Entry(("NAdam", {}), ("Nadam", {}), ("nadam", {}), ("NAdam", {})),
}
