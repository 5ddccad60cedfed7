"""Pruning and rounding that look at a layer's inputs, on NumPy's arrays or CuPy's."""
