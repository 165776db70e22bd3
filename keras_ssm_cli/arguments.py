"""The arguments of `keras-ssm`."""

import argparse
from pathlib import Path

# In the order in which `verify` runs them: first what is least known and tells most.
EXPERIMENTS = (
    *("cifar10-resnet", "thresholds", "cifar100", "cifar10-densenet"),
    *("mnist", "rosenbrock"),
)
PAPER_DATA = ("mnist", "cifar10", "cifar100")
STAGES = ("check", "speed", "paper")
SURFACES = ("rosenbrock", "beale", "saddle", "ravine")
WORKLOADS = (
    *("regression", "cnn", "transformer", "fine-tuning", "resnet", "prices", "autoencoder", "lstm"),
    *("recommender", "vae", "waves", "shift", "language", "augmented", "overfit"),
    *("denoiser", "pretrained-resnet", "vision-transformer", "retrieval", "forecast"),
    *("long-regression", "long-cnn", "long-autoencoder"),
)
SIZES = (
    *("resnet20", "25m", "250m", "fit", "1000-variables", "mobilenet", "densenet121"),
    *("transformer", "fit-mobilenet", "fit-transformer", "rows-1k", "rows-100k", "rows-1k-of-100k"),
    *("perceptron", "fit-perceptron"),
)
TIMED = (
    *("ssm", "ssm-clipped", "ssm-gradient", "ssm-secant", "ssm-lazy", "adam-lazy"),
    *("sgd", "momentum", "nag", "adagrad", "rmsprop", "adadelta", "adam", "nadam", "eigenssm"),
    *("adamw", "muon", "soap"),
)
_OPTIMIZERS = (
    "eigenssm, muon, soap, adamw, adam, nadam, ssm, sgd, momentum, nag, adagrad, rmsprop, "
    "adadelta, or one of Keras's, such as keras.lion; settings follow a colon: sgd:momentum=0.9"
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


def _share(text: str) -> float:
    if _rate(text) > 1:
        raise argparse.ArgumentTypeError(f"must be at most 1, not {text!r}")
    return float(text)


def parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    top = argparse.ArgumentParser(prog="keras-ssm", description="See if EigenSSM or SSM helps.")
    top.add_argument("--version", action="store_true", help="show the version and exit")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")
    for name, text, define in (
        ("compare", "train one model with several optimizers", _compare),
        ("reproduce", "rerun an experiment of the SSM paper", _reproduce),
        ("study", "measure how much tuning each optimizer needs; takes hours", _study),
        ("surface", "draw the paths of optimizers on a function of two variables", _surface),
        ("speed", "time one update beside Keras, optax and torch.optim", _speed),
        ("verify", "check, time and race the optimizers on a GPU", _verify),
    ):
        sub = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        sub.add_argument("--out", type=Path, metavar="DIR", help="default: a folder in results/")
        define(sub)
    return top


def _compare(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add(
        "--optimizers",
        nargs="+",
        default=[],
        metavar="NAME",
        help=f"{_OPTIMIZERS} (default: ssm momentum adam eigenssm)",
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
        "--weight-decay",
        nargs="+",
        type=float,
        default=[],
        metavar="DECAY",
        help="the same for weight decay, where 0 means none",
    )
    add(
        "--schedule",
        choices=("constant", "cosine"),
        default="constant",
        help="cosine warms up to the rate and then decays to 0 (default: constant)",
    )
    add(
        "--model",
        help="mlp, lenet, resnet[DEPTH], densenet[DEPTH] or a .keras file (default: lenet for "
        "images, else mlp)",
    )
    add(
        "--data",
        default="fashion_mnist_small",
        help=f"a CSV file, {_DATA} (default: a shipped subset of Fashion-MNIST)",
    )
    add("--target", metavar="COLUMN", help="the column of a CSV file to predict")
    add("--task", choices=("classification", "regression"), help="default: the targets decide")
    add("--ignore", nargs="+", default=[], metavar="COLUMN", help="columns to leave out")
    add("--keep", nargs="+", default=[], metavar="COLUMN", help="columns never to leave out")
    add("--encoding", help="of a CSV file, if it is not UTF-8, UTF-16 or cp1252")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , if a CSV file leaves it open")
    add("--subfolders", choices=("classes", "splits"), help="if a folder leaves it open")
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
    add("--epochs", type=_count, metavar="N", help="default: 6, and up to 40 for a small table")
    _effort(sub, seeds=2)


def _reproduce(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("name", choices=EXPERIMENTS)
    add("--data", help=f"{_DATA} (default: the paper's, from tensorflow-datasets)")
    add(
        "--optimizers",
        nargs="+",
        default=[],
        metavar="NAME",
        help="as for compare, or ssm.from_paper; momentum:learning_rate=0.02 starts the "
        "protocol's schedule at that rate (default: the experiment's own)",
    )
    add("--epochs", type=_count, metavar="N", help="default: the paper's; scales the schedule")
    _effort(sub, seeds=1)


def _study(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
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
        help="as in the tables, such as EigenSSM or AdamW (default: all)",
    )
    for name in ("fashion_mnist", "cifar10", "cifar100", "mnist"):
        text = "an .npz file or a folder (default: from tensorflow-datasets)"
        add(f"--{name.replace('_', '-')}", default=name, metavar="DATA", help=text)
    add(
        "--wordnet",
        type=Path,
        default=Path("/usr/share/wordnet/data.noun"),
        metavar="FILE",
        help="WordNet 3.0's data.noun (default: %(default)s, from Debian's wordnet-base)",
    )


def _surface(sub: argparse.ArgumentParser) -> None:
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


def _speed(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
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


def _verify(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    for flag, choices, default, what in (
        ("--stages", STAGES, STAGES, "what to run"),
        ("--sizes", SIZES, ("resnet20", "25m", "fit"), "what to time"),
        ("--experiments", EXPERIMENTS, EXPERIMENTS, "what to rerun of the paper, in order"),
    ):
        text = f"{what} (default: {' '.join(default)})"
        add(flag, nargs="+", choices=choices, default=default, metavar="NAME", help=text)
    add("--rounds", type=_count, default=15, metavar="N", help="of timing, default: 15")
    add("--length", type=_share, default=1.0, metavar="SHARE", help="of the epochs, default: 1")
    for name in PAPER_DATA:
        text = "an .npz file or a folder (default: from tensorflow-datasets)"
        add(f"--{name}", default=name, metavar="DATA", help=text)
    _effort(sub, seeds=1)
    add("--cpu", action="store_true", help="run even if the backend finds no GPU")


def _effort(sub: argparse.ArgumentParser, seeds: int) -> None:
    add = sub.add_argument
    add("--seeds", type=_count, default=seeds, metavar="N", help=f"runs each, default: {seeds}")
    add("--train-size", type=_count, metavar="N", help="train on only N examples")
    add("--test-size", type=_count, metavar="N", help="score on only N examples")
    add("--mixed-precision", action="store_true", help="use mixed_float16, for GPUs")
