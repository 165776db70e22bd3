"""`compare` takes what `fit` takes, gives what `fit` gives, and knows the trivial answer."""

import keras
import numpy as np
import pandas as pd
import pytest
from support import network, on, regression

import keras_ssm
from keras_ssm.experiments import limits
from keras_ssm.experiments.data import given

X, Y = regression(40)
TRAIN, TEST = (X[:24], Y[:24]), (X[24:], Y[24:])
LABELS = (np.arange(40) % 8 > 4) * 2  # Of the test rows, ten are class 0 and six are class 2.
WEIGHTS = np.linspace(0, 2, 40, dtype="float32")
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def compare(data, build=network, rate=0.1, **changes):
    settings = {"loss": "mse", "epochs": 2, "seeds": 1, "batch_size": 24} | changes
    return keras_ssm.compare(build, data, optimizers={"x": keras_ssm.SGD(rate)}, **settings)


def score(*arguments, **changes):
    return compare(*arguments, **changes).rows[0]["median"]


def by_fit(build, train, test, loss="mse", class_weight=None, key="loss", **compiling):
    """Return what Keras gives. With one batch in an epoch, the order of rows cannot matter."""
    keras.utils.set_random_seed(0)
    model = build()
    model.compile(keras.optimizers.SGD(0.1), loss, **compiling)
    (x, y, weights), settings = (*train, None, None)[:3], {"epochs": 2, "verbose": 0}
    model.fit(x, y, sample_weight=weights, class_weight=class_weight, **settings)
    logs = model.evaluate(
        *test[:2], sample_weight=(*test, None, None)[2], verbose=0, return_dict=True
    )
    return pytest.approx(logs[key], rel=1e-4)


def both(*arrays):
    return tuple(
        keras.tree.map_structure(lambda x, rows=rows: x[rows], arrays)
        for rows in (slice(24), slice(24, 40))
    )


def dense(units, activation=None):
    return lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(units, activation)])


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, size=8, change=lambda x, index: x):
        super().__init__()
        self.x, self.y, self.size, self.change, self.reads = x, y, size, change, 0

    def __len__(self):
        return len(self.x) // self.size

    def __getitem__(self, index):
        rows, self.reads = slice(index * self.size, (index + 1) * self.size), self.reads + 1
        return self.change(self.x[rows], index), self.y[rows]


def noisy(x, _):
    return x + np.random.normal(0, 1e-6, x.shape).astype("float32")


@on("tensorflow", "torch")
def test_sample_weights_and_class_weight():
    data, settings = both(X, LABELS, WEIGHTS), {"loss": LOGITS}
    wanted = by_fit(dense(3), *data, LOGITS, key="accuracy", weighted_metrics=["accuracy"])
    assert score(data, dense(3), metric="accuracy", **settings) == wanted
    data, settings = both(X, LABELS), settings | {"class_weight": {0: 1.0, 1: 1.0, 2: 9.0}}
    assert score(data, dense(3), **settings) == by_fit(dense(3), *data, **settings)


def two_by_two():
    inputs = [keras.Input((4,), name="wide"), keras.Input((2,), name="narrow")]
    joined = keras.layers.Concatenate()(inputs)
    outputs = [
        keras.layers.Dense(2, name="size")(joined),
        keras.layers.Dense(3, name="kind")(joined),
    ]
    return keras.Model(inputs, outputs)


@on("tensorflow", "torch")
def test_several_inputs_and_outputs():
    data = both([X, X[:, :2]], [Y, LABELS])
    settings = {"loss": ["mse", LOGITS], "loss_weights": [1.0, 3.0]}
    result = compare(data, two_by_two, **settings)
    assert result.rows[0]["median"] == by_fit(two_by_two, *data, **settings)
    entropy = -sum(p * np.log(p) for p in (10 / 16, 6 / 16))
    assert result.baseline.score == pytest.approx(Y[24:].var(0).mean() + 3 * entropy, rel=1e-4)


@on("torch")
def test_named_inputs_and_outputs_score_one_output():
    data = both({"wide": X, "narrow": X[:, :2]}, {"size": Y, "kind": LABELS})
    loss, metric = {"size": "mse", "kind": LOGITS}, {"kind": "accuracy"}
    result = compare(data, two_by_two, loss=loss, metric=metric)
    wanted = by_fit(two_by_two, *data, loss, key="kind_accuracy", metrics=metric)
    assert (result.rows[0]["median"], result.baseline.score) == (wanted, 10 / 16)
    with pytest.raises(ValueError, match="output name"):
        compare(data, two_by_two, loss=loss, metric="accuracy")


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(4)

    def call(self, x):
        self.add_loss(keras.ops.mean((self.dense(x) - x) ** 2))
        return self.dense(x)


def test_model_with_its_own_loss_and_no_labels():
    result = compare(both(X), Autoencoder, loss=None)
    assert result.rows[0]["median"] == by_fit(Autoencoder, *both(X), None)
    assert (result.baseline.name, result.rows[0]["diverged"]) == ("untrained model", 0)


@on("torch")
def test_models_own_steps_get_bare_inputs_as_from_fit():
    class Stepping(keras.Model):
        def __init__(self):
            super().__init__()
            self.total, self.built = keras.metrics.Mean(name="total_loss"), True

        def train_step(self, x):
            self.total.update_state(x.mean(1))
            return {"total_loss": self.total.result()}

        test_step = train_step

    assert score(both(X), Stepping, loss=None) == pytest.approx(X[24:].mean(), rel=1e-4)


@on("torch")
def test_models_own_metric_and_a_bare_pair_of_inputs():
    class Tracking(Autoencoder):
        def __init__(self):
            super().__init__()
            self.error = keras.metrics.Mean(name="error")

        def call(self, x):
            self.error.update_state(keras.ops.abs(self.dense(x) - x))
            return super().call(x)

    found = score((X[:24], X[24:]), Tracking, loss=None, metric="error")
    assert found == by_fit(Tracking, *both(X), None, key="error")


@on("torch")
@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        (X, Y, WEIGHTS),
        ([X, X], Y),
        ([X, X], [Y, Y]),
        ({"a": X}, {"b": Y}),
        (X.tolist(), Y[:, 0].tolist()),
        (pd.DataFrame(X).assign(flag=True), pd.Series(Y[:, 0])),
        Batches(X, Y),
    ],
)
def test_single_split_is_divided_with_its_rows_intact(data):
    divided = given.feed(data, None, needs_targets=True).data
    x, y = (
        np.concatenate(
            [keras.tree.flatten(split.parts[i])[0] for split in (divided.train, divided.test)]
        )
        for i in (0, 1)
    )
    order, wanted = np.argsort(x[:, 0]), np.argsort(X[:, 0])
    assert (len(divided.train), len(divided.test)) == (32, 8)
    np.testing.assert_array_equal(x[order, :4], X[wanted])
    np.testing.assert_array_equal(y.reshape(40, -1)[order, 0], Y[wanted, 0])


@on("torch")
def test_repeatable_batches_give_what_their_arrays_give():
    import torch

    def loader(x, y):
        return torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 8)

    def generator(x, y):
        return (Batches(x, y)[i] for i in range(len(x) // 8))

    wanted = score((TRAIN, TEST), batch_size=8)
    for kind in (Batches, loader, generator):
        assert score((kind(*TRAIN), kind(*TEST)), batch_size=None) == wanted


@on("jax", "torch")
def test_augmented_batches_are_drawn_anew_in_each_epoch():
    train = Batches(*TRAIN, size=24, change=noisy)
    assert score((train, Batches(*TEST))) == by_fit(network, TRAIN, TEST)
    train.reads = 0
    score((train, TEST), epochs=12)
    assert train.reads > 12


@on("tensorflow")
def test_tf_data_that_shuffles_or_augments():
    import tensorflow as tf

    train, test = (tf.data.Dataset.from_tensor_slices(x) for x in (TRAIN, TEST))
    feeds = [given.feed((train.shuffle(24).batch(5), test.batch(3)), None, True) for _ in range(2)]
    assert feeds[0].data.digest == feeds[1].data.digest
    assert (feeds[0].batch_size, len(feeds[0].data.train)) == (5, 24)
    jittered = train.map(lambda x, y: (x + 1e-6 * tf.random.normal([4]), y)).batch(24)
    assert score((jittered, test.batch(3))) == by_fit(network, TRAIN, TEST)
    with pytest.raises(ValueError, match="repeats for ever"):
        compare(train.repeat().batch(4))
    with pytest.raises(ValueError, match="must be batched"):
        compare(train)


@on("torch")
def test_stream_of_varying_lengths_is_swept_on_half_of_the_test_split():
    def build():
        pool = keras.layers.GlobalAveragePooling1D()
        return keras.Sequential([keras.Input((None, 4)), pool, keras.layers.Dense(2)])

    train, test = (
        Batches(*x, change=lambda x, i: np.stack([x] * (i + 1), 1)) for x in (TRAIN, TEST)
    )
    result = compare((train, test), build, batch_size=None, learning_rates=[1e-9, 0.3], epochs=4)
    assert (result.rows[0]["learning_rate"], result.rows[0]["diverged"]) == (0.3, 0)
    halves = given.feed((train, test), None, True).divided(apart=False)
    rows = [[y[0] for batch in half.scored() for y in batch.y] for half in halves]
    assert (len(rows[0]), sorted(rows[0] + rows[1])) == (8, sorted(Y[24:, 0]))
    with pytest.raises(ValueError, match="none can be held out"):
        compare(train, build)


@on("torch")
def test_batches_past_the_limits(monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 400)
    train = Batches(*TRAIN)
    assert (given.feed((train, TEST), None, True).steps, train.reads) == (3, 1)
    monkeypatch.setattr(limits, "MOST_BYTES", 10**6)
    monkeypatch.setattr(given, "MOST_BATCHES", 50)
    with pytest.raises(ValueError, match="repeats for ever"):
        compare(TRAIN for _ in iter(int, 1))


def test_callbacks_act_as_in_one_fit_and_never_see_the_test_split():
    def callbacks():
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 2 else 3.0),
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda _, logs: seen.append(logs["val_loss"]),
                on_train_batch_end=lambda batch, logs: seen.append(batch),
            ),
        ]

    seen = []
    result = compare((TRAIN, TEST), callbacks=callbacks(), epochs=9, seeds=2)
    ours, seen = seen, []
    tuning = given.feed((TRAIN, TEST), None, True).divided(apart=True)[0].data
    model = network(keras.optimizers.SGD())
    settings = {"validation_data": tuning.test.parts, "epochs": 9, "verbose": 0}
    model.fit(*tuning.train.parts, callbacks=callbacks(), **settings)
    assert ours == pytest.approx(seen * 2, rel=1e-3)
    for record in result.runs["x"]:
        assert len(record.epochs) == 4
        assert record.score == pytest.approx(model.evaluate(*TEST, verbose=0), rel=1e-4)


ONE_HOT, BINARY = np.eye(3, dtype="float32")[LABELS], LABELS // 2
SHARES = np.array([10, 6]) / 16
ENTROPY = -SHARES @ np.log(SHARES)


@on("torch")
@pytest.mark.parametrize(
    ("y", "build", "loss", "metric", "name", "wanted"),
    [
        (Y, dense(2), "mse", "mae", "mean", np.abs(Y[24:] - Y[24:].mean(0)).mean()),
        (Y[:, 0], dense(1), "mse", None, "mean", Y[24:, 0].var()),
        (LABELS, dense(3), LOGITS, "accuracy", "commonest class", 10 / 16),
        (LABELS[:, None], dense(3), LOGITS, None, "commonest class", ENTROPY),
        (
            ONE_HOT,
            dense(3, "softmax"),
            "categorical_crossentropy",
            "acc",
            "commonest class",
            10 / 16,
        ),
        (1 - BINARY, dense(1, "sigmoid"), "bce", "accuracy", "commonest class", 10 / 16),
        (BINARY, dense(1, "sigmoid"), "bce", keras.metrics.AUC(), "commonest class", 0.5),
        (BINARY, dense(1), keras.losses.BinaryCrossentropy(True), None, "commonest class", ENTROPY),
    ],
)
def test_a_constant_model_fails_against_the_baseline(y, build, loss, metric, name, wanted):
    result = compare(both(0 * X, y), build, loss=loss, metric=metric)
    assert result.baseline == (name, pytest.approx(wanted, rel=1e-4))
    assert result.runs["x"][0].status == "collapsed"


@on("torch")
def test_baseline_follows_the_sample_weights():
    mean = np.average(Y[24:], 0, WEIGHTS[24:])
    wanted = np.average(np.abs(Y[24:] - mean).mean(1), weights=WEIGHTS[24:])
    assert compare(both(X, Y, WEIGHTS), metric="mae").baseline.score == pytest.approx(wanted)
