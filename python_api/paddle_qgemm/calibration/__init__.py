"""Pruning and rounding that look at a layer's inputs, in NumPy and SciPy."""
