"""The paper's five training experiments: what to run, and what the paper reports."""

import dataclasses

import numpy as np

from keras_ssm.experiments.records import Record

MOMENTUM, PAPER, DEFAULT, SGD = "Momentum", "SSM.from_paper", "SSM", "SGD"
FIXED, SLOWER, EIGEN = "SSM:threshold=30", "Momentum:learning_rate=0.02", "EigenSSM"
RATE = 0.1


def with_threshold(threshold: int) -> str:
    """Return the label of `SSM.from_paper` with a fixed threshold."""
    return f"{PAPER}, threshold {threshold}"


@dataclasses.dataclass(frozen=True)
class Figure:
    """An accuracy, averaged over some of the paper's epochs, and the paper's word on it."""

    first: int
    last: int
    paper: dict[str, str]
    training: bool = False

    @property
    def title(self) -> str:
        first, last = self.first, self.last
        when = f"epoch {last}" if first == last else f"epochs {first}-{last}"
        return f"{'training' if self.training else 'test'}, {when}"

    def measure(self, record: Record) -> float:
        curve = record.curve("train_score" if self.training else "score")
        return float(np.mean(curve[self.first - 1 : self.last]))


@dataclasses.dataclass(frozen=True)
class Protocol:
    """One experiment. Momentum, `SSM.from_paper` and default SSM run in each.

    Attributes:
        drops: The rate that follows each of some epochs. It starts at `RATE`.
        thresholds: The fixed thresholds with which `SSM.from_paper` also runs.
        controls: Further optimizers, which the paper does not have.
    """

    data: str
    model: str
    epochs: int
    figures: tuple[Figure, ...]
    batch_size: int = 128
    drops: dict[int, float] = dataclasses.field(default_factory=dict)
    thresholds: tuple[int, ...] = ()
    controls: tuple[str, ...] = ()

    def figures_at(self, epochs: int) -> list[Figure]:
        """Return the figures for a run of so many epochs.

        They move with the rate's drops. At a constant rate, a short run is the start of a full
        one, so they keep their epochs as far as it goes.
        """
        scale = epochs / self.epochs if self.drops else 1

        def moved(figure: Figure) -> Figure:
            first = min(round((figure.first - 1) * scale) + 1, epochs)
            last = min(max(first, round(figure.last * scale)), epochs)
            return dataclasses.replace(figure, first=first, last=last)

        return list(map(moved, self.figures))


PROTOCOLS = {
    "mnist": Protocol(
        "mnist",
        "lenet",
        20,
        (
            Figure(6, 6, {MOMENTUM: "94.87"}),
            Figure(7, 7, {MOMENTUM: "10.28"}),
            Figure(11, 20, {PAPER: "about 98"}),
        ),
        batch_size=64,
        controls=(FIXED, SGD),
    ),
    "thresholds": Protocol(
        "cifar10",
        "resnet20",
        10,
        (
            Figure(1, 2, {with_threshold(60): "leads", with_threshold(70): "leads"}),
            Figure(10, 10, {with_threshold(30): "79.97"}),
        ),
        thresholds=(10, 20, 30, 40, 50, 60, 70),
    ),
    "cifar10-resnet": Protocol(
        "cifar10",
        "resnet20",
        220,
        (
            Figure(1, 100, {PAPER: "Momentum + 2"}),
            Figure(101, 220, {PAPER: "about 92.5"}),
            Figure(1, 100, {PAPER: "Momentum + 2"}, training=True),
            Figure(220, 220, {MOMENTUM: "99.8", PAPER: "99.8"}, training=True),
        ),
        drops={100: 0.01, 200: 0.0001},
        controls=(SLOWER, EIGEN),
    ),
    "cifar10-densenet": Protocol(
        "cifar10",
        "densenet19",
        150,
        (
            Figure(101, 150, {MOMENTUM: "84.8", PAPER: "87.17"}),
            Figure(150, 150, {MOMENTUM: "88.12", PAPER: "90.63"}, training=True),
        ),
        drops={100: 0.01},
    ),
    "cifar100": Protocol(
        "cifar100",
        "resnet22",
        150,
        (
            Figure(1, 100, {MOMENTUM: "46.70"}),
            Figure(101, 150, {MOMENTUM: "66.53", with_threshold(40): "Momentum + 1.3"}),
        ),
        drops={100: 0.01},
        thresholds=(30, 40, 50),
    ),
}
