"""The optimizers in float64 NumPy. They share no code with the ones that they check."""
