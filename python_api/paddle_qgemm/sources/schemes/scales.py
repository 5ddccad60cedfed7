"""Finding a quantized weight's scale, and how many weights share each."""

from collections.abc import Collection

import ml_dtypes
import numpy as np

from ...formats.checks import FLOAT_NAMES
from ...storage.files import FileTensor
from ...storage.names import child_of, layer_of
from ..weight import Tensors

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


class Unreadable(Exception):
    """Says why one layer cannot be read. The others still can."""


def describe(tensor: FileTensor) -> str:
    return f"{tensor.name} is {tensor.dtype} {list(tensor.shape)}"


def find_scale(name: str, tensors: Tensors) -> FileTensor | None:
    # Despite its name, weight_scale_inv multiplies.
    spellings = [f"{name}_{key}" for key in ("scale_inv", "scale", "weight_scale")]
    spellings.append(child_of(layer_of(name), "scale"))
    return next((tensors[key] for key in spellings if key in tensors), None)


def scale_of(name: str, tensors: Tensors) -> FileTensor:
    if (scale := find_scale(name, tensors)) is None:
        raise Unreadable(f"{name} is quantized, but has no {name}_scale or {name}_scale_inv")
    return scale


def checked_floats(scale: FileTensor) -> FileTensor:
    if scale.dtype.name not in (*FLOAT_NAMES, E8M0.name):
        raise Unreadable(f"{scale.name} is {scale.dtype}: unsupported; scales must be floats")
    return scale


def read_floats(scale: FileTensor, rows: range) -> np.ndarray:
    return scale.read_rows(rows).astype(np.float32, order="C")


def group_size(scale: FileTensor, k: int, stated: Collection[int]) -> int:
    """The last group may be short, so the number of groups alone does not tell their size."""
    if (groups := scale.shape[-1]) == 1:
        return k
    candidates = stated or [1 << (-(-k // max(groups, 1)) - 1).bit_length()]
    fitting = [size for size in candidates if -(-k // size) == groups]
    if len(fitting) != 1:
        sizes = " or ".join(map(str, sorted(stated))) or "a power of two, since none is stated"
        raise Unreadable(
            f"{scale.name} has {groups} groups for {k} input channels, which "
            f"{'leaves open' if fitting else 'does not fit'} the group size: {sizes}"
        )
    return fitting[0]
