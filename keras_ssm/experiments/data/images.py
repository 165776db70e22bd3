"""Reading image files into one array of bytes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from keras_ssm.experiments import limits
from keras_ssm.experiments.data.stored import pieces

# Images with a longer side than the first of these, or of mixed sizes, shrink to the second.
LARGEST_KEPT, DEFAULT_SIDE = 512, 128
# Pillow knows these by name only, or hands them to another program.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class Header(NamedTuple):
    """What is known of an image before it is decoded. `size` is that of the upright image."""

    path: Path
    size: tuple[int, int]
    grey: bool


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_PICTURES]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_formats()) as image:
            yield image
    except _ERRORS as error:
        raise ValueError(f"{path} is not a readable image: {error}") from error


def header(path: Path) -> Header | None:
    """Return an image's header, or None for a file that is no image by name or by content."""
    try:
        with _opened(path) as image:
            mode, (width, height) = image.mode, image.size
            # The base class reads only the header, where PNG's own method decodes the image.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            turned &= image.format != "TIFF"  # Pillow gives its size upright.
    except ValueError:
        if Image.registered_extensions().get(path.suffix.lower()) in _formats():
            raise
        return None
    if mode.startswith(("I", "F")):
        raise ValueError(f"{path} has more than 8 bits per channel. Use an .npz file for these.")
    return Header(path, (height, width) if turned else (width, height), mode in ("1", "L", "LA"))


def read(headers: Sequence[Header], side: int | None) -> tuple[np.ndarray, list[str]]:
    """Return the images as (n, height, width, channels), and a note if it chose their size."""
    sizes, notes = {x.size for x in headers}, []
    longest = max(map(max, sizes))
    if side is None and (len(sizes) > 1 or longest > LARGEST_KEPT):
        side = min(longest, DEFAULT_SIDE)
        why = f"have {len(sizes)} sizes" if len(sizes) > 1 else f"are {longest} pixels long"
        notes = [f"The images {why}, so all become {side}x{side}. --image-size sets another."]
    width, height = (side, side) if side else headers[0].size
    channels = 1 if all(x.grey for x in headers) else 3
    what, size = f"{len(headers):,} images of {width}x{height}", width * height * channels
    limits.memory(f"The array of {what}", len(headers) * size, "Pass a smaller --image-size.")
    x = np.empty((len(headers), height, width, channels), "uint8")
    for row, found in zip(x, headers, strict=True):
        row[...] = _pixels(found.path, (width, height), quickly=bool(notes))[..., :channels]
    if channels == 3 and all((piece == piece[..., :1]).all() for piece in pieces(x)):
        x = x[..., :1].copy()
    return x, notes


def _pixels(path: Path, size: tuple[int, int], quickly: bool) -> np.ndarray:
    with _opened(path) as file:
        if quickly:
            file.draft(None, size)  # A JPEG then decodes at a fraction of its size.
        image = ImageOps.exif_transpose(file)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize(size))
