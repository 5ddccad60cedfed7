"""Several peers compile each shape on first use: this lets them do it side by side."""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

MAX_WORKERS = 12  # each may hold 5 GB of the GPU's memory


def _on_the_gpu(run: Callable[[Any], None], job: Any) -> None:
    torch.set_default_device("cuda")
    run(job)
    torch.cuda.empty_cache()


def warm_caches(run: Callable[[Any], None], jobs: Iterable[Any], most: int = MAX_WORKERS) -> None:
    """Runs the jobs in other processes. The measurement will meet and report any failure."""
    workers, spawn = min(os.cpu_count() or 1, most), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, spawn) as pool:
        for job in jobs:
            pool.submit(_on_the_gpu, run, job)
