"""The unit of work: a few hundred rows of one expert, read, quantized, cut and packed.

Every format packs each band of 128 rows on its own, so a weight's arrays are those of its slabs
joined end to end.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .. import formats
from ..formats import QuantizedWeight, e4m3, two_four
from ..formats.tiling import TILE, row_chunks, tiles
from ..sources.weight import Weight, as_floats
from ..storage.files import FileTensor
from ..storage.shards import Shard, overlap
from .targets import Target

SLAB_WEIGHTS = 1 << 20

Arrays = dict[str, np.ndarray]


class Run(NamedTuple):
    """Rows of one source matrix, and how many rows they fill with their zero padding."""

    matrix: Weight
    rows: range
    height: int
    is_repeat: bool = False  # an earlier cut has these rows too, and has counted them


class PackedSlab(NamedTuple):
    arrays: dict[int, Arrays]  # by cut
    squared_error: float
    squared_norm: float
    rounded_groups: int  # whose scales the format could not hold


@dataclass(frozen=True)
class Slab:
    format: str
    prune: str | None
    runs: list[Run]
    columns: dict[int, tuple[range, int]]  # by cut: its columns, and its width with padding
    is_exact: bool = False  # the weight only changes its layout, so it has no error to measure


def slabs_of(target: Target) -> Iterator[Slab]:
    """Cuts that differ only in their columns share slabs: a channel's scale needs its whole row."""
    sharing: dict[tuple[Shard, int], dict[int, tuple[range, int]]] = defaultdict(dict)
    for index, cut in enumerate(target.cuts):
        whole_rows = replace(cut.shard, columns=range(target.stack.shape[-1]))
        sharing[whole_rows, cut.shape[-2]][index] = cut.shard.columns, cut.shape[-1]
    matrices = target.solved.experts if target.solved else target.stack.experts
    format = formats.get(target.format)
    # The other formats must see the numbers, to check that they are 2:4 or to round their scales.
    takes_any = format.weight_only or (format.bits == 8 and not format.sparse)
    is_exact = target.action == "repack" and takes_any
    # Without floats a slab can be taller, and GPTQ's and AWQ's columns are read in longer runs.
    size = SLAB_WEIGHTS * (16 // format.bits if is_exact else 1)
    step = max(1, size // target.stack.shape[-1] // TILE) * TILE
    seen: set[tuple[range, range]] = set()
    for (shard, n), columns in sharing.items():
        repeats = {section for section in shard.rows if (shard.experts, section) in seen}
        seen |= {(shard.experts, section) for section in shard.rows}
        for expert in shard.experts:
            runs = list(_runs(matrices[expert], shard, n, repeats))
            for start in range(0, n, step):
                window = _window(runs, start, step)
                yield Slab(target.format, target.prune, window, columns, is_exact)


def _runs(matrices: tuple[Weight, ...], shard: Shard, n: int, repeats: set[range]) -> Iterator[Run]:
    height, padding = matrices[0].shape[0], shard.padding(n)
    for section in shard.rows:
        if not section:
            yield Run(matrices[0], range(0), padding)
        for index, matrix in enumerate(matrices):
            top = index * height
            if rows := overlap(range(section.start - top, section.stop - top), range(height)):
                yield Run(matrix, rows, len(rows) + padding, section in repeats)


def _window(runs: list[Run], start: int, size: int) -> list[Run]:
    window = []
    for run in runs:
        first, last = max(start, 0), min(start + size, run.height)
        if first < last:
            window.append(run._replace(rows=run.rows[first:last], height=last - first))
        start -= run.height
    return window


def convert_slab(slab: Slab) -> PackedSlab:
    parts, error, norm, rounded = [], 0.0, 0.0, 0
    for run in slab.runs:
        quantized, original = _quantize(run, slab)
        quantized, count = quantized.fit()  # on whole rows, so that the cuts agree
        if original is not None and not run.is_repeat:
            difference = quantized.dequantize()
            difference -= original
            error += _squared_norm(difference)
            norm += _squared_norm(original)
            rounded += count
        parts.append(quantized.pad(run.height, quantized.shape[1]))
    whole = QuantizedWeight.join(parts)
    arrays = {
        cut: whole.cut(columns=columns).pad(whole.shape[0], width).pack()
        for cut, (columns, width) in slab.columns.items()
    }
    return PackedSlab(arrays, error, norm, rounded)


def _quantize(run: Run, slab: Slab) -> tuple[QuantizedWeight, np.ndarray | None]:
    """Return the run's rows in the slab's format, and the source's as floats if they may differ."""
    matrix, rows, format = run.matrix, run.rows, formats.get(slab.format)
    if not rows:
        return QuantizedWeight.zero(format, (run.height, matrix.shape[1])), None
    source = matrix.read(range(rows.start // TILE, tiles(rows.stop)))
    wanted = range(rows.start % TILE, rows.start % TILE + len(rows))
    if slab.is_exact and isinstance(source, QuantizedWeight) and _is_surely_finite(source):
        return source.cut(wanted).to(format), None
    original = as_floats(source)[wanted.start : wanted.stop]
    _refuse(~np.isfinite(original), run, "holds NaN or Inf at {}")
    keep = _choose_two_of_four(original, run, slab.prune) if format.sparse else None

    if isinstance(source, np.ndarray) or not format.holds(source.format):
        options = {} if keep is None else {"mask": keep}
        # A format may suit its scales to the source's own dtype.
        is_float16 = isinstance(source, np.ndarray) and source.dtype == np.float16
        floats = original.astype(np.float16) if is_float16 else original
        return QuantizedWeight.quantize(format, floats, **options), original
    same = source.cut(wanted).to(format)
    if keep is not None:
        same = replace(same, values=(same.values.view(np.uint8) * keep).view(same.values.dtype))
    return same, original


def _is_surely_finite(weight: QuantizedWeight) -> bool:
    """Integers and FP4 have no NaN, and that of FP8 has every bit set but perhaps its sign."""
    if weight.values.dtype == e4m3.DTYPE and (weight.values.view(np.uint8) & 0x7F).max() == 0x7F:
        return False
    factors = weight.scales, weight.global_scales
    return all(np.abs(scales).max() < 1e15 for scales in factors if scales is not None)


def _choose_two_of_four(weight: np.ndarray, run: Run, prune: str | None) -> np.ndarray:
    if prune:
        return two_four.magnitude_mask(weight)
    keep = weight != 0
    crowded = two_four.is_crowded(two_four.patterns(keep)).repeat(4, axis=1)
    _refuse(
        crowded,
        run,
        "is not 2:4 sparse at {}; pruning costs quality, so ask for it with --prune magnitude "
        "or --prune calibrated",
    )
    return keep


def _refuse(faults: np.ndarray, run: Run, complaint: str) -> None:
    if faults.any():
        row, column = np.unravel_index(faults.argmax(), faults.shape)
        place = f"output channel {run.rows[row]}, input channel {column}"
        raise ValueError(f"{run.matrix.name} {complaint.format(place)}")


def _squared_norm(x: np.ndarray) -> float:
    return float(np.einsum("nk,nk->", x, x, dtype=np.float64))


def read_copy(tensor: FileTensor) -> np.ndarray:
    array = tensor.read()
    # Buffers, such as attention masks, may hold infinities on purpose.
    if tensor.name.endswith((".weight", ".bias")) and array.size:
        matrix = np.atleast_2d(array)
        with np.errstate(invalid="ignore"):
            if not all(np.isfinite(matrix[rows]).all() for rows in row_chunks(matrix.shape)):
                raise ValueError(f"{tensor.name} holds NaN or Inf")
    return array
