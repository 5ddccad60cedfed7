"""Where a block's time goes, kernel by kernel, inside a CUDA graph."""

import re
from statistics import fmean

import torch
from torch.profiler import ProfilerActivity, profile

from ..timing import Rotation
from .problem import CALLS

REPLAYS = 4  # two for each time; the profiler may miss the first kernels


def short_name(signature: str) -> str:
    """A kernel's name, without its namespaces, template arguments and parameters."""
    found = re.search(r"(\w+)[<(]", signature.replace("(anonymous namespace)", ""))
    return found[1] if found else signature


def end_to_end_us(rotation: Rotation) -> list[tuple[str, float]]:
    """For each launch of a call, the µs from the end of the one before to its own end.

    A kernel starts while the one before it runs, so its own duration would count that time twice.
    The first launch is the ordinary kernel between calls.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(REPLAYS // 2):
            rotation.us_per_call()
    on_gpu = (e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    kernels = sorted(on_gpu, key=lambda event: event.time_range.start)
    launches = round(len(kernels) / (REPLAYS * CALLS))
    if launches == 0:
        raise RuntimeError("PyTorch's profiler saw no kernels")
    # The last replay, less its first call, which follows the gap between two replays.
    kernels = kernels[-(CALLS - 1) * launches - 1 :]
    ends = [kernel.time_range.end for kernel in kernels]
    return [
        (
            short_name(kernels[first].name),
            round(fmean(ends[i] - ends[i - 1] for i in range(first, len(ends), launches)), 1),
        )
        for first in range(1, launches + 1)
    ]
