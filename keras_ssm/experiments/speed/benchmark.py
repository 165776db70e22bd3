"""`keras-ssm speed`: times the sizes that were asked for, and makes a table."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_ssm import checks
from keras_ssm.experiments import records, report
from keras_ssm.experiments.speed import fits, steppers, timing, updates
from keras_ssm.experiments.speed.entries import ENTRIES, OURS
from keras_ssm.experiments.speed.sizes import TABLES


def run(sizes: Sequence[str], names: Sequence[str], rounds: int, others: bool, out: Path) -> str:
    """Time the optimizers, write `speed.csv`, and return the table."""
    checks.integer("rounds", rounds, 1)
    if keras.config.backend() != "tensorflow" and TABLES.keys() & sizes:
        raise ValueError(f"The sizes {', '.join(TABLES)} need the tensorflow backend.")
    out.mkdir(parents=True, exist_ok=True)
    rows: list[report.Row] = []
    for size in sizes:
        chosen = names or (list(ENTRIES) if size in ("25m", *TABLES) else ["ssm"])
        whole = size in fits.SIZES
        for row in (
            fits.rows(size, chosen, rounds) if whole else updates.rows(size, chosen, rounds, others)
        ):
            rows.append(row)
            report.write_csv(out / "speed.csv", rows)
    software = ", ".join(f"{name} {version}" for name, version in records.versions().items())
    cores = "1 core, in processor time" if timing.PINNED else f"{os.cpu_count()} cores"
    machine = f"{steppers.device()} on {platform.machine()} with {cores}"
    return f"{machine}; {software}\n\n{report.table(list(map(_for_reading, rows)))}"


def _for_reading(row: report.Row) -> report.Row:
    spread = f"{row['ratio']:.2f} ({row['ratio_q1']:.2f}-{row['ratio_q3']:.2f})"
    columns = {
        **{key: row[key] for key in ("size", "mode", "optimizer", "library", "ms")},
        "ours / this": "" if row["library"] == OURS else spread,
        "ns/weight": row["ns_per_weight"],
        "first step s": row["first_step_s"],
        "state B/weight": row["state_bytes_per_weight"],
        "peak extra MB": row["peak_extra_mb"],
        "of copy bandwidth": row["bandwidth_share"],
    }
    return {key: "" if value != value else value for key, value in columns.items()}
