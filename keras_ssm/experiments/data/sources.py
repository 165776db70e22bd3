"""Reading the four arrays of a data set from a name, an .npz file or a folder."""

import concurrent.futures
import os
import threading
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

BUNDLED = "fashion_mnist_small"
TFDS_NAMES = ("mnist", "fashion_mnist", "cifar10", "cifar100")
KEYS = ("x_train", "y_train", "x_test", "y_test")
MOST_BYTES = 4 << 30
IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
NETWORK_SECONDS = 5

Arrays = dict[str, np.ndarray]


def read(source: str, image_size: int | None = None) -> Arrays:
    """Return x_train, y_train, x_test and y_test as they are stored."""
    path = Path(source)
    is_folder = path.is_dir() and source not in (BUNDLED, *TFDS_NAMES)
    if image_size is not None and not is_folder:
        raise ValueError(f"An image size applies to a folder of images, and {source} is none.")
    if is_folder:
        return _read_folder(path, image_size)
    if source == BUNDLED:
        return _read_npz(Path(__file__).parents[1] / "assets" / f"{BUNDLED}.npz")
    if source in TFDS_NAMES:
        return _read_tfds(source)
    if path.is_file():
        return _read_npz(path)
    names = ", ".join((BUNDLED, *TFDS_NAMES))
    raise ValueError(f"The data {source!r} is not a file, a folder or one of: {names}.")


def _check_size(source: Path, size: int, remedy: str) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"{source} needs {size / 2**30:.1f} GiB of memory, and the limit is "
            f"{MOST_BYTES >> 30} GiB. {remedy}"
        )


def _read_npz(path: Path) -> Arrays:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            if missing := [key for key in KEYS if key not in file.files]:
                raise ValueError(f"{path} lacks {missing}. It has {file.files}.")
            members = [
                x
                for x in zipfile.ZipFile(stream).infolist()
                if x.filename.removesuffix(".npy") in KEYS
            ]
            _check_size(path, sum(x.file_size for x in members), "Save fewer examples.")
            return {key: _read_member(path, file, key) for key in KEYS}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npz file: {error}.") from error


def _read_member(path: Path, file: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        return np.asarray(file[key])
    except ValueError as error:
        raise ValueError(
            f"{key} in {path} is not a plain array, and pickles are never loaded: {error}."
        ) from error


def _visible(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if not x.name.startswith((".", "__MACOSX")))


def _images_in(folder: Path) -> list[Path]:
    found = []
    for entry in _visible(folder):
        if entry.is_dir():
            found += _images_in(entry)
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            found.append(entry)
    return found


def _labelled(folder: Path) -> list[tuple[Path, str]]:
    classes = [entry for entry in _visible(folder) if entry.is_dir()]
    files = [(path, entry.name) for entry in classes for path in _images_in(entry)]
    if len({label for _, label in files}) < 2:
        raise ValueError(
            f"{folder} needs a subfolder for each of two classes or more, with images of the "
            f"types {', '.join(sorted(IMAGE_SUFFIXES))}."
        )
    return files


def _read_folder(folder: Path, size: int | None) -> Arrays:
    parts = {entry.name.lower(): entry for entry in _visible(folder) if entry.is_dir()}
    scored = next((parts[x] for x in ("test", "val", "valid", "validation") if x in parts), None)
    given = "train" in parts and scored is not None
    if "train" in parts and not given and any(x.is_dir() for x in _visible(parts["train"])):
        raise ValueError(
            f"{folder} has a train folder but no test or val folder. Add one, or pass "
            f"{parts['train']} to have a fifth of it held out."
        )
    train = _labelled(parts["train"] if given else folder)
    files = train + (_labelled(scored) if given and scored else [])
    first = _read_image(files[0][0], size)
    _check_size(folder, first.nbytes * len(files), "Pass a smaller --image-size.")
    x = np.empty((len(files), *first.shape), "uint8")
    for i, (path, _) in enumerate(files):
        image = _read_image(path, size)
        if image.shape != first.shape:
            raise ValueError(
                f"{path} has {image.shape[1]}x{image.shape[0]} pixels, but {files[0][0]} has "
                f"{first.shape[1]}x{first.shape[0]}. Pass --image-size to resize them all."
            )
        x[i] = image
    x = x[..., :1] if (x == x[..., :1]).all() else x
    y = np.array([label for _, label in files])
    held = np.arange(len(files)) >= len(train) if given else _hold_out(x, y)
    return dict(zip(KEYS, (x[~held], y[~held], x[held], y[held]), strict=True))


def _hold_out(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Choose a fifth of each class by content, so that file names cannot matter."""
    held = np.zeros(len(y), bool)
    for label in np.unique(y):
        rows = sorted(np.flatnonzero(y == label), key=lambda i: zlib.crc32(x[i].tobytes()))
        if len(rows) < 2:
            raise ValueError(f"The class '{label}' needs two images or more: one is for testing.")
        held[rows[: max(1, len(rows) // 5)]] = True
    return held


def _read_image(path: Path, size: int | None) -> np.ndarray:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image: {error}") from error
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"{path} has more than 8 bits per channel. Use an .npz file for these.")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((size, size) if size else image.size))


def _read_tfds(name: str) -> Arrays:
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ValueError(
            f"The data set {name} needs tensorflow-datasets. In the keras_ssm checkout, run "
            '`pip install ".[datasets]"`, or pass --data FILE.npz.'
        ) from error
    builder = tfds.builder_cls(name)(data_dir=os.environ.get("TFDS_DATA_DIR"))
    if not builder.is_prepared():
        manual = Path(builder.data_dir_root, "downloads", "manual")
        for url, info in (builder.url_infos or {}).items():
            if not (manual / str(info.filename)).exists():
                _require_network(name, url, manual)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    splits = tfds.as_numpy(builder.as_dataset(batch_size=-1, as_supervised=True))
    return dict(zip(KEYS, (*splits["train"], *splits["test"]), strict=True))


def _require_network(name: str, url: str, manual: Path) -> None:
    answer: concurrent.futures.Future[None] = concurrent.futures.Future()

    def ask() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD")).close()
            answer.set_result(None)
        except urllib.error.HTTPError:  # A server answered, so the download can speak for itself.
            answer.set_result(None)
        except OSError as error:
            answer.set_exception(error)

    # A socket's timeout does not cover the name lookup, hence the thread.
    threading.Thread(target=ask, daemon=True).start()
    try:
        answer.result(NETWORK_SECONDS)
    except OSError as error:
        raise ValueError(
            f"The data set {name} is not on this disk, and {url} cannot be reached. Connect to "
            f"the network, put the data set's files in {manual}, or pass --data FILE.npz."
        ) from error
