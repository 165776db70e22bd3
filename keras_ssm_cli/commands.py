"""From parsed arguments to the experiments. Each command imports Keras only when it runs."""

import argparse
import dataclasses
import math
import re

from keras_ssm_cli.arguments import PAPER_DATA

_EPOCHS = 6
# A small table trains for longer: enough epochs for so many steps, but at most so many.
_TABLE_STEPS, _TABLE_EPOCHS = 500, 40


def compare(args: argparse.Namespace) -> str:
    from keras_ssm.experiments import comparison, data, entrants
    from keras_ssm.experiments.models import choice

    for name in ("learning_rate", "weight_decay"):
        if getattr(args, name) and re.search(rf"\b{name}=", " ".join(args.optimizers)):
            raise ValueError(f"Give --{name.replace('_', '-')} or {name}=, not both.")
    if args.mixed_precision and (args.model or "").endswith(".keras"):
        raise ValueError("A model file keeps its own dtypes, so --mixed-precision cannot apply.")
    field = entrants.parse_all(args.optimizers or entrants.DEFAULT)
    if args.image_size:
        choice.try_size(args.model, args.image_size)
    loaded = data.load(
        args.data,
        target=args.target,
        task=args.task,
        ignore=args.ignore,
        keep=args.keep,
        decimal=args.decimal,
        encoding=args.encoding,
        image_size=args.image_size,
        subfolders=args.subfolders,
        pixels=args.pixels or "standardised",
        augment=args.augment,
    )
    chosen = choice.choose(args.model, loaded, args.pixels is not None)
    print(*loaded.notes, chosen.note, "", sep="\n", flush=True)
    used = dataclasses.replace(chosen.data, notes=()).subset(args.train_size, args.test_size)
    epochs = _EPOCHS
    if used.train.x.ndim == 2 and not (args.model or "").endswith(".keras"):
        needed = math.ceil(_TABLE_STEPS / math.ceil(len(used.train) / args.batch_size))
        epochs = min(max(epochs, needed), _TABLE_EPOCHS)
    result = comparison.compare(
        chosen.build,
        used,
        loss=chosen.loss,
        metric=chosen.metric,
        optimizers=field,
        learning_rates=args.learning_rate,
        weight_decays=args.weight_decay,
        schedule=args.schedule,
        epochs=args.epochs or epochs,
        batch_size=args.batch_size,
        seeds=args.seeds,
        mixed_precision=args.mixed_precision,
        out=args.out,
    )
    advice = "\n\nNo rate was tuned. For a fair race, give --learning-rate several values."
    return f"{result}{'' if result.sweep else advice}"


def reproduce(args: argparse.Namespace) -> str:
    from keras_ssm.experiments.paper import reproduce, rosenbrock

    if args.name == "rosenbrock":
        if args.data or args.train_size or args.test_size or args.mixed_precision or args.seeds > 1:
            raise ValueError("rosenbrock trains no network. It takes only --epochs, as steps.")
        if args.optimizers:
            raise ValueError("To choose optimizers, run `keras-ssm surface rosenbrock`.")
        return rosenbrock.rosenbrock(args.epochs, args.out)
    effort = reproduce.Effort(args.seeds, args.train_size, args.test_size, args.mixed_precision)
    return reproduce.reproduce(args.name, args.out, args.data, args.optimizers, args.epochs, effort)


def study(args: argparse.Namespace) -> str:
    try:
        from keras_ssm.experiments.study import command, workloads

        sources = workloads.Sources(
            args.fashion_mnist, args.cifar10, args.cifar100, args.mnist, args.wordnet
        )
        return command.study(sources, args.workloads, args.optimizers, args.out)
    except ModuleNotFoundError as error:
        raise ValueError(f'{error}. In a checkout, run: pip install ".[study]"') from error


def surface(args: argparse.Namespace) -> str:
    from keras_ssm.experiments.surfaces.command import surface

    return surface(args.name, args.optimizers, args.steps, args.learning_rate, args.gif, args.out)


def speed(args: argparse.Namespace) -> str:
    from keras_ssm.experiments.speed import benchmark

    return benchmark.run(args.sizes, args.optimizers, args.rounds, not args.keras_only, args.out)


def verify(args: argparse.Namespace) -> str:
    from keras_ssm.experiments.paper.reproduce import Effort
    from keras_ssm.experiments.verify import command

    plan = command.Plan(
        args.stages,
        args.sizes,
        args.rounds,
        args.experiments,
        args.length,
        {name: getattr(args, name) for name in PAPER_DATA},
        Effort(args.seeds, args.train_size, args.test_size, args.mixed_precision),
    )
    try:
        return command.verify(plan, args.cpu, args.out)
    except command.Disagreement as error:
        raise SystemExit(str(error)) from error
