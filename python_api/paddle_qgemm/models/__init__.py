"""Whole Paddle models: quantizing their linear layers in place, saving and loading them."""
