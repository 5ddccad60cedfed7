"""Forward substitution that rounds each unknown as it goes, which is annealing's inner loop.

A step is too little work for a launch, so a GPU gives each row of the weight a thread instead.
"""

from functools import cache
from typing import Any

import numpy as np

from ..formats.tiling import round_up
from .arrays import Array, library_of

_THREADS = 128
_SOURCE = """
__device__ float clip(float x, float low, float high) { return fminf(fmaxf(x, low), high); }

extern "C" __global__ void sweep(float* values, const float* earlier, int size, int n,
                                 float softness, float low, float high) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= n) return;
  values += size_t(blockIdx.y) * size * n + row;
  earlier += blockIdx.y * size * size;
  for (int j = 0; j < size; ++j) {
    float x = values[j * n];
    for (int i = 0; i < j; ++i) x -= earlier[j * size + i] * values[i * n];
    x = clip(x, low, high);
    const float below = floorf(x);
    values[j * n] =
        softness ? below + clip((x - below - (1 - softness) / 2) / softness, 0, 1) : rintf(x);
  }
}
"""


def sweep(wanted: Array, earlier: Array, softness: float, limits: tuple[int, int]) -> Array:
    """Return v, where v[j] is wanted[j] - earlier[j, :j] v[:j], clipped and softly rounded.

    `wanted` is [E, G, N] and `earlier` [E, G, G], both in float32.
    """
    xp, (members, size, n) = library_of(wanted), wanted.shape
    values = wanted.copy("C")
    if xp is np:
        for j in range(size):
            best = values[:, j] - (earlier[:, j : j + 1, :j] @ values[:, :j])[:, 0]
            values[:, j] = _round_softly(best.clip(*limits), softness)
    else:
        numbers = *map(np.int32, (size, n)), *map(np.float32, (softness, *limits))
        blocks = round_up(n, _THREADS) // _THREADS, members
        _kernel(xp)(blocks, (_THREADS,), (values, xp.ascontiguousarray(earlier), *numbers))
    return values


def _round_softly(x: np.ndarray, softness: float) -> np.ndarray:
    """A staircase whose risers lean over that much of a step."""
    if not softness:
        return np.rint(x)
    below = np.floor(x)
    return below + ((x - below - (1 - softness) / 2) / softness).clip(0, 1)


@cache
def _kernel(cupy: Any) -> Any:
    return cupy.RawKernel(_SOURCE, "sweep")
