"""`keras-ssm speed`: the time of one update, beside that of other libraries."""
