"""Runs that an earlier release made when SSM had another default threshold."""

import collections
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
    field: Mapping[str, keras.Optimizer],
    task: Task,
    store: Store | None,
    rates: Sequence[float] = (),
) -> dict[str, keras.Optimizer]:
    """Return the field, and each of its optimizers as an earlier release began to run it.

    So the command that began those runs finishes them, in a row that says what they are.

    Args:
        task: What the race trains first. Runs of anything else are left alone.
        rates: The rates that the race sets, if it sets any.
    """

    def key(config: dict[str, object]) -> str:
        return records.digest(config | ({"learning_rate": None} if rates else {}))

    begun = collections.defaultdict(list)
    for record in store or ():
        version = (record.versions or [{}])[0].get("keras_ssm", "")
        at_a_rate = not rates or record.rate in ("schedule", *(float(f"{x:.6g}") for x in rates))
        if version in DEFAULT_THRESHOLDS and at_a_rate:
            begun[DEFAULT_THRESHOLDS[version], key(record.settings["optimizer"])].append(record)
    found, configs = {}, {}
    for label, optimizer in field.items():
        with entrants.blaming(label):
            configs[label] = settings.of_optimizer(optimizer)
    taken = set(map(key, configs.values()))
    for label, optimizer in field.items():
        found[label], config = optimizer, optimizer.get_config()
        for threshold in DEFAULT_THRESHOLDS.values():
            wanted = key(records.with_threshold(configs[label], threshold))
            if wanted not in taken and any(_belongs(x, task) for x in begun[threshold, wanted]):
                then = records.with_threshold(config, threshold)
                changes = {name: value for name, value in then.items() if value != config[name]}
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
