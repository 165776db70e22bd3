"""Users' files: ordinary variations give the same data, and anything else a clear error."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import assert_same, on

from keras_ssm.experiments import data, limits
from keras_ssm.experiments.data import feeds, images, stored

pytestmark = on("torch")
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
    lambda y: y + 1,
    lambda y: 50_000 * (y - 1),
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
        ({"x_train": X[:21].astype(object)}, "x_train.*Python objects.*allow_pickle=False"),
        ({"x_train": X[:20]}, "20 rows, but y_train has 21"),
        ({"x_train": X[:0]}, "x_train must hold numbers"),
        ({"x_test": X[21:, :5]}, "x_test has shape"),
        ({"x_train": np.ones((21, 3, 12, 14))}, "channels, last"),
        ({"x_test": np.full((9, 12, 14), np.nan)}, "x_test holds NaN"),
        ({"x_test": X[21:] / 300}, "different scales"),
        ({"y_train": Y[:21] + np.nan}, "y_train holds NaN"),
        ({"y_test": Y[21:].astype(str)}, "y_train starts with"),
        ({"y_train": np.full((21, 3), 1 / 3)}, "not one-hot"),
        ({"y_test": Y[21:] + 1}, r"y_train lacks: \[3"),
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
    monkeypatch.setattr(limits, "MOST_BYTES", 1000)
    for source in (tmp_path / "data.npz", folder_of(tmp_path / "images")):
        with pytest.raises(ValueError, match="the limit is"):
            data.load(source)


def test_array_that_is_shorter_than_its_header_says_is_named(tmp_path):
    def claiming(shape):
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
        return stream.getvalue() + X.tobytes()

    for content, message in (
        (claiming((10**6, 1000, 1024)), "x_train.*cut short"),
        (claiming((31, 12, 14)), "x_train.*cut short.*5208"),
        (claiming((30, 12, 14))[:40], "x_train.*cut short"),
    ):
        np.savez(tmp_path / "x.npz", **{k: v for k, v in CLEAN.items() if k != "x_train"})
        with zipfile.ZipFile(tmp_path / "x.npz", "a") as file:
            file.writestr("x_train.npy", content)
        with pytest.raises(ValueError, match=message):
            data.load(tmp_path / "x.npz")


@pytest.mark.parametrize(
    "y", [np.linspace(0, 1, 30), 7919 * np.arange(30), 97 * np.arange(30), X[:, 0, :2] / 7]
)
def test_numbers_to_predict_stay_with_their_rows(y, tmp_path):
    found = load(tmp_path, y_train=y[:21], y_test=y[21:])
    rows = [np.flatnonzero((image[..., 0] == X).all((1, 2)))[0] for image in found.train.x]
    assert found.classes is None
    assert_same([found.train.y], [y.reshape(30, -1)[rows].astype("float32")])


def features(folder, x, y, **options):
    cut = len(y) * 4 // 5
    np.savez(folder / "x.npz", x_train=x[:cut], y_train=y[:cut], x_test=x[cut:], y_test=y[cut:])
    return data.load(folder / "x.npz", **options)


@pytest.mark.parametrize("youngest", [0, 18])
def test_ages_need_a_task_and_equal_classes_or_one_hot_rows_do_not(youngest, tmp_path):
    random = np.random.default_rng(0)
    x, ages = random.random((1000, 2)), random.integers(youngest, 60, 1000)
    with pytest.raises(ValueError, match=f"from {youngest} to 59.*--task regression"):
        features(tmp_path, x, ages)
    assert features(tmp_path, x, ages, task="regression").train.y.max() == 59
    assert features(tmp_path, x, np.eye(60)[ages]).classes == 60 - youngest
    assert features(tmp_path, x, np.arange(1000) % 100).classes == 100


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_numbers_far_from_zero_keep_their_differences(dtype, tmp_path):
    steps = np.arange(150)
    x, y = np.c_[steps, steps % 7] + [1_700_000_000, 0], 1_700_000_000 + steps * 7 % 150
    found = features(tmp_path, x.astype(dtype), y.astype(dtype))
    inputs, targets = (np.concatenate(parts) for parts in zip(*found.arrays(), strict=True))
    order = np.argsort(inputs[:, 0])
    assert_same([targets[order, 0].astype(int) + found.origin], [y])
    np.testing.assert_allclose(inputs[order, 0], (steps - 59.5) / steps[:120].std(), atol=1e-5)


@pytest.mark.parametrize("y", [Y, np.sin(np.arange(30))])
def test_copy_of_the_target_among_the_features_is_named(y, tmp_path):
    with pytest.raises(ValueError, match=r"x_train\[:, 2\] is a copy of the target"):
        features(tmp_path, np.c_[X[:, 0, :2], 3 * y - 1], y)


def test_task_overrides_the_guess_and_the_notes_count_the_classes(tmp_path):
    found = load(tmp_path, y_train=Y[:21] + 1, y_test=Y[21:] + 1)
    assert found.notes[-1].endswith("1 (7 + 3), 2 (7 + 3), 3 (7 + 3).")
    assert data.load(tmp_path / "data.npz", task="regression").train.y.max() == 3


@given(st.permutations(range(12)))
def test_reordering_in_place(order):
    stored.reorder(x := X[:12].copy(), np.array(order))
    assert_same([x], [X[order]])


@pytest.mark.parametrize("channels", [(), (3,)])
def test_loading_takes_less_than_twice_the_size_of_the_images(channels, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_PIECE", 1 << 13)
    x = np.random.default_rng(0).integers(256, size=(120, 128, 128, *channels), dtype="uint8")
    y = np.arange(120) % 2
    np.savez(tmp_path / "x.npz", x_train=x[:100], y_train=y[:100], x_test=x[100:], y_test=y[100:])
    for i, image in enumerate(x):
        (tmp_path / "x" / str(y[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "x" / str(y[i]) / f"{i}.bmp")
    for source in ("x.npz", "x"):
        data.load(tmp_path / source)  # The first call imports modules.
        tracemalloc.start()
        data.load(tmp_path / source).digest  # noqa: B018
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert x.nbytes < peak < 1.5 * x.nbytes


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
    (messy / "class 0" / "loop").symlink_to(messy)
    (messy / "class 0" / "15.png").rename(messy / "class 0" / "15")
    found = data.load(messy)
    assert found.digest == clean.digest
    assert "Skipped 3 files that Pillow does not read: 1 .txt, 1 .db, 1 .csv." in found.notes


def test_large_photos_of_any_suffix_shrink(tmp_path):
    for i, suffix in enumerate(("jfif", "JPG", "tga", "jpeg")):
        (tmp_path / str(i % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (800, 600), (200, 0, 0)).save(tmp_path / str(i % 2) / f"{i}.{suffix}")
    found, side = data.load(tmp_path), images.DEFAULT_SIDE
    assert found.train.x.shape == found.test.x.shape == (2, side, side, 3)
    assert np.abs(found.train.x - np.array([200, 0, 0])).max() < 3


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Train", "val"),
        ("training", "testing"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/TrainData", "archive/ValidData"),
    ],
)
def test_folder_with_its_own_splits_equals_the_file(train, test, tmp_path):
    folder_of(tmp_path / "images" / train, range(21))
    folder_of(tmp_path / "images" / test, range(21, 30))
    unlabelled = tmp_path / "images" / ("archive/pred" if "archive" in test else "pred")
    unlabelled.mkdir()
    Image.fromarray(X[0]).save(unlabelled / "0.png")
    found = data.load(tmp_path / "images")
    assert found.digest == load(tmp_path).digest
    assert "Skipped 1 images that lie outside those classes and splits." in found.notes


def test_folders_that_may_be_splits_or_classes_need_a_word(tmp_path):
    folder = tmp_path / "images"
    folder_of(folder / "lernen", range(21)), folder_of(folder / "abfragen", range(21, 30))
    with pytest.raises(ValueError, match="may be splits rather than classes"):
        data.load(folder)
    assert data.load(folder, subfolders="splits").digest == load(tmp_path).digest
    assert data.load(folder, subfolders="classes").labels.tolist() == ["abfragen", "lernen"]


def test_train_is_a_class_among_vehicles_but_not_beside_test(tmp_path):
    (folder_of(tmp_path) / "class 0").rename(tmp_path / "train")
    assert data.load(tmp_path).labels.tolist() == ["class 1", "class 2", "train"]
    (tmp_path / "class 1").rename(tmp_path / "test")
    with pytest.raises(ValueError, match="train needs a subfolder for each class"):
        data.load(tmp_path)


def test_photos_are_turned_upright(tmp_path):
    clean = data.load(folder_of(tmp_path)).digest
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(X[0])).save(tmp_path / "class 0" / "0.png", exif=exif)
    assert data.load(tmp_path).digest == clean


def test_bad_folders_are_named(tmp_path):
    odd = folder_of(tmp_path) / "class 2" / "odd.png"
    Image.new("RGB", (5, 6), "red").save(odd)
    assert "2 sizes, so all become 14x14" in data.load(tmp_path).notes[0]
    with pytest.raises(ValueError, match="at most 2,048"):
        data.load(tmp_path, image_size=100_000)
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
    tuning = feeds.ArrayFeed(whole, 1).divided(apart=False)[0].data
    rows = [[x.tobytes() for x in split.x] for split in (tuning.train, tuning.test, whole.train)]
    assert len(rows[1]) == 2
    assert sorted(rows[0] + rows[1]) == sorted(rows[2])
