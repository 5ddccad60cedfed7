"""Builds the package's two shared libraries, for setup_ops.py and for pip."""

from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle_qgemm import _requirements as requirements
else:
    # The build shares this file with the loader, but runs before the package can be imported.
    _path = Path(__file__).resolve().parents[1] / "python_api/paddle_qgemm/_requirements.py"
    _spec = util.spec_from_file_location("requirements", _path)
    requirements = util.module_from_spec(_spec)
    _spec.loader.exec_module(requirements)

__all__ = ["requirements"]
