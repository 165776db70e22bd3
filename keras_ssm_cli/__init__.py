"""The `keras-ssm` command.

Importing `keras_ssm` loads Keras, which fixes the backend and takes seconds. The command lies
outside that package so that it can answer `--help` at once, and choose a backend first.
"""

import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from keras_ssm_cli import commands, environment
from keras_ssm_cli.arguments import parser

# What NumPy, TensorFlow, JAX and torch say. They share no class of error.
_OUT_OF_MEMORY = re.compile(
    r"(MemoryError|ResourceExhausted|RESOURCE_EXHAUSTED|can't allocate memory)[^\n\x1b]{0,200}"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return the exit status."""
    top = parser()
    args = top.parse_args(argv)
    if args.version:
        print(_version())
        return 0
    if args.command is None:
        top.print_help()
        return 0
    args.out = args.out or Path("results", args.command, getattr(args, "name", ""))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.update(environment.missing(args.command))
    try:
        print(f"{getattr(commands, args.command)(args)}\n\nThe files are in {args.out}")
    except (ValueError, OSError) as error:
        print(f"keras-ssm: error: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        if not (found := _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}")):
            raise
        advice = "Use smaller batches, images or models, or less data"
        print(f"keras-ssm: error: Out of memory. {advice}. ({found[0]})", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nStopped. Training continues from what was saved if rerun.", file=sys.stderr)
        return 130
    return 0


def _version() -> str:
    try:
        return metadata.version("keras_ssm")
    except metadata.PackageNotFoundError:  # A checkout that is not installed.
        from keras_ssm import __version__

        return __version__
