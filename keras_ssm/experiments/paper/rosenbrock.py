"""`keras-ssm reproduce rosenbrock`."""

from pathlib import Path
from typing import Any

from keras_ssm import optimizers
from keras_ssm.experiments import report
from keras_ssm.experiments.paper import protocols
from keras_ssm.experiments.surfaces import drawing
from keras_ssm.experiments.surfaces.functions import SURFACES
from keras_ssm.experiments.surfaces.trails import summary, trace


def rosenbrock(steps: int | None, out: Path) -> str:
    """Rerun the paper's Rosenbrock figures. It gives no rate, so the table covers several."""
    shape = SURFACES["rosenbrock"]
    steps = steps or shape.steps
    paper = {protocols.MOMENTUM: "overshoots clearly", protocols.PAPER: "overshoots slightly"}
    rows: dict[str, dict[str, Any]] = {}
    for rate in (shape.rate / 4, shape.rate / 2, shape.rate, 2 * shape.rate):
        field = {
            protocols.MOMENTUM: optimizers.Momentum(rate),
            protocols.PAPER: optimizers.SSM.from_paper(steps, learning_rate=rate),
            protocols.DEFAULT: optimizers.SSM(rate),
            protocols.FIXED: optimizers.SSM(rate, threshold=30.0),
            protocols.SGD: optimizers.SGD(rate),
            "SSM:curvature=gradient": optimizers.SSM(rate, curvature="gradient"),
        }
        trails = {label: trace(shape, x, steps) for label, x in field.items()}
        if rate == shape.rate:
            drawing.write("rosenbrock", trails, False, out)
        for label, trail in trails.items():
            found = summary(shape, label, trail)
            cell = "diverged" if trail.diverged else f"{found['rebound']} / {found['final height']}"
            row = rows.setdefault(label, {"optimizer": label, "paper": paper.get(label, "")})
            row[f"rate {rate:g}"] = cell
    report.write_csv(out / "summary.csv", list(rows.values()))
    return (
        f"rosenbrock: {steps} steps from {shape.start}; the figure shows rate {shape.rate}\n\n"
        f"{report.table(list(rows.values()))}\n\n"
        "Each cell is the rebound, the most that f climbs above its lowest value so far, and the "
        "final f."
    )
