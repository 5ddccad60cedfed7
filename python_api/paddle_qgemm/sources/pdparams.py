"""Finding the arrays inside a .pdparams pickle, without loading them or running its code."""

import io
import pickle
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..storage.files import DTYPES, FileTensor, Stamp, refuse_lfs_pointer

_NAME_TABLE = "StructuredToParameterName@@"


class _PickledArray:
    """Stands in for the NumPy array that the pickle builds."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, self.dtype, self.fortran_order, self.span = state


class _Scanner(pickle._Unpickler):
    """Python's own unpickler, with each string of bytes replaced by its place in the file."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.file = file

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return np.dtype if name == "dtype" else _PickledArray
        if (module, name) in (("collections", "OrderedDict"), ("builtins", "tuple")):
            return super().find_class(module, name)
        if module == "_codecs":
            raise ValueError(
                "it has pickle protocol 2; save it again with paddle.save(..., protocol=4)"
            )
        raise ValueError(f"it holds a {module}.{name}, and only a state dict can be read")

    def skip_bytes(self, length_bytes: int) -> None:
        length = int.from_bytes(self.file.read(length_bytes), "little")
        stop = self.file.seek(length, io.SEEK_CUR)
        self.append(range(stop - length, stop))  # type: ignore[attr-defined]

    dispatch = pickle._Unpickler.dispatch | {
        pickle.FRAME[0]: lambda self: self.file.read(8),  # frames are only a hint for buffering
        pickle.SHORT_BINBYTES[0]: lambda self: self.skip_bytes(1),
        pickle.BINBYTES[0]: lambda self: self.skip_bytes(4),
        pickle.BINBYTES8[0]: lambda self: self.skip_bytes(8),
    }


def open_pdparams(path: Path) -> dict[str, FileTensor]:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        stamp = Stamp.of(file.fileno())
        try:
            state = _Scanner(file).load()
            if not isinstance(state, dict) or not all(isinstance(name, str) for name in state):
                raise ValueError("it must hold a state dict, of tensors by name")
            state.pop(_NAME_TABLE, None)
            return {name: _locate(path, stamp, name, value) for name, value in state.items()}
        except EOFError:
            raise ValueError(f"{path} is truncated") from None
        except Exception as error:  # a damaged pickle can raise anything
            raise ValueError(f"{path} is not a readable .pdparams file: {error}") from None


def _locate(path: Path, stamp: Stamp, name: str, value: Any) -> FileTensor:
    array = value[1] if isinstance(value, tuple) else value  # a tensor may be (its name, array)
    if not isinstance(array, _PickledArray):
        raise ValueError(f"{name} is not a tensor; save the model's state dict alone")
    if array.dtype not in DTYPES.values():
        raise ValueError(f"{name} has the unsupported dtype {array.dtype}")
    if array.fortran_order and len(array.shape) != 2:
        raise ValueError(f"{name} is in Fortran order; save a contiguous copy")
    start = array.span.start
    return FileTensor(name, path, stamp, start, array.dtype, array.shape, array.fortran_order)
