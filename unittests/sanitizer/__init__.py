"""Runs every kernel under compute-sanitizer: `python -m sanitizer`, from unittests/."""
