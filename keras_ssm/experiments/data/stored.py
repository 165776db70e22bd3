"""What every reader of files returns, and ways to handle its rows without copying them all."""

import dataclasses
import zlib
from collections.abc import Iterator

import numpy as np

_PIECE = 1 << 20  # Values that are worked on at once.


@dataclasses.dataclass(frozen=True)
class Stored:
    """Four arrays that nothing else refers to, and what their reader decided on the way."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    notes: tuple[str, ...] = ()


def pieces(x: np.ndarray) -> Iterator[np.ndarray]:
    """Yield views of consecutive rows, each small enough to convert."""
    rows = max(1, _PIECE // max(1, x[0].size))
    return (x[start : start + rows] for start in range(0, len(x), rows))


def origin(x: np.ndarray) -> np.ndarray | None:
    """Return what to subtract along the last axis, if float32 would blur how the values differ."""
    axes = tuple(range(x.ndim - 1))
    low, high = x.min(axes), x.max(axes)
    far = (high > low) & (np.abs(low.astype("float64")) > 1e3 * (high.astype("float64") - low))
    return np.where(far, low, 0).astype(x.dtype) if far.any() else None


def checksums(x: np.ndarray) -> np.ndarray:
    """Return a number for each row that depends on its content alone."""
    return np.fromiter((zlib.crc32(row.tobytes()) for row in x), "int64", len(x))


def reorder(x: np.ndarray, order: np.ndarray) -> None:
    """Turn `x` into `x[order]` in place."""
    source = order.tolist()
    for start in range(len(source)):
        if source[start] == start:
            continue
        first, i = x[start].copy(), start
        while (j := source[i]) != start:
            x[i], source[i], i = x[j], i, j
        x[i], source[i] = first, i


def held_out(rank: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Mark the fifth of each group that ranks first. A group of one stays in training."""
    order, held = np.lexsort((rank, groups)), np.zeros(len(rank), bool)
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    for start, size in zip(starts, sizes, strict=True):
        held[order[start : start + max(size > 1, size // 5)]] = True
    return held
