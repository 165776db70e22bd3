"""Reading a folder of images: which subfolders are classes, and which are splits."""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_ssm.experiments.data import images, stored
from keras_ssm.experiments.data.stored import Stored

_TRAIN, _TEST, _VALIDATION = (
    re.compile(rf"(?<![a-z])({words})(set|data|images)?(?![a-z])")
    for words in ("train|training", "test|testing", "val|valid|validation|dev|eval")
)


class _Folder:
    """The images in a folder, and those of its subfolders that have any."""

    def __init__(self, path: Path, skipped: list[Path], above: frozenset[Path] = frozenset()):
        self.path, self.name = path, path.name
        self.own: list[images.Header] = []
        self.parts: list[_Folder] = []
        above |= {path.resolve()}  # A link may lead back up.
        for entry in sorted(path.iterdir()):
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if entry.is_dir():
                if entry.resolve() not in above and any(part := _Folder(entry, skipped, above)):
                    self.parts.append(part)
            elif entry.is_file() and (found := images.header(entry)):
                self.own.append(found)
            else:
                skipped.append(entry)

    def __iter__(self) -> Iterator[images.Header]:
        return itertools.chain(self.own, *self.parts)

    def inner(self) -> "_Folder":
        """Look through the single subfolders that unpacking an archive leaves."""
        return self.parts[0].inner() if len(self.parts) == 1 and not self.own else self

    def classes(self) -> set[str]:
        return {part.name for part in self.inner().parts}

    def is_named(self, words: re.Pattern[str]) -> bool:
        return bool(words.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).lower()))


def read(path: Path, side: int | None, subfolders: str | None) -> Stored:
    """Return the images of a folder, with the names of their classes as labels.

    Args:
        side: The side to which images are resized.
        subfolders: `classes` or `splits`, or None to tell from the structure.
    """
    skipped: list[Path] = []
    root = _Folder(path, skipped)
    train, test = (root.inner(), None) if subfolders == "classes" else _splits(root, subfolders)
    files = _labelled(train) + (_labelled(test) if test else [])
    x, notes = images.read([found for found, _ in files], side)
    y = np.array([label for _, label in files])
    if test:
        held = np.arange(len(y)) >= len(_labelled(train))
        notes.append(f"{train.name} is the training split, and {test.name} the test split.")
    else:
        if lone := [label for label, count in collections.Counter(y).items() if count < 2]:
            raise ValueError(f"The class '{lone[0]}' needs two images or more: one is for testing.")
        held = stored.held_out(stored.checksums(x), y)
        notes.append("A fifth of each class is held out for testing.")
    if skipped:
        kinds = collections.Counter(file.suffix.lower() or "without a suffix" for file in skipped)
        listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(8))
        notes.append(f"Skipped {len(skipped):,} files that Pillow does not read: {listed}.")
    if unused := sum(1 for _ in root) - len(files):
        notes.append(f"Skipped {unused:,} images that lie outside those classes and splits.")
    stored.reorder(x, order := np.argsort(held, kind="stable"))
    y, cut = y[order], int((~held).sum())
    return Stored(x[:cut], y[:cut], x[cut:], y[cut:], tuple(notes))


def _splits(root: _Folder, subfolders: str | None) -> tuple[_Folder, _Folder | None]:
    """Return the folder of the training classes, and that of the test classes if there is one."""
    top = root.inner()
    trains = [x for x in top.parts if x.is_named(_TRAIN)]
    tests = [x for words in (_TEST, _VALIDATION) for x in top.parts if x.is_named(words)]
    tests = [x for x in tests if x not in trains]
    if (
        len(trains) == 1
        and (tests or len(trains[0].classes()) > 1)
        and not _is_class(trains[0], top)
    ):
        if test := next((x for x in tests if x.classes()), None):
            return trains[0], test
        if not trains[0].classes():
            raise ValueError(f"{trains[0].path} needs a subfolder for each class.")
        if subfolders is None:
            raise ValueError(
                f"{top.path} has {trains[0].name}, but no test or val folder with a subfolder for "
                f"each class. Add one, or pass {trains[0].path} to have a fifth of it held out."
            )
    if subfolders == "splits":
        if len(top.parts) != 2:
            raise ValueError(f"{top.path} needs two subfolders for splits, not {len(top.parts)}.")
        larger, smaller = sorted(top.parts, key=lambda part: -sum(1 for _ in part))
        return larger, smaller
    for first, second in itertools.combinations([x for x in top.parts if x.parts], 2):
        if len(shared := sorted(first.classes() & second.classes())) > 1:
            raise ValueError(
                f"{first.path} and {second.path} both hold {shared[:5]}, so they may be splits "
                "rather than classes. Pass --subfolders splits, which trains on the larger, or "
                "--subfolders classes."
            )
    return top, None


def _is_class(train: _Folder, top: _Folder) -> bool:
    """Whether this is the vehicle among many classes, as the flat folders beside it show."""
    words = (_TRAIN, _TEST, _VALIDATION)
    others = [x for x in top.parts if not any(map(x.is_named, words))]
    return not train.parts and len(others) > len(top.parts) / 2


def _labelled(folder: _Folder) -> list[tuple[images.Header, str]]:
    if len(folder.classes()) < 2:
        raise ValueError(f"{folder.path} needs a subfolder of images for two classes or more.")
    return [(found, part.name) for part in folder.inner().parts for found in part]
