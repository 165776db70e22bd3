"""`keras-ssm surface`."""

from collections.abc import Sequence
from pathlib import Path

from keras_ssm.experiments import entrants, report
from keras_ssm.experiments.surfaces import drawing
from keras_ssm.experiments.surfaces.functions import SURFACES
from keras_ssm.experiments.surfaces.trails import default_rate, trace


def surface(
    name: str, chosen: Sequence[str], steps: int | None, rate: float | None, gif: bool, out: Path
) -> str:
    """Trace the optimizers on a surface, write the files, and return the table."""
    shape, trails = SURFACES[name], {}
    for label, optimizer in entrants.parse_all(chosen).items():
        if "learning_rate=" not in label:
            own = default_rate(shape, optimizer) if rate is None else rate
            label, optimizer = f"{label} at {own:g}", entrants.at_rate(optimizer, own)
        trails[label] = trace(shape, optimizer, steps or shape.steps)
    return report.table(drawing.write(name, trails, gif, out))
