"""Calibrated conversion: matching samples to layers, solving them, and using the results."""
