"""Offline conversion of checkpoints. docs/convert.md describes the command."""
