"""Plug-ins for inference engines. Each imports its engine only when that engine calls it."""
