"""Runs that an earlier release made when SSM had another default threshold."""

import re
from collections.abc import Mapping, Sequence

import keras

from keras_ssm.compat import copying
from keras_ssm.experiments import entrants, records, settings
from keras_ssm.experiments.records import Record
from keras_ssm.experiments.store import Store
from keras_ssm.experiments.task import Task

DEFAULT_THRESHOLDS: dict[str, float | str] = {"0.1.0": 30.0, "0.2.0": records.EARLIER_AUTO}


def with_earlier_defaults(
    field: Mapping[str, keras.Optimizer], tasks: Sequence[Task], store: Store | None, swept: bool
) -> dict[str, keras.Optimizer]:
    """Return the field, and each of its optimizers as an earlier release began to run it.

    So the command that began those runs finishes them, in a row that says what they are.

    Args:
        tasks: The tasks of the race. Runs of others are left alone.
        swept: Whether the race sets the rates, so that an optimizer's own does not matter.
    """
    begun = [
        (DEFAULT_THRESHOLDS[version], record)
        for record in store or ()
        if (version := (record.versions or [{}])[0].get("keras_ssm")) in DEFAULT_THRESHOLDS
    ]

    def key(config: dict[str, object]) -> str:
        return records.digest(config | ({"learning_rate": None} if swept else {}))

    found, configs = {}, {}
    for label, optimizer in field.items():
        with entrants.blaming(label):
            configs[label] = settings.of_optimizer(optimizer)
    taken = set(map(key, configs.values()))
    for label, optimizer in field.items():
        found[label], config = optimizer, optimizer.get_config()
        for threshold in DEFAULT_THRESHOLDS.values():
            wanted = key(records.with_threshold(configs[label], threshold))
            runs = [
                x for own, x in begun if own == threshold and key(x.settings["optimizer"]) == wanted
            ]
            if wanted not in taken and any(_belongs(x, task) for x in runs for task in tasks):
                then = records.with_threshold(config, threshold)
                changes = {name: value for name, value in then.items() if value != config[name]}
                with entrants.blaming(label):
                    found[_label(label, threshold)] = copying.copy(optimizer, **changes)
                taken.add(wanted)
    return found


def _belongs(record: Record, task: Task) -> bool:
    stored = {name: value for name, value in record.settings.items() if name != "optimizer"}
    if (stored["data"], stored["epochs"]) != (task.data.identity, task.epochs):
        return False
    compiled = task.compile(keras.optimizers.SGD(), stored["seed"])
    return records.digest(settings.of_run(task, compiled, stored["seed"])) == records.digest(stored)


def _label(label: str, threshold: float | str) -> str:
    rest = re.sub(r"threshold=auto,?", "", label).rstrip(":,")
    shown = threshold if isinstance(threshold, str) else f"{threshold:g}"
    return f"{rest}{',' if ':' in rest else ':'}threshold={shown}"
