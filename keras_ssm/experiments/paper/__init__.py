"""`keras-ssm reproduce`: the experiments of the SSM paper."""
