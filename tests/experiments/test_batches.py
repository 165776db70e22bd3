"""The order and the augmentation of batches."""

import keras
import numpy as np
from support import assert_same, on

from keras_ssm.experiments import data
from keras_ssm.experiments.data import batches


@on("tensorflow")
def test_every_backend_gets_the_same_padded_crops_and_flips(monkeypatch):
    x = np.random.default_rng(0).integers(256, size=(21, 12, 14, 2), dtype="uint8")
    split, scale = data.Split(x, np.arange(21) % 3), (np.float32([120, 90]), np.float32([70, 50]))
    loaded = data.Data("", split, split, 3, scale, augment=True)
    monkeypatch.setattr(batches, "_VALUES_PER_CALL", 6000)  # Two batches.
    from_tf = list(batches.training(loaded, 8, seed=1, epoch=2).as_numpy_iterator())
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    from_numpy = batches.training(loaded, 8, seed=1, epoch=2)
    for i, batch in enumerate(from_tf):
        assert_same(batch, from_numpy[i])
    assert not np.array_equal(batches.training(loaded, 8, 1, 3)[0][1], from_numpy[0][1])

    padded = np.pad(loaded.prepare(loaded.train.x), [(0, 0), (4, 4), (4, 4), (0, 0)])
    crops = {
        image[top : top + 12, left : left + 14][:, ::flip].tobytes(): (i, top, flip)
        for i, image in enumerate(padded)
        for top in range(9)
        for left in range(9)
        for flip in (1, -1)
    }
    found = [crops[x.tobytes()] for i in range(3) for x in from_numpy[i][0]]
    rows, tops, flips = zip(*found, strict=True)
    assert sorted(rows) == list(range(21))
    assert_same([np.concatenate([y for _, y in from_tf])], [loaded.train.y[list(rows)]])
    assert (len(set(tops)) > 4, set(flips)) == (True, {1, -1})
