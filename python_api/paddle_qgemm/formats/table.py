"""The formats, by name."""

from . import block_fp8, fp8, mxfp4, nvfp4, sparse_fp8, w4a8, wna16
from .traits import Format

ALL = (
    sparse_fp8.FORMAT,
    fp8.FORMAT,
    block_fp8.FORMAT,
    w4a8.FORMAT,
    mxfp4.FORMAT,
    *wna16.FORMATS,
    nvfp4.FORMAT,
)

_BY_NAME = {format.name: format for format in ALL}
NAMES = tuple(_BY_NAME)
SPARSE_NAMES = tuple(format.name for format in ALL if format.sparse)


def get(name: str) -> Format:
    """Return the format with this name."""
    if not isinstance(name, str):
        raise TypeError(f"format must be one of {', '.join(NAMES)}; got {type(name).__name__}")
    if name not in _BY_NAME:
        raise ValueError(f"format must be one of {', '.join(NAMES)}; got {name!r}")
    return _BY_NAME[name]
