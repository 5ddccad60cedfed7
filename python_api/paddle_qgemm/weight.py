"""Where pickles written by 0.1.0 look for this class."""

from .operators.weight import PackedWeight

__all__ = ["PackedWeight"]
