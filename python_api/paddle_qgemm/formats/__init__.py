"""The weight formats, in NumPy alone. docs/layouts.md describes their bytes.

Each module takes weights of shape [N, K] or [E, N, K] and has the same five functions:

    quantize(weight, **options) -> (values, scales)    logical, unpadded
    dequantize(values, scales) -> float32 weight
    layout(shape) -> {name: ArraySpec}                 the arrays that the kernels read
    pack(values, scales) -> {name: array}              lossless
    unpack(arrays, shape) -> (values, scales)
"""

from types import ModuleType

from . import block_fp8, fp8, sparse_fp8, w4a8

__all__ = ["NAMES", "get"]

_MODULES = {"sparse_fp8": sparse_fp8, "fp8": fp8, "block_fp8": block_fp8, "w4a8": w4a8}
NAMES = tuple(_MODULES)


def get(name: str) -> ModuleType:
    """Return the module of the format with this name."""
    if not isinstance(name, str):
        raise TypeError(f"format must be one of {', '.join(NAMES)}; got {type(name).__name__}")
    if name not in NAMES:
        raise ValueError(f"format must be one of {', '.join(NAMES)}; got {name!r}")
    return _MODULES[name]
