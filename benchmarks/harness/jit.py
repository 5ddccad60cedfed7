"""DeepGEMM and Humming compile each shape on first use: this lets them do it side by side."""

import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os

import torch

from .cases import Case
from .peers import PEERS
from .problem import Problem

COMPILING = [peer for peer in PEERS if peer.name.startswith(("deepgemm", "humming"))]
MAX_WORKERS = 12  # each may hold 5 GB of the GPU's memory


def compile_cases(cases: list[Case]) -> None:
    torch.set_default_device("cuda")
    for case in cases:
        problem = Problem(case)
        for peer in COMPILING:
            if peer.enters(case):
                with contextlib.suppress(Exception):  # the measurement will meet and report it
                    peer.build(problem).run()
        del problem
        torch.cuda.empty_cache()


def warm_caches(cases: list[Case]) -> None:
    workers, spawn = min(os.cpu_count() or 1, MAX_WORKERS), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, spawn) as pool:
        for _, same_shape in itertools.groupby(cases, lambda case: (case.family, case.shape)):
            pool.submit(compile_cases, list(same_shape))
