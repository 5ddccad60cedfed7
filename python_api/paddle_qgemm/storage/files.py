"""Reading JSON, and safetensors a few rows at a time; writing safetensors."""

import io
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": np.complex64,
}


@dataclass(frozen=True)
class FileTensor:
    """Where a tensor lies. Reads copy instead of mapping, so that memory is given back."""

    name: str
    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    column_major: bool = False  # the last two axes are stored swapped

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def transposed(self) -> "FileTensor":
        *experts, rows, columns = self.shape
        return replace(self, shape=(*experts, columns, rows), column_major=not self.column_major)

    def expert(self, index: int) -> "FileTensor":
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return replace(self, offset=offset, shape=self.shape[1:])

    def read(self) -> np.ndarray:
        if self.column_major:
            return self.transposed().read().swapaxes(-1, -2)
        return self._read_runs([0], math.prod(self.shape)).reshape(self.shape)

    def read_rows(self, rows: range) -> np.ndarray:
        height, width = self.shape[0], math.prod(self.shape[1:])
        if self.column_major:
            return self._read_runs(range(rows.start, height * width, height), len(rows)).T
        return self._read_runs([rows.start * width], len(rows) * width).reshape(-1, *self.shape[1:])

    def _read_runs(self, starts: range | list[int], length: int) -> np.ndarray:
        runs = np.empty((len(starts), length * self.dtype.itemsize), np.uint8)
        with io.BufferedReader(io.FileIO(self.path), buffer_size=1) as file:  # no reading ahead
            for start, run in zip(starts, runs, strict=True):
                file.seek(self.offset + start * self.dtype.itemsize)
                if file.readinto(run.data) != len(run):
                    raise ValueError(f"{self.path} is truncated inside {self.name}")
        return runs.view(self.dtype)


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(20) == b"version https://git-":
            raise ValueError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; got {type(content).__name__}")
    return content


def open_safetensors(path: Path) -> tuple[dict[str, FileTensor], dict[str, str]]:
    """Return a file's tensors and metadata. The library checks it, but has no FP8 for NumPy."""
    refuse_lfs_pointer(path)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            specs = [(name, view.get_dtype(), view.get_shape()) for name, view in views.items()]
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error})") from None
    # The library has verified that the tensors fill the end of the file, with no gaps.
    tensors, offset = {}, path.stat().st_size
    for name, dtype, shape in reversed(specs):
        if dtype not in DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported dtype {dtype}")
        tensor = FileTensor(name, path, 0, np.dtype(DTYPES[dtype]), tuple(shape))
        offset -= tensor.nbytes
        tensors[name] = replace(tensor, offset=offset)
    return tensors, metadata


def write_safetensors(
    path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]
) -> None:
    if "__metadata__" in arrays:  # the library would write a file that it cannot read
        raise ValueError("the name '__metadata__' is reserved by safetensors")
    for name, array in arrays.items():
        if array.dtype not in DTYPES.values():
            raise TypeError(f"{name} has the dtype {array.dtype}, which safetensors cannot hold")
    try:
        save_file({name: np.asarray(a, order="C") for name, a in arrays.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    os.chmod(path, path.parent.stat().st_mode & 0o666)  # the library leaves it private
