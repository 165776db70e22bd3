"""Each example runs and learns."""

import importlib.util
import re
import runpy

import pytest
from support import ROOT, on, python

EXAMPLES = ROOT / "examples"


def accuracy(output):
    return float(re.search(r"held-out accuracy: (\S+)", output)[1])


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(x, marks=on("torch")) for x in ("quick_start", "own_rule")),
        *(
            pytest.param(x, marks=on("tensorflow"))
            for x in ("custom_loop", "fine_tune_saved_model")
        ),
    ],
)
def test_example_learns(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert accuracy(capsys.readouterr().out) > 0.65


@on("tensorflow")
def test_several_devices():
    settings = {"CUDA_VISIBLE_DEVICES": "", "TF_ENABLE_ONEDNN_OPTS": "1"}
    output = python(EXAMPLES / "several_devices.py", **settings).stdout
    assert "replicas: 2" in output
    assert accuracy(output) > 0.65


@on("tensorflow")
@pytest.mark.skipif(not importlib.util.find_spec("keras_hub"), reason="needs the hub extra")
def test_fine_tune_keras_hub():
    lines = python(EXAMPLES / "fine_tune_keras_hub.py").stdout.splitlines()
    lora, full = (accuracy(line) for line in lines if "held-out" in line)
    assert min(lora, full) > 0.6


@on("torch")
def test_mnist_high_rate(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "fashion_mnist_small", "2"])
    runpy.run_path(str(EXAMPLES / "mnist_high_rate.py"), run_name="__main__")
    scores = dict(re.findall(r"(\w+): ([\d.]+)% after two epochs", capsys.readouterr().out))
    assert scores.keys() == {"SSM", "Momentum"}
    assert float(scores["SSM"]) > 60
