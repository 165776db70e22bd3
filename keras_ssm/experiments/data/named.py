"""Data sets by name: the one that ships with the package, and those of tensorflow-datasets."""

import concurrent.futures
import os
import threading
import urllib.error
import urllib.request
from pathlib import Path

from keras_ssm.experiments.data import npz
from keras_ssm.experiments.data.stored import Stored

BUNDLED = "fashion_mnist_small"
TFDS_NAMES = ("mnist", "fashion_mnist", "cifar10", "cifar100")
NAMES = (BUNDLED, *TFDS_NAMES)
NETWORK_SECONDS = 5


def read(name: str) -> Stored:
    """Return the arrays of one of `NAMES`."""
    if name == BUNDLED:
        return npz.read(Path(__file__).parents[1] / "assets" / f"{BUNDLED}.npz")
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
    return Stored(*splits["train"], *splits["test"])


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
