"""How many cores the solvers' matrix products use."""

import os
from contextlib import AbstractContextManager, nullcontext


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_cores(workers: int = 1) -> AbstractContextManager:
    """Give this worker's BLAS its share, unless the user has chosen a number of threads.

    OMP_NUM_THREADS=1 is no such choice: importing Paddle sets it, for child processes too.
    """
    is_chosen = os.environ.keys() & {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}
    if is_chosen or os.environ.get("OMP_NUM_THREADS", "1") != "1":
        return nullcontext()
    from threadpoolctl import threadpool_limits  # here, so that only calibration needs it

    return threadpool_limits(max(1, usable_cores() // workers), "blas")
