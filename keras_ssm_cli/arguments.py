"""The arguments of `keras-ssm`."""

import argparse
from pathlib import Path

EXPERIMENTS = (
    "rosenbrock",
    "mnist",
    "thresholds",
    "cifar10-resnet",
    "cifar10-densenet",
    "cifar100",
)
SURFACES = ("rosenbrock", "beale", "saddle", "ravine")
WORKLOADS = ("regression", "cnn", "transformer", "fine-tuning", "resnet")
SIZES = ("resnet20", "25m", "250m", "fit", "1000-variables", "rows-1k", "rows-100k")
TIMED = (
    *("ssm", "ssm-gradient", "ssm-secant"),
    *("sgd", "momentum", "nag", "adagrad", "rmsprop", "adadelta", "adam", "nadam"),
)
_OPTIMIZERS = (
    "ssm, sgd, momentum, nag, adagrad, rmsprop, adadelta, adam, nadam, or one of Keras's, such as "
    "keras.adamw; settings follow a colon, as in ssm:threshold=10,curvature=gradient"
)
_DATA = "mnist, fashion_mnist, cifar10, cifar100, an .npz file, or a folder with one per class"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    top = argparse.ArgumentParser(prog="keras-ssm", description="See whether SSM helps.")
    top.add_argument("--version", action="store_true", help="show the version and exit")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        sub.add_argument("--out", type=Path, metavar="DIR", help="default: a folder in results/")
        return sub

    def training(sub: argparse.ArgumentParser, epochs: int | None, seeds: int) -> None:
        add, length = sub.add_argument, epochs or "the paper's; another number scales the schedule"
        add("--epochs", type=_count, default=epochs, metavar="N", help=f"default: {length}")
        add("--seeds", type=_count, default=seeds, metavar="N", help=f"runs each, default: {seeds}")
        add("--train-size", type=_count, metavar="N", help="train on only N examples")
        add("--test-size", type=_count, metavar="N", help="score on only N examples")
        add("--mixed-precision", action="store_true", help="use mixed_float16, for GPUs")

    sub = command("compare", "train one model with several optimizers")
    add = sub.add_argument
    add(
        "--optimizers",
        nargs="+",
        default=["ssm", "momentum", "adam"],
        metavar="NAME",
        help=f"{_OPTIMIZERS} (default: ssm momentum adam)",
    )
    add(
        "--learning-rate",
        nargs="+",
        type=_rate,
        default=[],
        metavar="RATE",
        help="one rate for all, or several to sweep (default: each optimizer's own)",
    )
    add(
        "--model",
        default="lenet",
        help="lenet (default), resnet[DEPTH], densenet[DEPTH] or a .keras file",
    )
    add(
        "--data",
        default="fashion_mnist_small",
        help=f"{_DATA} (default: a shipped subset of Fashion-MNIST)",
    )
    add("--batch-size", type=_count, default=64, metavar="N", help="default: 64")
    add("--image-size", type=_count, metavar="N", help="resize a folder's images to N by N")
    add(
        "--pixels",
        choices=("standardised", "0-1", "0-255"),
        help="what the model receives (default: standardised)",
    )
    add(
        "--augment",
        action=argparse.BooleanOptionalAction,
        help="pad, crop and flip (default: for cifar10 and cifar100 only)",
    )
    training(sub, epochs=6, seeds=2)

    sub = command("reproduce", "rerun an experiment of the SSM paper")
    sub.add_argument("name", choices=EXPERIMENTS)
    sub.add_argument("--data", help=f"{_DATA} (default: the paper's, from tensorflow-datasets)")
    training(sub, epochs=None, seeds=1)

    add = command("study", "measure how much tuning each optimizer needs; takes hours").add_argument
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=[],
        metavar="NAME",
        help=f"from {', '.join(WORKLOADS)} (default: all)",
    )
    add(
        "--optimizers",
        nargs="+",
        default=[],
        metavar="NAME",
        help="as in the tables, such as SSM or Adam; Momentum always runs (default: all)",
    )
    for name in ("fashion_mnist", "cifar10"):
        text = "an .npz file or a folder (default: from tensorflow-datasets)"
        add(f"--{name.replace('_', '-')}", default=name, metavar="DATA", help=text)
    add(
        "--wordnet",
        type=Path,
        default=Path("/usr/share/wordnet/data.noun"),
        metavar="FILE",
        help="WordNet 3.0's data.noun (default: %(default)s, from Debian's wordnet-base)",
    )

    sub = command("surface", "draw the paths of optimizers on a function of two variables")
    add = sub.add_argument
    add("name", choices=SURFACES)
    add(
        "--optimizers",
        nargs="+",
        default=[
            *("ssm", "ssm:threshold=30"),
            *("sgd", "momentum", "nag", "adagrad", "rmsprop", "adadelta", "adam"),
        ],
        metavar="NAME",
        help=_OPTIMIZERS,
    )
    add("--steps", type=_count, metavar="N", help="default: the surface's own")
    add("--learning-rate", type=_rate, metavar="RATE", help="default: the surface's own")
    add("--gif", action="store_true", help="also write an animation")

    add = command("speed", "time one update beside Keras, optax and torch.optim").add_argument
    add(
        "--sizes",
        nargs="+",
        choices=SIZES,
        default=SIZES[:4],
        metavar="SIZE",
        help=f"from {', '.join(SIZES)} (default: the first four; 250m needs about 12 GB)",
    )
    add(
        "--optimizers",
        nargs="+",
        choices=TIMED,
        default=[],
        metavar="NAME",
        help=f"from {', '.join(TIMED)} (default: all for 25m and rows, else ssm)",
    )
    add("--rounds", type=_count, default=15, metavar="N", help="default: 15")
    add("--keras-only", action="store_true", help="leave out optax and torch.optim")
    return top
