"""Finds small problems for every compiled kernel, by asking the library what it would choose."""

import ctypes
import functools
import itertools

from . import c_interface
from .problems import FORMATS, SGLANG, Case

H100_MULTIPROCESSORS = 132
LONGER_THAN_ANY_RING = 17 * 128

# Each has kernels of its own: (format, promote).
FAMILIES = [*((format, False) for format in (*FORMATS, SGLANG)), ("fp8", True)]


@functools.cache
def names():
    name_of = c_interface.library().qgemm_variant_name
    name_of.restype = ctypes.c_char_p
    return [name.decode() for name in itertools.takewhile(bool, map(name_of, itertools.count()))]


def choice(case):
    """The kernel's name, and the number of ways it splits K."""
    args, splits = c_interface.matmul_args(case), ctypes.c_int32()
    index = c_interface.library().qgemm_choose_variant(
        ctypes.byref(args), H100_MULTIPROCESSORS, ctypes.byref(splits)
    )
    assert index >= 0, f"no kernel for {case}"
    return names()[index], splits.value


def _cost(case):
    """Roughly the time that drawing, packing and checking take."""
    rows = sum(case.sizes)
    return (
        case.experts * case.n * case.k + 4 * rows * (case.n + case.k) + rows * case.n * case.k / 200
    )


def _candidates(format, promote):
    """Ragged in every direction that the format allows."""
    is_sglang = format == SGLANG
    for experts, rows, n_tiles, k_blocks, batch_invariant in itertools.product(
        (1, 2, 5, 11, 33),
        (1, 17, 45, 61, 90, 123, 155, 187, 250, 380, 760),
        (1, 2, 4, 8, 12, 24, 44),
        (2, 4, 8, 18, 32, 64, 128),
        (False,) if is_sglang else (False, True),
    ):
        yield Case(
            format,
            "offsets",
            (rows,) * experts,
            n=128 * n_tiles - 8,
            k=128 * k_blocks - (0 if is_sglang else 24),
            spare=0,
            bias=None if is_sglang else "expert",
            promote=promote,
            batch_invariant=batch_invariant,
        )


@functools.cache
def cheapest_cases(format, promote, least_k=1):
    """{(kernel, splits): case}, cheapest first."""
    found = {}
    for case in sorted(_candidates(format, promote), key=_cost):
        if case.k >= least_k:
            found.setdefault(choice(case), case)
    return found


@functools.cache
def ragged_cases(format, promote):
    """{kernel: case}, with groups of every tile height, since each has a main loop of its own."""
    found = {}
    sizes = (*range(9, 266, 16), 3500)  # the last one leaves room for large hints
    for k, n_tiles, hint in itertools.product(
        (384, 2048), (1, 2, 4, 7, 12, 15, 22, 31), (None, 256, 160, 128, 96, 72, 48, 32, 16)
    ):
        n = 128 * n_tiles - 8
        case = Case(format, "offsets", sizes, n, k, promote=promote, expected_rows=hint)
        found.setdefault(choice(case)[0], case)
    return found
