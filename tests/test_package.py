"""What importing and installing the package gives."""

import ast
import os
import re
import shutil
import zipfile

import pytest
from support import ROOT, on, python

from keras_ssm_cli import arguments as cli

# Each part imports only from those after it.
LAYERS = [
    *("cli", "experiments", "front", "callbacks", "optimizers", "engine", "compat", "rules"),
    *("backends", "compat.internals", "checks"),
]
WITHOUT = """
import sys
sys.modules.update(dict.fromkeys({blocked!r}))
"""
ON_IMPORT = """
import os, sys
def show(event, details):
    if event == "import" and details[0] == "tensorflow":
        print(os.environ.get("TF_ENABLE_ONEDNN_OPTS"), flush=True)
sys.addaudithook(show)
"""


@on("tensorflow")
@pytest.mark.parametrize("words", [["--help"], ["compare", "--help"]])
def test_help_imports_no_backend(words):
    assert "keras-ssm = keras_ssm_cli:main" in (ROOT / "setup.cfg").read_text()
    result = python("-X", "importtime", "-m", "keras_ssm_cli", *words)
    assert "usage: keras-ssm" in result.stdout
    assert not re.search(r"\| +(keras|tensorflow|numpy)$", result.stderr, re.M)


@on("tensorflow")
def test_the_package_as_a_command_turns_on_onednn_before_tensorflow_loads(monkeypatch, tmp_path):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    (tmp_path / "sitecustomize.py").write_text(ON_IMPORT)
    words = ["-m", "keras_ssm", "compare", "--optimizers", "unknown"]
    result = python(*words, check=False, cwd=tmp_path, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    assert (result.returncode, result.stdout.split()[-1]) == (2, "1")


@on("torch")
def test_other_backends_need_no_tensorflow(tmp_path):
    """`.ci/run` does this for JAX, in an environment that has no TensorFlow."""
    program = WITHOUT.format(blocked=["tensorflow"]) + (
        "import keras_ssm\n"
        "assert 'keras_ssm.experiments' not in sys.modules\n"
        "from keras_ssm_cli import main\n"
        "sys.exit(main('compare --optimizers ssm --epochs 1 --seeds 1 --train-size 128 "
        "--test-size 64 --augment'.split()))"
    )
    assert "| SSM" in python("-c", program, cwd=tmp_path).stdout


@on("torch")
def test_importing_the_package_alone_lets_keras_load_a_file():
    path = ROOT / "tests" / "golden" / "format-1" / "Adam.keras"
    program = WITHOUT.format(blocked=["tensorflow"]) + (
        f"import keras_ssm, keras; print(type(keras.saving.load_model({str(path)!r}).optimizer))"
    )
    assert "keras_ssm.optimizers.Adam" in python("-c", program).stdout


@on("tensorflow")
def test_wheel_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for package in ("keras_ssm", "keras_ssm_cli"):
        shutil.copytree(ROOT / package, source / package)
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert (site / "keras_ssm" / "py.typed").exists()
    assert (site / "keras_ssm/experiments/assets/FASHION_MNIST_LICENSE.txt").exists()
    words = [
        "compare",
        "--optimizers",
        "ssm",
        "--epochs",
        "1",
        "--seeds",
        "1",
        "--train-size",
        "128",
        "--test-size",
        "64",
    ]
    assert "| SSM" in python("-m", "keras_ssm", *words, cwd=site).stdout
    assert (site / "results" / "compare" / "curves.png").exists()


@on("tensorflow")
def test_names_in_the_parser_are_those_of_the_experiments():
    from keras_ssm.experiments.paper import protocols
    from keras_ssm.experiments.speed import entries, fits, sizes
    from keras_ssm.experiments.study import workloads
    from keras_ssm.experiments.surfaces import functions

    assert set(cli.EXPERIMENTS) == {"rosenbrock", *protocols.PROTOCOLS}
    assert list(cli.WORKLOADS) == list(workloads.WORKLOADS)
    assert set(cli.SURFACES) == set(functions.SURFACES)
    assert set(cli.TIMED) == set(entries.ENTRIES)
    assert set(cli.SIZES) == {*sizes.MODELS, *sizes.STACKS, *sizes.TABLES, *fits.SIZES}


@on("tensorflow")
def test_keras_is_left_alone():
    python(ROOT / "tests" / "bystander.py")


def layer_of(name):
    """Return the place in `LAYERS` of a module, or of a name in one."""
    name = name.replace("keras_ssm_cli", "cli").replace("keras_ssm.compare", "experiments")
    found = [x for x in LAYERS if f"{name}.".removeprefix("keras_ssm.").startswith(f"{x}.")]
    return LAYERS.index(found[-1] if found else "front")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{x.name}" for x in node.names)


@on("torch")
def test_imports_run_one_way():
    package = ROOT / "keras_ssm"
    upwards = [
        f"{module} imports {name}"
        for path in set(package.rglob("*.py")) - set(package.glob("__*__.py"))
        for module in [".".join(path.relative_to(ROOT).with_suffix("").parts)]
        for name in imports_of(path)
        if name.startswith("keras_ssm") and layer_of(name) < layer_of(module)
    ]
    assert not upwards
