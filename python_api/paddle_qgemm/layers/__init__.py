"""Layers for inference engines."""
