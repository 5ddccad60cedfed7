"""Run each benchmark from the repository's root, as `python -m benchmarks.NAME`."""
