"""Finding a quantized weight's scale."""

import ml_dtypes
import numpy as np

from ..formats.checks import FLOAT_NAMES
from ..storage.files import FileTensor
from ..storage.names import child_of, layer_of
from .weight import Tensors

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


def find_scale(name: str, tensors: Tensors) -> FileTensor | None:
    # Despite its name, weight_scale_inv multiplies.
    spellings = [f"{name}_{key}" for key in ("scale_inv", "scale", "weight_scale")]
    spellings.append(child_of(layer_of(name), "scale"))
    return next((tensors[key] for key in spellings if key in tensors), None)


def float_scale(name: str, tensors: Tensors) -> FileTensor:
    if (scale := find_scale(name, tensors)) is None:
        raise ValueError(f"{name} is quantized, but has no {name}_scale or {name}_scale_inv")
    return checked_floats(scale)


def checked_floats(scale: FileTensor) -> FileTensor:
    if scale.dtype.name not in (*FLOAT_NAMES, E8M0.name):
        raise ValueError(f"{scale.name} is {scale.dtype}: unsupported; scales must be floats")
    return scale
