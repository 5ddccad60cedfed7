"""Builds the package's two shared libraries, for setup_ops.py and for pip."""

import sys
from pathlib import Path

# The build shares paddle_qgemm._requirements with the loader, before either is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python_api"))
