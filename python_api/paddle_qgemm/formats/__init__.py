"""The weight formats, in NumPy alone: one module each, which ends with its `Format` record.

docs/layouts.md describes their bytes, and docs/package.md how to add one.
"""

from .table import ALL, NAMES, SPARSE_NAMES, get
from .traits import Format
from .weight import QuantizedWeight

__all__ = ["ALL", "NAMES", "SPARSE_NAMES", "Format", "QuantizedWeight", "get"]
