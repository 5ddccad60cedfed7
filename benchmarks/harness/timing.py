"""Times calls as a CUDA graph, so that the host's cost of launching them does not count.

An ordinary kernel runs before each call, as a norm or a router does in an engine, and its own time
is taken off. Without it a call's start would hide behind the end of the last one.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from paddle_qgemm.cli.measure import method

from .isolation import turn_of

MOST_CACHED_BYTES = 16e9
IDLE_CALLS = 64  # so many that launching their graph adds next to nothing to each

Run = Callable[[], Any]


def trim_memory() -> None:
    """Giving memory back and getting it again is slow, so it waits until there is much of it."""
    if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
        torch.cuda.empty_cache()


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(runs: Sequence[Run]) -> torch.cuda.CUDAGraph:
    """As torch.cuda.graph, but that gives all cached memory back each time."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capturing_stream()):
        graph.capture_begin()
        try:
            for run in runs:
                run()
        finally:
            graph.capture_end()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is enqueued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000


@functools.cache
def _scratch() -> torch.Tensor:
    return torch.ones(128)


def small_kernel() -> None:
    _scratch().mul_(1)


class Rotation:
    """A graph that goes round copies of one call, each with its own weights."""

    def __init__(self, copies: Sequence[Run], between: Run = small_kernel) -> None:
        self.between = between
        self._runs = list(copies) * method.laps_per_graph(len(copies))  # keeps the operands alive
        for run in between, *copies:
            run()
        self._graph = capture([step for run in self._runs for step in (between, run)])

    def us_per_call(self) -> float:
        """With the kernel between the calls."""
        return replay_us(self._graph) / len(self._runs)


def median_us(rotations: dict[str, Rotation], rounds: int = method.ROUNDS) -> dict[str, float]:
    """The contenders take turns, so that a drifting clock or temperature hits them all alike."""
    times: dict[str, list[float]] = {name: [] for name in rotations}
    betweens = {rotation.between for rotation in rotations.values()}
    idle = {between: Rotation([lambda: None] * IDLE_CALLS, between) for between in betweens}
    for _ in range(rounds):
        idle_us = {between: rotation.us_per_call() for between, rotation in idle.items()}
        for name, rotation in rotations.items():
            with turn_of(name):
                times[name].append(rotation.us_per_call() - idle_us[rotation.between])
    return {name: round(statistics.median(each), 2) for name, each in times.items()}
