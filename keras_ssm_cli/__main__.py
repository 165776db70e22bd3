import sys

from keras_ssm_cli import main

sys.exit(main())
