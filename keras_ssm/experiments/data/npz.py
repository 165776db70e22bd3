"""Reading a data set from an .npz file."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_ssm.experiments import limits
from keras_ssm.experiments.data.stored import Stored

_KEYS = ("x_train", "y_train", "x_test", "y_test")


@contextlib.contextmanager
def archive(path: Path, kind: str, remedy: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip file that unpacks within the limit, and name it in any error from damage."""
    try:
        with zipfile.ZipFile(path) as file:
            limits.memory(path, sum(x.file_size for x in file.infolist()), remedy)
            yield file
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a whole {kind} file: {error}.") from error


def read(path: Path) -> Stored:
    """Return the four arrays. Pickles are never loaded."""
    with archive(path, ".npz", "Save fewer examples.") as file:
        members, arrays = {x.removesuffix(".npy"): x for x in file.namelist()}, {}
        if missing := [key for key in _KEYS if key not in members]:
            raise ValueError(f"{path} lacks {missing}. It has {list(members)}.")
        for key in _KEYS:
            try:
                arrays[key] = np.lib.format.read_array(file.open(members[key]), allow_pickle=False)
            except (ValueError, MemoryError, SyntaxError, tokenize.TokenError) as error:
                problem = "is cut short, is damaged or holds Python objects"
                raise ValueError(f"{key} in {path} {problem}: {error}") from error
        return Stored(**arrays, notes=())
