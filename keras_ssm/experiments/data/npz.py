"""Reading a data set from an .npz file."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from keras_ssm.experiments import limits
from keras_ssm.experiments.data.stored import KEYS, Stored


def read(path: Path) -> Stored:
    """Return the four arrays, once their headers have shown that they are whole and fit."""
    try:
        with zipfile.ZipFile(path) as file:
            members = {x.filename.removesuffix(".npy"): x for x in file.infolist()}
            if missing := [key for key in KEYS if key not in members]:
                raise ValueError(f"{path} lacks {missing}. It has {list(members)}.")
            sizes = {key: _sizes(file, members[key], f"{key} in {path}") for key in KEYS}
            limits.memory(path, sum(x for x, _ in sizes.values()), "Save fewer examples.")
            for key, (claimed, present) in sizes.items():
                if present < claimed:
                    raise ValueError(
                        f"{key} in {path} is cut short: it has {present:,} of {claimed:,} bytes."
                    )
            x_train, y_train, x_test, y_test = (
                np.lib.format.read_array(file.open(members[key]), allow_pickle=False)
                for key in KEYS
            )
            return Stored(x_train, y_train, x_test, y_test)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npz file: {error}.") from error


def _sizes(file: zipfile.ZipFile, member: zipfile.ZipInfo, what: str) -> tuple[int, int]:
    """Return the bytes that an array's header claims, and the bytes that follow the header."""
    with file.open(member) as stream:
        try:
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(f"{what} is cut short or damaged: {error}.") from error
        if dtype.hasobject:
            raise ValueError(f"{what} holds Python objects, and pickles are never loaded.")
        return math.prod(shape) * dtype.itemsize, member.file_size - stream.tell()
