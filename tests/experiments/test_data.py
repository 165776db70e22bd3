"""Users' files: ordinary variations give the same data, and anything else a clear error."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import assert_same, on

from keras_ssm.experiments import data
from keras_ssm.experiments.data import batches, sources

pytestmark = on("tensorflow")
X = np.random.default_rng(0).integers(256, size=(30, 12, 14), dtype="uint8")
Y = np.arange(30) % 3
CLEAN = {"x_train": X[:21], "y_train": Y[:21], "x_test": X[21:], "y_test": Y[21:]}
PIXELS = [
    lambda x: x,
    lambda x: x[..., None],
    lambda x: x.astype("int64"),
    lambda x: x.astype("float32"),
    lambda x: x / 255,
    lambda x: (x / 255).astype("float16"),
    lambda x: np.asfortranarray(x[..., None] / np.float32(255)),
]
LABELS = [
    lambda y: y,
    lambda y: y[:, None].astype("uint8"),
    lambda y: y.astype("float32"),
    lambda y: np.eye(3)[y],
    lambda y: np.eye(3, dtype=bool)[y],
    lambda y: np.array(["ant", "bee", "écureuil"])[y],
    lambda y: np.array([b"a", b"b", b"c"])[y],
]


def load(folder, **changes):
    np.savez(folder / "data.npz", **{k: v for k, v in (CLEAN | changes).items() if v is not None})
    return data.load(folder / "data.npz")


def test_clean_file_is_standardised_with_its_labels(tmp_path):
    (x, y), (x_test, _) = load(tmp_path).arrays()
    wanted = (X[..., None] - X[:21].mean()) / X[:21].std()
    rows = [np.abs(wanted - image).sum((1, 2, 3)).argmin() for image in (*x, *x_test)]
    np.testing.assert_allclose(np.concatenate([x, x_test]), wanted[rows], atol=1e-5)
    assert sorted(rows[:21]) == list(range(21))
    assert_same([y], [Y[rows[:21]]])


def test_variations_give_the_same_data(tmp_path):
    clean = load(tmp_path).digest
    forms = st.tuples(st.sampled_from(PIXELS), st.sampled_from(PIXELS), st.sampled_from(LABELS))

    @given(forms, st.just(np.argsort(Y[:21])) | st.permutations(range(21)))
    def check(form, order):
        train, test, labels = form
        varied = load(
            tmp_path,
            x_train=train(X[order]),
            y_train=labels(Y[order]),
            x_test=test(X[21:]),
            y_test=labels(Y[21:]),
            notes=np.array([{"never": "read"}]),
        )
        assert varied.digest == clean

    check()
    assert load(tmp_path, y_train=Y[1:22]).digest != clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, r"lacks \['y_test'\]"),
        ({"x_train": X[:21].astype(object)}, "x_train.*pickles are never loaded"),
        ({"x_train": X[:20]}, "20 rows, but y_train has 21"),
        ({"x_train": X[:0]}, "x_train must hold numbers"),
        ({"x_test": X[21:, :5]}, "x_test has shape"),
        ({"x_train": np.ones((21, 3, 12, 14))}, "channels, last"),
        ({"x_test": np.full((9, 12, 14), np.nan)}, "x_test holds NaN"),
        ({"x_test": X[21:] / 300}, "different scales"),
        ({"y_train": Y[:21] + 0.5}, "0.5.*regression"),
        ({"y_train": Y[:21] - 1}, "whole numbers.*-1"),
        ({"y_train": np.full((21, 3), 1 / 3)}, "not one-hot"),
        ({"y_test": Y[21:] + 1}, r"y_train lacks: \[3\]"),
        ({"y_train": 0 * Y[:21], "y_test": 0 * Y[21:]}, "two classes"),
    ],
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **changes)


def test_bad_files_are_named(tmp_path, monkeypatch):
    load(tmp_path)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:900])
    np.save(tmp_path / "one.npy", X)
    for name, message in (
        ("cut.npz", "whole .npz"),
        ("one.npy", "whole .npz"),
        ("no", "not a file"),
    ):
        with pytest.raises(ValueError, match=message):
            data.load(tmp_path / name)
    monkeypatch.setattr(sources, "MOST_BYTES", 1000)
    for source in (tmp_path / "data.npz", folder_of(tmp_path / "images")):
        with pytest.raises(ValueError, match="the limit is"):
            data.load(source)


def folder_of(root, rows=range(30), name="{}.png", mode="L"):
    for i in rows:
        path = root / f"class {Y[i]}" / name.format(i)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[i]).convert(mode).save(path)
    return root


def test_folder_variations_give_the_same_data(tmp_path):
    clean = data.load(folder_of(tmp_path / "clean"))
    assert (len(clean.train), np.bincount(clean.test.y).tolist()) == (24, [2, 2, 2])
    messy = folder_of(tmp_path / "messy", range(15), "nested/x{}.BMP", "RGB")
    folder_of(messy, range(15, 30), mode="RGBA")
    folder_of(messy / ".ipynb_checkpoints")
    for stray in (
        "README.txt",
        "class 0/Thumbs.db",
        "class 1/._1.png",
        "__MACOSX/a.png",
        "x/a.csv",
    ):
        (messy / stray).parent.mkdir(exist_ok=True)
        (messy / stray).write_text("not an image")
    assert data.load(messy).digest == clean.digest


def test_folder_with_its_own_splits_equals_the_file(tmp_path):
    folder_of(tmp_path / "images" / "Train", range(21))
    folder_of(tmp_path / "images" / "val", range(21, 30))
    assert data.load(tmp_path / "images").digest == load(tmp_path).digest


def test_photos_are_turned_upright(tmp_path):
    clean = data.load(folder_of(tmp_path)).digest
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(X[0])).save(tmp_path / "class 0" / "0.png", exif=exif)
    assert data.load(tmp_path).digest == clean


def test_bad_folders_are_named(tmp_path):
    odd = folder_of(tmp_path) / "class 2" / "odd.png"
    Image.new("RGB", (5, 6), "red").save(odd)
    with pytest.raises(ValueError, match=r"odd\.png has 5x6 pixels.*--image-size"):
        data.load(tmp_path)
    assert data.load(tmp_path, image_size=8).train.x.shape == (25, 8, 8, 3)
    odd.write_text("broken")
    with pytest.raises(ValueError, match=r"odd\.png is not a readable image"):
        data.load(tmp_path)
    with pytest.raises(ValueError, match="two classes"):
        data.load(tmp_path / "class 0")
    folder_of(tmp_path / "half" / "train"), folder_of(tmp_path / "half" / "extra")
    with pytest.raises(ValueError, match=r"train.*test"):
        data.load(tmp_path / "half")


def test_validation_rows_come_from_the_training_split_alone(tmp_path):
    whole = load(tmp_path)
    tuning = whole.for_validation()
    rows = [[x.tobytes() for x in split.x] for split in (tuning.train, tuning.test, whole.train)]
    assert len(rows[1]) == 2
    assert sorted(rows[0] + rows[1]) == sorted(rows[2])


def test_both_pipelines_give_the_same_padded_crops_and_flips(tmp_path, monkeypatch):
    load(tmp_path)
    loaded = data.load(tmp_path / "data.npz", augment=True)
    from_tf = list(batches.training(loaded, 8, seed=1, epoch=2).as_numpy_iterator())
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    from_numpy = batches.training(loaded, 8, seed=1, epoch=2)
    for i, batch in enumerate(from_tf):
        np.testing.assert_allclose(batch[0], from_numpy[i][0], atol=1e-6)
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
