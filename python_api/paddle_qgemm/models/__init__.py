"""Whole Paddle models and checkpoints: quantizing in place, saving and loading."""
