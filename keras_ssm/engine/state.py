"""An optimizer's side of Keras's saving and loading."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_ssm import checks
from keras_ssm.backends import Variable, path_of, storage
from keras_ssm.compat import models
from keras_ssm.engine.exclusions import Exclusions
from keras_ssm.engine.saved import FORMAT, UNBUILT, Saved
from keras_ssm.engine.settings import Rate
from keras_ssm.engine.slots import WithSlots
from keras_ssm.rules.formula import Formula


class WithState(WithSlots):
    """An optimizer that saves and loads its state by name."""

    def __init__(
        self, learning_rate: Rate, formula: Formula, lazy: bool, jit_compile: bool, **kwargs: Any
    ) -> None:
        exclusions = Exclusions(**kwargs.pop("weight_decay_exclusions", {}))
        super().__init__(learning_rate, formula, lazy, jit_compile, **kwargs)
        self._exclusions = exclusions
        # Behind a function, because Keras would adopt a list of variables as optimizer state.
        self._excluded: Callable[[], list[Variable]] = list
        self._loaded_early = False
        self._has_stepped = False
        self._lost_exclusion: str | None = None

    def _allows_xla(self) -> bool:
        """Whether the update may be an XLA function of its own. Only TensorFlow has the choice."""
        holders = models.holders(self) if keras.config.backend() == "tensorflow" else ()
        return self.jit_compile and not any(x.run_eagerly or models.forbids_xla(x) for x in holders)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exclude weights from weight decay, as in Keras. The exclusions are saved too."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        if isinstance(var_names, str):
            checks.refuse("var_names", var_names, "a list of strings")
        given = list(var_list or ())
        self._exclusions = Exclusions(
            list(var_names or ()), [path_of(v) for v in given if v.trainable]
        )
        self._excluded = lambda: given

    def build(self, variables: Sequence[Variable]) -> None:
        """Create the slots of the rules for each of `variables`."""
        if self.built:
            return
        weights = list(variables)
        with storage.creating():
            if self._exclusions and weights:
                of_models = [model.weights for model in models.holders(self)]
                try:
                    excluded = self._exclusions.resolve(weights, self._excluded(), of_models)
                except LookupError as error:  # This may be `load_model`, which must not fail.
                    excluded, self._lost_exclusion = [], str(error)
                super().exclude_from_weight_decay(excluded, self._exclusions.names)
            self._named.add_slots(weights, self._build_slots(weights))

    # Saving and loading

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self._exclusions:
            config["weight_decay_exclusions"] = dataclasses.asdict(self._exclusions)
        if not self.jit_compile or any(map(models.forbids_xla, models.holders(self))):
            config["jit_compile"] = False
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        optimizer = cls(**keras.saving.deserialize_keras_object(dict(config), custom_objects))
        optimizer._named.run.from_config = True
        return optimizer

    def save_own_variables(self, store: Any) -> None:
        self._named.saved().write(store)

    def load_own_variables(self, store: Any) -> None:
        expected, self._loaded_early = self._loaded_early, False
        if len(store.keys()):
            self._load(Saved.read(store))
        elif not expected:
            message = f"The file has no state for optimizer '{self.name}', which keeps its own."
            warnings.warn(message, stacklevel=2)

    def load_from_wrapper(self, store: Any) -> None:
        """Load state that was saved without a wrapper. Keras then comes with an empty store."""
        self.load_own_variables(store)
        self._loaded_early = True

    def _load(self, state: Saved | None) -> None:
        self._named.load(state)
        if self._has_stepped:  # A compiled step would not ask again.
            self.check_loaded()

    def check_loaded(self) -> None:
        """Raise if training would differ from the run that was loaded."""
        if (waiting := self._named.waiting) and waiting.version > FORMAT:
            raise ValueError(
                f"The saved state of optimizer '{self.name}' has format {waiting.version}, which "
                "needs a later keras_ssm. Upgrade, or load the weights before `compile`."
            )
        if self._lost_exclusion and self.weight_decay:
            raise ValueError(self._lost_exclusion)

    def _before_step(self) -> None:
        self.check_loaded()
        if not self._has_stepped:
            self._has_stepped = True

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Set all of `self.variables`."""
        if self.built and not self._built_on():
            self.built = False  # Keras's loader of legacy .h5 builds it on an empty list.
        models.build_for_model(self)
        self._named.load_list(weights)

    @functools.cached_property
    def _manifest_hook(self) -> Any:
        """The entry of a `tf.train.Checkpoint` that says what the others hold."""

        def load(text: str) -> None:
            manifest = json.loads(text)
            known = manifest["version"] <= FORMAT
            if known and UNBUILT not in manifest["shapes"]:
                models.build_for_model(self)
            arrays, claim = self._read_checkpoint(manifest["shapes"] if known else ())
            self._load(Saved(manifest["version"], arrays, manifest.get("origin"), claim))

        return storage.checkpoint_hook(lambda: self._named.saved().manifest(), load)

    def _checkpoint_children(self) -> dict[str, Any]:
        waiting = self._named.waiting.as_variables if self._named.waiting else {}
        return {"manifest": self._manifest_hook, **waiting, **self._named.variables()}

    def _checkpoint_is_foreign(self) -> None:
        self._load(None)
