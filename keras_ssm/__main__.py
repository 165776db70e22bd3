import os
import subprocess
import sys

from keras_ssm_cli import main

if sys.argv[1:2] == ["study"] and "KERAS_BACKEND" not in os.environ:
    # The study chooses its backend, and importing this package has already fixed one.
    sys.exit(subprocess.call([sys.executable, "-m", "keras_ssm_cli", *sys.argv[1:]]))
sys.exit(main())
