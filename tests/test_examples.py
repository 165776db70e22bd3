"""Each example runs and learns."""

import importlib.util
import re
import runpy

import pytest
from support import ROOT, on, python

pytestmark = on("tensorflow")
EXAMPLES = ROOT / "examples"


def accuracy(output):
    return float(re.search(r"held-out accuracy: (\S+)", output)[1])


@pytest.mark.parametrize(
    "name", ["quick_start", "custom_loop", "own_rule", "fine_tune_saved_model"]
)
def test_example_learns(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert accuracy(capsys.readouterr().out) > 0.65


def test_several_devices():
    output = python(EXAMPLES / "several_devices.py", CUDA_VISIBLE_DEVICES="").stdout
    assert "replicas: 2" in output
    assert accuracy(output) > 0.65


@pytest.mark.skipif(not importlib.util.find_spec("keras_hub"), reason="needs the hub extra")
def test_fine_tune_keras_hub():
    assert accuracy(python(EXAMPLES / "fine_tune_keras_hub.py").stdout) > 0.6


def test_mnist_high_rate(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "fashion_mnist_small", "2"])
    runpy.run_path(str(EXAMPLES / "mnist_high_rate.py"), run_name="__main__")
    scores = dict(re.findall(r"(\w+): ([\d.]+)% after two epochs", capsys.readouterr().out))
    assert scores.keys() == {"SSM", "Momentum"}
    assert float(scores["SSM"]) > 60
