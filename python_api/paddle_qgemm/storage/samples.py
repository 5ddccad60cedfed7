"""A recording: the folder of layers' inputs that `convert --calibration` reads.

The index has a checksum of its own and of each file's header, and a header has those of its
tensors. Recordings of release 0.2.0 have none.
"""

import fcntl
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save

from .checksums import checksum
from .files import FileTensor, parse_header, read_header, read_json
from .manifest import VERSION, check_version, reading

INDEX = "recording.json"
TOKENS = 131072  # how many rows each layer records, unless told otherwise
PROBE_ROWS = 8
# The cosine between two probes of one model. 2:4 pruning leaves about 0.9, and another model 0.
LEAST_LIKENESS = 0.5
_DTYPES = {"x": np.dtype(ml_dtypes.bfloat16), "ids": np.dtype("i4"), "weights": np.dtype("f4")}
_CHECKED = "version", "files", "layers", "checksums"
_FILE_BYTES = 256 << 20  # what the writer holds before it writes
_PIECE_ROWS = 1024


@dataclass(frozen=True)
class Origin:
    """The layer that samples came from."""

    shape: tuple[int, ...]  # [N, K], or [E, 2 I, H] for a mixture
    probe: np.ndarray  # the first rows of its weight, which tell one model from another
    activation: str | None = None  # of a mixture; None if it ran by its checkpoint's own formula
    limit: float | None = None


@dataclass(frozen=True)
class Samples:
    """One layer's rows: "x" and, for a mixture, "ids" and "weights", each in several files."""

    name: str
    origin: Origin
    chunks: dict[str, list[FileTensor]]

    def __len__(self) -> int:
        return sum(chunk.shape[0] for chunk in self.chunks["x"])

    def read(self, key: str) -> np.ndarray:
        return np.concatenate([chunk.read() for chunk in self.chunks[key]])

    def pieces(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield these rows of x, which are in rising order, a few at a time and in bfloat16."""
        start = 0
        for chunk in self.chunks["x"]:
            first, last = np.searchsorted(rows, [start, start + chunk.shape[0]])
            for at in range(first, last, _PIECE_ROWS):
                yield chunk.take_rows(rows[at : min(at + _PIECE_ROWS, last)] - start)
            start += chunk.shape[0]


class Writer:
    """Claims a folder, and gathers all layers' rows there in files that only their owner reads."""

    def __init__(self, folder: Path) -> None:
        folder = folder.absolute()  # the program may change its directory while it records
        self._folder, self._is_new = folder, not folder.exists()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        check_unused(folder)
        # The claim is a lock on an empty index, so it ends with the process.
        self._claim = open(folder / INDEX, "ab", opener=_private)  # noqa: SIM115
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._claim.close()
            raise FileExistsError(f"another recording is being written to {folder}") from None
        check_unused(folder)
        self._checksums: dict[str, str] = {}  # by file
        self._layers: dict[str, dict[str, Any]] = {}
        self._waiting: dict[str, list[np.ndarray]] = defaultdict(list)
        self._widths: dict[str, dict[str, int]] = {}
        self._bytes = 0

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def introduce(self, name: str, origin: Origin) -> None:
        fields = {"shape": origin.shape, "activation": origin.activation, "limit": origin.limit}
        self._layers[name] = fields
        self._waiting[f"{name}:probe"] = [np.array(origin.probe, np.float32, order="C")]

    def add(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        widths = {key: array.shape[1] for key, array in arrays.items()}
        if widths != (before := self._widths.setdefault(name, widths)):
            raise ValueError(
                f"{name} was recorded with the widths {before}, and now has {widths}; keep to one "
                "top_k, and to either masked or routed calls"
            )
        # They are copied, since the caller may use its buffers again.
        for key, array in {k: a.astype(_DTYPES[k], order="C") for k, a in arrays.items()}.items():
            self._waiting[f"{name}:{key}"].append(array)
            self._bytes += array.nbytes
        if self._bytes >= _FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        """The index follows each file, so a recording that is killed keeps all its whole files."""
        if not self._bytes:
            return
        for pieces in self._waiting.values():
            pieces[:] = [np.concatenate(pieces)]
        arrays = {name: array for name, (array,) in self._waiting.items()}
        checksums = {name: checksum([array]) for name, array in arrays.items()}
        file = self._folder / f"samples-{len(self._checksums):05}.safetensors"
        scratch = self._folder / f"{INDEX}.new"
        try:
            _write_whole(file, save(arrays, {"format": "np", "checksums": json.dumps(checksums)}))
            files = self._checksums | {file.name: checksum([read_header(file)[0]])}
            index = dict(zip(_CHECKED, (VERSION, [*files], self._layers, files), strict=True))
            text = json.dumps(index | {"checksum": _checksum_of(index)}, indent=2)
            _write_whole(scratch, text.encode())
            scratch.replace(self._folder / INDEX)
        except OSError as error:
            file.unlink(missing_ok=True)
            scratch.unlink(missing_ok=True)
            raise OSError(f"cannot write {file}: {error.strerror or error}") from error
        self._checksums, self._waiting, self._bytes = files, defaultdict(list), 0

    def close(self) -> None:
        """Write the last rows. A recording with none leaves the folder as it found it."""
        with self._claim:
            try:
                self.flush()
            finally:
                with suppress(OSError):
                    if not self._checksums:
                        (self._folder / INDEX).unlink()
                        if self._is_new:
                            self._folder.rmdir()


def _private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write_whole(path: Path, content: bytes) -> None:
    """The file gets its name only once it is on the disk, so a kill leaves nothing of it."""
    path.unlink(missing_ok=True)  # of a try that was interrupted
    try:
        descriptor, is_named = _private(path.parent, os.O_TMPFILE | os.O_WRONLY), False
    except (AttributeError, OSError):  # macOS and NFS have no files without a name
        descriptor, is_named = _private(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY), True
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(descriptor)
        if not is_named:  # Python follows the link only if it is given a descriptor too
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def _checksum_of(index: dict[str, Any]) -> str:
    """It is of the content, so that other line endings or indentation do no harm."""
    return checksum([json.dumps([index[key] for key in _CHECKED], sort_keys=True).encode()])


def is_recording(folder: Path) -> bool:
    return (folder / INDEX).is_file() and (folder / INDEX).stat().st_size > 0


def check_unused(folder: Path) -> None:
    """A recording that was stopped before it wrote any rows leaves only an empty index."""
    names = os.listdir(folder) if folder.exists() else []
    if is_recording(folder) or {*names} - {INDEX, "lost+found"}:
        raise FileExistsError(f"{folder} is not empty; record into a new folder")


def read_samples(folder: Path) -> dict[str, Samples]:
    """Check the index and the headers. Reading a whole chunk checks that too."""
    if not is_recording(folder):
        raise FileNotFoundError(f"{folder} is not a recording, or no rows were written to it")
    path = folder / INDEX
    index = read_json(path)
    check_version(path, index)
    with reading(path):
        if index.keys() & {"checksum", "checksums"} and index["checksum"] != _checksum_of(index):
            raise ValueError("it does not match its checksum")
        files = {folder / Path(f).name: index.get("checksums", {}).get(f) for f in index["files"]}
    chunks: dict[str, dict[str, list[FileTensor]]] = defaultdict(lambda: defaultdict(list))
    for file, expected in files.items():
        for tensor in _open(file, expected):
            layer, _, key = tensor.name.rpartition(":")
            chunks[layer][key].append(tensor)
    with reading(path):
        layers = {
            name: _samples(name, f, dict(chunks[name])) for name, f in index["layers"].items()
        }
    return {name: samples for name, samples in layers.items() if len(samples)}


def _open(file: Path, expected: str | None) -> list[FileTensor]:
    header, stamp = read_header(file)
    tensors, metadata = parse_header(file, header, stamp)
    if expected != (checksum([header]) if "checksums" in metadata else None):
        raise ValueError(f"{file} is damaged, or is from another recording")
    checksums = json.loads(metadata.get("checksums", "{}"))
    return [replace(tensor, checksum=checksums.get(name)) for name, tensor in tensors.items()]


def _samples(name: str, fields: dict[str, Any], chunks: dict[str, list[FileTensor]]) -> Samples:
    shape = tuple(map(int, fields["shape"]))
    activation, limit = fields["activation"], fields["limit"]
    if not isinstance(activation, str | None):
        raise ValueError(f"the activation of {name} must be a name; got {activation!r}")
    if limit is not None and not (type(limit) in (int, float) and limit > 0):
        raise ValueError(f"the limit of {name} must be a positive number; got {limit!r}")
    probe = chunks["probe"][0].read()
    own = {key: chunks.get(key, []) for key in (_DTYPES if len(shape) == 3 else ["x"])}
    routing = {chunk.shape[1:] for key in own.keys() - {"x"} for chunk in own[key]}
    if not (
        len(shape) in (2, 3)
        and len({tuple(chunk.shape[:1] for chunk in own[key]) for key in own}) == 1
        and all(len(c.shape) == 2 and c.dtype == _DTYPES[key] for key in own for c in own[key])
        and {probe.shape[1:], *(chunk.shape[1:] for chunk in own["x"])} == {shape[-1:]}
        and len(routing) <= 1
    ):
        raise ValueError(f"the samples of {name} do not fit one another")
    return Samples(name, Origin(shape, probe, activation, limit), own)
