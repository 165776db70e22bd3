"""`keras-ssm surface`: the paths of optimizers on functions of two variables."""
