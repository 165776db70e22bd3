"""The real tensorflow-datasets builders, fed small files of the real formats from disk."""

import dataclasses
import gzip
import hashlib
import io
import sys
import tarfile
import threading

import numpy as np
import pytest
from support import on

from keras_ssm.experiments import data
from keras_ssm.experiments.data import named

pytestmark = on("tensorflow")


@pytest.fixture
def manual(tmp_path, monkeypatch):
    """An empty data folder, and a network that is down."""

    def unreachable(*_, **__):
        raise OSError("no network")

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("urllib.request.urlopen", unreachable)
    monkeypatch.setattr("requests.Session.request", unreachable)
    (tmp_path / "downloads" / "manual").mkdir(parents=True)
    return tmp_path / "downloads" / "manual"


def idx_files(name, x, y):
    return {
        f"{prefix}-{kind}-ubyte.gz": gzip.compress(bytes(header) + array[rows].tobytes())
        for prefix, rows in (("train", slice(20)), ("t10k", slice(20, 25)))
        for kind, header, array in (("images-idx3", 16, x), ("labels-idx1", 8, y))
    }


def cifar_files(name, x, y):
    ten = name == "cifar10"
    rows = np.column_stack([y] * (1 if ten else 2) + [x.transpose(0, 3, 1, 2).reshape(25, -1)])
    names = lambda count: "\n".join(f"c{i}" for i in range(count)).encode()  # noqa: E731
    if ten:
        members = {f"data_batch_{i + 1}.bin": rows[4 * i : 4 * i + 4] for i in range(5)}
        members |= {"test_batch.bin": rows[20:], "batches.meta.txt": names(10)}
    else:
        members = {"train.bin": rows[:20], "test.bin": rows[20:]}
        members |= {"coarse_label_names.txt": names(20), "fine_label_names.txt": names(100)}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for member, content in members.items():
            info = tarfile.TarInfo(f"cifar-{'10-batches-bin' if ten else '100-binary'}/{member}")
            info.size = len(bytes(content))
            archive.addfile(info, io.BytesIO(bytes(content)))
    return {f"cifar-{name[5:]}-binary.tar.gz": buffer.getvalue()}


@pytest.mark.parametrize("name", named.TFDS_NAMES)
def test_builder_gives_what_the_same_arrays_give(name, manual, monkeypatch):
    import tensorflow_datasets as tfds

    cifar = name.startswith("cifar")
    x = np.random.default_rng(0).integers(256, size=(25, 32, 32, 3) if cifar else (25, 28, 28))
    x, y = x.astype("uint8"), (np.arange(25) % 10).astype("uint8")
    files = (cifar_files if cifar else idx_files)(name, x, y)
    builder, infos = tfds.builder_cls(name), {}
    for url, info in builder.url_infos.items():
        content = files[info.filename]
        (manual / info.filename).write_bytes(content)
        checksum = hashlib.sha256(content).hexdigest()
        infos[url] = dataclasses.replace(
            info, size=type(info.size)(len(content)), checksum=checksum
        )
    monkeypatch.setattr(builder, "url_infos", infos)
    monkeypatch.setattr("tensorflow_datasets.image_classification.mnist._TRAIN_EXAMPLES", 20)
    monkeypatch.setattr("tensorflow_datasets.image_classification.mnist._TEST_EXAMPLES", 5)

    np.savez(manual / "same.npz", x_train=x[:20], y_train=y[:20], x_test=x[20:], y_test=y[20:])
    assert data.load(name).digest == data.load(manual / "same.npz", augment=cifar).digest


def test_without_a_network_it_says_what_to_do(manual, monkeypatch):
    with pytest.raises(ValueError, match=f"cannot be reached.*{manual}.*--data"):
        data.load("cifar10")
    silence = threading.Event()
    monkeypatch.setattr("urllib.request.urlopen", lambda *_: silence.wait() and io.BytesIO())
    monkeypatch.setattr(named, "NETWORK_SECONDS", 0.01)
    with pytest.raises(ValueError, match="cannot be reached"):
        data.load("mnist")
    silence.set()


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ValueError, match=r"pip install \"\.\[datasets\]\""):
        data.load("mnist")
