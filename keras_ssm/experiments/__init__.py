"""Models, data and runs behind the `keras-ssm` command."""
