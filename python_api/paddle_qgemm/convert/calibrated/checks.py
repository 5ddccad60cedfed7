"""Reading all that a layer is solved from, so that no fault in it waits behind hours of work.

The same pass names each expert's solution after those numbers. So a resume reuses it wherever
they are the same, whatever has happened to the files that hold them.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from ... import __version__
from ...calibration.compensation import Schedule, schedule
from ...calibration.methods import ADMM, REVISION
from ...calibration.routing import is_routed
from ...formats.tiling import tiles
from ...sources.weight import Weight
from ...storage.checksums import checksum
from ...storage.samples import LEAST_LIKENESS
from .layers import CalibratedLayer, foreign

_HELD_OUT = 16  # the last of this many parts of the rows only measures the error
_READ_BANDS = 2  # of a weight at a time, so that its temporaries stay small


class Checked(NamedTuple):
    layer: CalibratedLayer
    fitted: int  # how many of the first rows it is solved on
    bias: np.ndarray | None  # [E, 2 I]
    files: list[str]  # for each expert's solution
    schedule: Schedule | None  # if its experts then make up for one another

    @property
    def compensated_file(self) -> str:
        """The new downs depend on all the experts."""
        return f"{checksum([repr(self.files).encode()])}.safetensors"


def check(layer: CalibratedLayer, steps: int, pool: Executor) -> Checked:
    _check_probe(layer)
    rows, samples = _read_samples(layer)
    channels = max(layer.targets[key].stack.shape[-1] for key in layer.methods)
    held_out = len(rows) // _HELD_OUT
    if len(rows) - held_out < max(channels, _HELD_OUT):
        padding = len(layer.samples) - len(rows)
        raise ValueError(
            f"{layer.name} has {len(rows)} rows of samples, which is too few for {channels} input "
            "channels; record many times more rows than channels"
            + f". Another {padding} are all zeros or chose no expert"
            * bool(padding)
        )
    bias = _read_bias(layer)
    formats = {key: layer.targets[key].format for key in layer.methods}
    effort = steps if ADMM in layer.methods.values() else None
    solver = __version__, REVISION
    shared = solver, samples, layer.methods, formats, effort, layer.activation, layer.limit

    def name_file(expert: int) -> str:
        own = (m for target in layer.targets.values() for m in target.stack.experts[expert])
        weights = checksum(rows for matrix in own for rows in finite_bands(matrix))
        facts = repr((shared, expert, weights)).encode()
        return f"{checksum([facts] if bias is None else [facts, bias[expert]])}.safetensors"

    files = list(pool.map(name_file, range(len(layer.first.stack.experts))))
    fitted = int(rows[-held_out])
    return Checked(layer, fitted, bias, files, _schedule(layer, fitted))


def _schedule(layer: CalibratedLayer, fitted: int) -> Schedule | None:
    if "down" not in layer.methods:
        return None
    ids, weights = (layer.samples.read(key)[:fitted] for key in ("ids", "weights"))
    return schedule(ids, weights, layer.targets["down"].stack.shape, layer.methods)


def finite_bands(matrix: Weight) -> Iterator[np.ndarray]:
    bands = range(tiles(matrix.shape[0]))
    for first in bands[::_READ_BANDS]:
        rows = matrix.floats(bands[first : first + _READ_BANDS])
        if not np.isfinite(rows).all():
            raise ValueError(f"{matrix.name} holds NaN or Inf")
        yield rows


def _check_probe(layer: CalibratedLayer) -> None:
    own, probe = next(finite_bands(layer.probed)), layer.samples.origin.probe
    own, probe = (rows[: min(len(own), len(probe))].astype(np.float64) for rows in (own, probe))
    is_alike = own.shape == probe.shape and (
        np.vdot(own, probe) > LEAST_LIKENESS * np.linalg.norm(own) * np.linalg.norm(probe)
        or (len(own) and np.array_equal(own, probe))
    )
    if not is_alike:
        raise foreign(layer.name, "their layer had other weights")


def _read_samples(layer: CalibratedLayer) -> tuple[np.ndarray, str]:
    """Return the rows that are not padding, and the checksum of all."""
    samples, peaks, content = layer.samples, [], ""
    counts, is_sound = np.ones(len(samples), bool), True
    if "ids" in samples.chunks:
        ids, weights = samples.read("ids"), samples.read("weights")
        content = checksum([ids, weights])
        counts, is_sound = is_routed(ids, weights), np.isfinite(weights[ids >= 0]).all()
        if ids.max(initial=0) >= (experts := samples.origin.shape[0]):
            raise foreign(layer.name, f"they name expert {ids.max()} of {experts}")

    def read_x() -> Iterator[np.ndarray]:
        for chunk in samples.chunks["x"]:
            yield (bits := chunk.read().view(np.uint16))
            # NumPy has no quick loops for bfloat16, but its magnitudes rise with their bits.
            peaks.append(np.bitwise_and(bits, 0x7FFF, out=bits).max(axis=1))

    content += checksum(read_x())
    peak = np.where(counts, np.concatenate(peaks), 0)
    if not is_sound or peak.max() >= 0x7F80:
        raise ValueError(f"the samples of {layer.name} hold NaN or Inf; record them again")
    return np.flatnonzero(peak), content


def _read_bias(layer: CalibratedLayer) -> np.ndarray | None:
    if not (present := [tensor for tensor in layer.biases if tensor]):
        return None
    shape, first = layer.first.stack.shape[:2], present[0]
    pieces = [t.read().astype(np.float32) if t else np.zeros(first.shape) for t in layer.biases]
    if {piece.shape for piece in pieces} != {first.shape} or np.size(pieces) != np.prod(shape):
        raise ValueError(f"{first.name} does not fit {shape[1]} channels of gate_up")
    if not np.isfinite(pieces).all():
        raise ValueError(f"the bias of {layer.first.name} holds NaN or Inf")
    return np.concatenate(pieces, axis=-1, dtype=np.float32).reshape(shape)
