"""Reading JSON, and safetensors a few rows at a time; writing safetensors."""

import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from .checksums import checksum

DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "C64": np.complex64,
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SEEK_BYTES = 16 << 10  # to skip fewer costs more than to read them
_CHUNK_BYTES = 1 << 20  # small enough to be hashed from the cache


class Stamp(NamedTuple):
    """Tells a file from one that took its place: no program can set the time of change back."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp":
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def check(self, path: Path, descriptor: int | None = None) -> None:
        if self != Stamp.of(path if descriptor is None else descriptor):
            raise ValueError(f"{path} changed while it was being read; start again")


@dataclass(frozen=True, slots=True)
class FileTensor:
    """Where a tensor lies. Reads copy instead of mapping, so that memory is given back."""

    name: str
    path: Path
    stamp: Stamp  # of the file, when its header was read
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    column_major: bool = False  # the last two axes are stored swapped
    checksum: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def transposed(self) -> "FileTensor":
        *experts, rows, columns = self.shape
        return replace(self, shape=(*experts, columns, rows), column_major=not self.column_major)

    def expert(self, index: int) -> "FileTensor":
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return replace(self, offset=offset, shape=self.shape[1:], checksum=None)

    def read(self) -> np.ndarray:
        if self.column_major:
            return self.transposed().read().swapaxes(-1, -2)
        array = self._read_runs([0], math.prod(self.shape)).reshape(self.shape)
        self._compare(iter([array]))
        return array

    def verify(self) -> None:
        """Check the checksum, if there is one, without holding the tensor in memory."""
        size, step = math.prod(self.shape), _CHUNK_BYTES // self.dtype.itemsize
        self._compare(self._read_runs([at], min(step, size - at)) for at in range(0, size, step))

    def _compare(self, chunks: Iterator[np.ndarray]) -> None:
        if self.checksum is not None and checksum(chunks) != self.checksum:
            raise ValueError(f"{self.path} is damaged: {self.name} does not match its checksum")

    def read_rows(self, rows: range) -> np.ndarray:
        height, width = self.shape[0], math.prod(self.shape[1:])
        if self.column_major and height * self.dtype.itemsize > _SEEK_BYTES:
            return self._read_runs(range(rows.start, height * width, height), len(rows)).T
        if self.column_major:
            stored, step = self.transposed(), _CHUNK_BYTES // (height * self.dtype.itemsize)
            own = np.empty((width, len(rows)), self.dtype)
            for at in range(0, width, step):
                whole = stored.read_rows(range(at, min(at + step, width)))
                own[at : at + step] = whole[:, rows.start : rows.stop]
            return own.T
        return self._read_runs([rows.start * width], len(rows) * width).reshape(-1, *self.shape[1:])

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        """Read scattered rows of a row-major matrix."""
        return self._read_runs((rows * self.shape[1]).tolist(), self.shape[1])

    def _read_runs(self, starts: range | list[int], length: int) -> np.ndarray:
        runs = np.empty((len(starts), length * self.dtype.itemsize), np.uint8)
        with io.BufferedReader(io.FileIO(self.path), buffer_size=1) as file:  # no reading ahead
            complete = True
            for start, run in zip(starts, runs, strict=True):
                file.seek(self.offset + start * self.dtype.itemsize)
                complete &= file.readinto(run.data) == len(run)
            self.stamp.check(self.path, file.fileno())
        if not complete:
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


def read_header(path: Path) -> tuple[bytes, Stamp]:
    """Return all that comes before the tensors in a safetensors file."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        stamp, start = Stamp.of(file.fileno()), file.read(8)
        length = int.from_bytes(start, "little")
        if length > min(_MAX_HEADER_BYTES, stamp.size - 8):
            raise ValueError(f"{path} is truncated or is not a safetensors file")
        return start + file.read(length), stamp


def open_safetensors(path: Path) -> tuple[dict[str, FileTensor], dict[str, str]]:
    """Return a file's tensors and metadata.

    The library's reader has no FP8 for NumPy, and maps the whole file, against any `ulimit -v`.
    """
    return parse_header(path, *read_header(path))


def parse_header(
    path: Path, header: bytes, stamp: Stamp
) -> tuple[dict[str, FileTensor], dict[str, str]]:
    complaint = f"{path} is truncated or is not a safetensors file"
    try:
        fields = json.loads(header[8:])
        metadata = dict(fields.pop("__metadata__", None) or {})
        specs = sorted(
            (list(map(int, spec["data_offsets"])), name, str(spec["dtype"]), tuple(spec["shape"]))
            for name, spec in fields.items()
        )
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{complaint} ({error})") from None
    del fields
    tensors, filled = {}, 0
    for span, name, dtype, shape in specs:
        if dtype not in DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported dtype {dtype}")
        tensor = FileTensor(name, path, stamp, len(header) + filled, np.dtype(DTYPES[dtype]), shape)
        is_shape = all(type(size) is int and size >= 0 for size in shape)
        if not is_shape or span != [filled, filled + tensor.nbytes]:
            raise ValueError(f"{complaint} (the place of {name} does not fit its shape)")
        tensors[name] = tensor
        filled += tensor.nbytes
    if len(header) + filled != stamp.size:
        raise ValueError(f"{complaint} (it has {stamp.size} bytes, not {len(header) + filled})")
    return tensors, metadata


def write_safetensors(
    path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]
) -> None:
    if "__metadata__" in arrays:  # the library would write a file that it cannot read
        raise ValueError("the name '__metadata__' is reserved by safetensors")
    try:
        save_file({name: np.asarray(a, order="C") for name, a in arrays.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    os.chmod(path, path.parent.stat().st_mode & 0o666)  # the library leaves it private
