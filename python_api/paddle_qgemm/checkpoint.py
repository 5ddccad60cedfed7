"""Where pickles written by 0.1.0 look for this class."""

from .models.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
