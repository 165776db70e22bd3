"""Counters on torch."""

import numpy as np
import torch

from keras_ssm.backends.base.storage import Storage, Tally
from keras_ssm.backends.base.types import Tensor, Variable
from keras_ssm.backends.torch.arrays import raw


class TorchStorage(Storage):
    def tally(self, shape: tuple[int, int], beside: Variable) -> Tally:
        return _DeviceTally(shape, raw(beside).device)


class _DeviceTally(Tally):
    """Counts beside the weights, so that no step waits for them."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self._total = torch.zeros(shape, dtype=torch.int64, device=device)
        self._rows: dict[tuple[int, ...], Tensor] = {}

    def add(self, rows: list[int], counts: Tensor) -> None:
        if (key := tuple(rows)) not in self._rows:
            self._rows[key] = torch.tensor(rows, device=self._total.device)
        counts = counts.full_tensor() if hasattr(counts, "full_tensor") else counts
        self._total.index_add_(0, self._rows[key], counts.to(self._total))

    def take(self) -> np.ndarray:
        counts = self._total.cpu().numpy().copy()
        self._total.zero_()
        return counts
