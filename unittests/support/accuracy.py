"""Compares an output with its reference, and says where they differ."""

from dataclasses import dataclass

import numpy as np

from .numbers import BLOCK, bits

# What outputs hold before a call: a NaN in bfloat16 and float16 that no arithmetic produces.
BLANK = 0xFFFF


@dataclass(frozen=True)
class Bound:
    """|error| <= |reference| / 128 + c * rms for each element; `norm` bounds the relative norm."""

    c: float
    norm: float


PROMOTED = Bound(c=0.002, norm=0.002)
TENSOR_CORE = Bound(c=0.06, norm=0.004)
# The GPU rounds (value - zero point) * scale to 16 bits, which costs as much as the output does.
ROUNDED_WEIGHTS = Bound(c=0.02, norm=0.003)
EXACT = None

# One rounding to bfloat16 may cost 0.0039, so the bound on the norm speaks of an average.
_FEWEST_FOR_NORM = 500
# A sampled comparison decodes about this many values of each operand, or what its tiles need.
_SAMPLED_VALUES = 1 << 18
_SMALLEST_TOKEN_TILE = 16


def bound_for(format, promote=True):
    """A sparse sum leaves the tensor core only every 1,024 of K."""
    if format.startswith(("w4a16", "w8a16")):
        return ROUNDED_WEIGHTS
    in_tensor_core = format == "sparse_fp8" or (not promote and format in ("fp8", "mxfp4"))
    return TENSOR_CORE if in_tensor_core else PROMOTED


def ranges(indices, most=12):
    """[0, 1, 2, 7] -> "0-2, 7"."""
    indices = np.unique(indices)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:most])
    return text + (f" ... {indices[-1]}" if len(runs) > most else "")


def _locate(wrong, actual, expected, rows=None, columns=None):
    where = np.nonzero(wrong)
    first = [f"{actual[at]} for {expected[at]}" for at in zip(*(w[:6] for w in where), strict=True)]
    if rows is not None:
        where = rows[where[0]], columns[where[1]]
    return (
        f"{wrong.sum()} of {wrong.size} values are wrong, at "
        + " x ".join(f"[{ranges(axis)}]" for axis in where)
        + f"; first at {[int(axis[0]) for axis in where]}: got {', '.join(first)}"
    )


def assert_same_bits(actual, expected, label=""):
    __tracebackhide__ = True
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    wrong = bits(actual) != bits(expected)
    if wrong.any():
        raise AssertionError(f"{label}: {_locate(wrong, actual, expected)}")


def assert_close(actual, reference, bound, label="", rows=None, columns=None):
    """`rows` and `columns` name a sample's positions in the whole output."""
    __tracebackhide__ = True
    dtype, actual = actual.dtype, actual.astype(np.float64)
    if bound is EXACT:
        reference = reference.astype(np.float32).astype(dtype).astype(np.float64)
        wrong = actual != reference
        if wrong.any():
            raise AssertionError(f"{label}: {_locate(wrong, actual, reference, rows, columns)}")
        return

    squares = np.square(reference)
    rms = np.sqrt(squares.mean())
    error = np.abs(actual - reference)
    excess = error - np.abs(reference) / 128
    wrong = ~(excess <= bound.c * rms)
    if wrong.any():
        where = _locate(wrong, actual, reference, rows, columns)
        raise AssertionError(f"{label}: c is {excess.max() / rms:.3g}, over {bound.c}; {where}")
    # Uneven scales let a few elements carry the norm: count those that matter.
    if squares.sum() ** 2 > _FEWEST_FOR_NORM * np.square(squares).sum():
        norm = np.linalg.norm(error) / np.linalg.norm(reference)
        assert norm <= bound.norm, f"{label}: relative norm {norm:.3g}, over {bound.norm}"


def _one_in_each(rng, indices, step):
    """The first, the last, and one at random of every `step` indices."""
    if step == 1:
        return indices
    starts = np.arange(0, len(indices), step)
    picks = (starts + rng.integers(0, step, len(starts))).clip(max=len(indices) - 1)
    return indices[np.unique([0, *picks, len(indices) - 1])]


def _sample(rng, product):
    """Rows and columns that touch every tile of every group."""
    _, n, k = product.w.values.shape
    used = np.flatnonzero(product.expert_of_row >= 0)
    groups = np.split(used, np.flatnonzero(np.diff(product.expert_of_row[used])) + 1)

    def step(values, tile):
        return min(1 << (values // _SAMPLED_VALUES).bit_length(), tile)

    row_step = step(len(used) * k, _SMALLEST_TOKEN_TILE)
    rows = np.concatenate([_one_in_each(rng, group, row_step) for group in groups])
    return rows, _one_in_each(rng, np.arange(n), step(len(groups) * n * k, BLOCK))


def assert_product(chunks, product, bound, label="", *, sample_with=None):
    """Checks an output [rows, N] that started BLANK, given as (first row, array) chunks.

    Every element of a used row must be written and none of the others. The values are all compared,
    or a sample drawn with the generator `sample_with`.
    """
    __tracebackhide__ = True
    used = product.expert_of_row >= 0
    n = product.w.values.shape[1]
    rows, columns = np.flatnonzero(used), np.arange(n)
    if sample_with and len(rows):
        rows, columns = _sample(sample_with, product)

    picked = []
    for first, chunk in chunks:
        raw, in_use = bits(chunk), used[first : first + len(chunk)]
        if (raw.max(axis=1) == BLANK)[in_use].any():
            r, c = np.nonzero((raw == BLANK) & in_use[:, None])
            raise AssertionError(f"{label}: unwritten: [{ranges(first + r)}] x [{ranges(c)}]")
        if not in_use.all() and (raw.min(axis=1) != BLANK)[~in_use].any():
            r, c = np.nonzero((raw != BLANK) & ~in_use[:, None])
            raise AssertionError(f"{label}: stray stores: [{ranges(first + r)}] x [{ranges(c)}]")
        here = rows[(rows >= first) & (rows < first + len(chunk))] - first
        picked.append(raw[np.ix_(here, columns)].view(chunk.dtype))
    if len(rows):
        reference = product.evaluate(rows, columns)
        assert_close(np.concatenate(picked), reference, bound, label, rows, columns)
