"""`keras-ssm verify`: all that a machine with a GPU can tell about the optimizers."""
