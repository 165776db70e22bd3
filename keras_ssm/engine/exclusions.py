"""Weight-decay exclusions in a form that can be saved. Keras keeps them by object identity."""

import dataclasses
import zlib
from collections.abc import Sequence

from keras_ssm.backends import Variable, path_of


@dataclasses.dataclass
class Exclusions:
    """The arguments of `exclude_from_weight_decay`, with each variable as a path and an index.

    Indices apply to a list of weights with the same shapes as the one that they were found in,
    since reloading a subclassed model renames its layers. Paths apply to any other list.
    """

    names: list[str] = dataclasses.field(default_factory=list)
    paths: list[str] = dataclasses.field(default_factory=list)
    indices: list[int] = dataclasses.field(default_factory=list)
    shapes_checksum: int | None = None

    def __bool__(self) -> bool:
        return bool(self.names or self.paths)

    def resolve(
        self, trained: list[Variable], given: list[Variable], of_models: list[list[Variable]]
    ) -> list[Variable]:
        """Return the excluded weights, or raise `LookupError`.

        Args:
            trained: The optimizer's weights.
            given: The user's own list, if it is still known.
            of_models: All weights of each model that holds the optimizer, frozen ones too.
        """
        own = set(map(id, trained))
        of_model = next((x for x in of_models if own & set(map(id, x))), [])
        weights = list({id(x): x for x in (*of_model, *trained)}.values())
        same = [x for x in (weights, trained) if _checksum(x) == self.shapes_checksum]
        if given:
            excluded = list(given)
        elif same:
            excluded = [same[0][i] for i in self.indices]
        else:
            excluded = [_find(path, weights) for path in self.paths]
        ids = set(map(id, excluded))
        self.indices = [i for i, weight in enumerate(weights) if id(weight) in ids]
        self.shapes_checksum = _checksum(weights)
        return excluded


def _checksum(weights: Sequence[Variable]) -> int:
    return zlib.crc32(repr([tuple(weight.shape) for weight in weights]).encode())


def _find(path: str, weights: Sequence[Variable]) -> Variable:
    # Whether a path starts with the model's name depends on how the model was built.
    own = [(path_of(weight), weight) for weight in weights]
    matches = [x for other, x in own if other == path] or [
        x for other, x in own if other.endswith(f"/{path}") or path.endswith(f"/{other}")
    ]
    if len(matches) != 1:
        raise LookupError(
            f"The weight '{path}' is excluded from weight decay, but {len(matches)} weights have "
            "that path. Call `exclude_from_weight_decay` again, on a new optimizer."
        )
    return matches[0]
