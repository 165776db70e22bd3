import os
import subprocess
import sys

from keras_ssm_cli import environment, main

if sys.argv[1:] and environment.missing(sys.argv[1]):
    # Importing this package has loaded Keras, so only a new process can be set up for the command.
    again = [sys.executable, "-m", "keras_ssm_cli", *sys.argv[1:]]
    if os.name == "posix":  # It takes this one's place, and so its signals.
        os.execv(sys.executable, again)
    sys.exit(subprocess.call(again))
sys.exit(main())
