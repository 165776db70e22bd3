"""Weight-decay exclusions in a form that can be saved. Keras keeps them by object identity."""

import dataclasses
import zlib
from collections.abc import Sequence

from keras_ssm.backends import Variable, path_of


@dataclasses.dataclass
class Exclusions:
    """The arguments of `exclude_from_weight_decay`, with each variable as a path and an index.

    Indices apply to weights of the same shapes as those that the optimizer was built on, since
    reloading a subclassed model renames its layers. Paths apply to any other list of weights.
    """

    names: list[str] = dataclasses.field(default_factory=list)
    paths: list[str] = dataclasses.field(default_factory=list)
    indices: list[int] = dataclasses.field(default_factory=list)
    shapes_checksum: int | None = None

    def __bool__(self) -> bool:
        return bool(self.names or self.paths)

    def resolve(self, weights: Sequence[Variable], given: Sequence[Variable]) -> list[Variable]:
        """Return the excluded ones of `weights`. `given` is the user's own list, if still known."""
        checksum = zlib.crc32(repr([tuple(weight.shape) for weight in weights]).encode())
        if given:
            known = {id(variable) for variable in given}
            self.indices = [i for i, weight in enumerate(weights) if id(weight) in known]
        elif checksum != self.shapes_checksum:
            self.indices = [i for path in self.paths for i in _find(path, weights)]
        self.shapes_checksum = checksum
        return [*given] or [weights[i] for i in self.indices]


def _find(path: str, weights: Sequence[Variable]) -> list[int]:
    # Whether a path starts with the model's name depends on how the model was built.
    own = [path_of(weight) for weight in weights]
    matches = [i for i, other in enumerate(own) if other == path] or [
        i for i, other in enumerate(own) if other.endswith(f"/{path}") or path.endswith(f"/{other}")
    ]
    if len(matches) != 1:
        raise ValueError(
            f"The weight '{path}' is excluded from weight decay, but {len(matches)} trainable "
            "weights have that path. Call `exclude_from_weight_decay` again."
        )
    return matches
