"""What every format asks of its inputs."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from .tiling import ArraySpec, RowIndex, Shape

# The limits of gpu_kernels/qgemm.h.
MAX_EXPERTS = 1 << 16
MAX_CHANNELS = 1 << 20
MAX_ROWS = 1 << 26

FLOAT_DTYPES = (np.float32, ml_dtypes.bfloat16, np.float16, np.float64)
FLOAT_NAMES = tuple(np.dtype(dtype).name for dtype in FLOAT_DTYPES)
_ADVICE_BY_DTYPE = {
    "uint16": "Paddle's .numpy() gives that for bfloat16, so pass the tensor itself",
    "object": "Pass a NumPy array or a Paddle tensor, such as linear.weight.T",
}


def check_shape(name: str, shape: Shape) -> None:
    if len(shape) not in (2, 3):
        raise ValueError(f"{name} must be [N, K] or [E, N, K]; got {list(shape)}")
    limits = (("K", MAX_CHANNELS), ("N", MAX_CHANNELS), ("E", MAX_EXPERTS))
    for size, (axis, limit) in zip(reversed(shape), limits, strict=False):
        if not 1 <= size <= limit:
            raise ValueError(f"{name} is {list(shape)}, but {axis} must be from 1 to {limit}")


def check_weight(weight: np.ndarray) -> None:
    if weight.dtype not in FLOAT_DTYPES:
        advice = "Values that are quantized already go through pack_quantized"
        raise TypeError(
            f"weight must be float32, bfloat16, float16 or float64; got {weight.dtype}. "
            + _ADVICE_BY_DTYPE.get(weight.dtype.name, advice)
        )
    check_shape("weight", weight.shape)


def finite_rows(weight: np.ndarray, rows: RowIndex) -> np.ndarray:
    """Return `weight[rows]` as float32, refusing NaN and infinities."""
    with np.errstate(over="ignore"):
        chunk = np.ascontiguousarray(weight[rows], np.float32)
    finite = np.isfinite(chunk)
    if not finite.all():
        position = first_position(~finite, rows)
        raise ValueError(
            f"weight must be finite in float32; got {weight[tuple(position)]} at {position}"
        )
    return chunk


def first_position(flags: np.ndarray, rows: RowIndex) -> list[int]:
    """Return where in the whole weight the first true flag of the chunk `rows` lies."""
    row, column = np.unravel_index(flags.argmax(), flags.shape)
    return [*rows[:-1], rows[-1].start + int(row), int(column)]


def check_array(name: str, array: np.ndarray, spec: ArraySpec) -> None:
    if array.dtype.name not in spec.dtypes:
        raise TypeError(f"{name} must be {' or '.join(spec.dtypes)}; got {array.dtype}")
    if array.shape != spec.shape:
        raise ValueError(f"{name} must have shape {list(spec.shape)}; got {list(array.shape)}")


def check_values(values: np.ndarray, dtype: str, name: str = "values") -> None:
    check_shape(name, values.shape)
    check_array(name, values, ArraySpec(values.shape, (dtype,)))


def check_integers(name: str, array: np.ndarray, bits: int) -> None:
    """Refuse anything but a matrix of int8 whose numbers fit in `bits`."""
    check_values(array, "int8", name)
    check_range(name, array, -(1 << bits - 1), (1 << bits - 1) - 1)


def check_range(name: str, array: np.ndarray, low: int, high: int) -> None:
    if int(array.min(initial=0)) < low or int(array.max(initial=0)) > high:
        position = np.unravel_index(((array < low) | (array > high)).argmax(), array.shape)
        raise ValueError(
            f"{name} must be from {low} to {high}; "
            f"got {array[position]} at {list(map(int, position))}"
        )


def check_scales(scales: np.ndarray, shape: Shape) -> None:
    check_array("scales", scales, ArraySpec(shape, ("float32",)))


def check_packed(arrays: Mapping[str, np.ndarray], layout: dict[str, ArraySpec]) -> None:
    if arrays.keys() != layout.keys():
        raise ValueError(f"arrays must have the keys {sorted(layout)}; got {sorted(arrays)}")
    for name, spec in layout.items():
        check_array(f"arrays[{name!r}]", arrays[name], spec)
