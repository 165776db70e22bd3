"""Run the tests on all three backends, side by side: `python tests/run.py [PYTEST ARGUMENT...]`.

Plain `pytest` tests one backend, the one that KERAS_BACKEND names.
"""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

# Keras fixes its backend at import, so each job is a process. The longest come first.
JOBS = (
    ("tensorflow", "tests/contract"),
    ("jax", "tests"),
    ("torch", "tests"),
    ("tensorflow", "--ignore=tests/contract"),
)
NOTHING_SELECTED = 5


def run(job):
    backend, part = job
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", part, *sys.argv[1:]],
        env=os.environ | {"KERAS_BACKEND": backend},
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(f"--- {backend} {part}\n{result.stdout}", flush=True)
    return result.returncode


if __name__ == "__main__":
    print("Testing on tensorflow, jax and torch. This takes some minutes.", flush=True)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        codes = set(pool.map(run, JOBS))
    sys.exit(0 if codes - {NOTHING_SELECTED} == {0} else 1)
