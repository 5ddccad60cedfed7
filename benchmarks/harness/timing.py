"""Times calls as a CUDA graph, so that the host's cost of launching them does not count."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from paddle_qgemm.cli.measure import method


def capture(runs: Sequence[Callable[[], Any]]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for run in runs:
            run()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is enqueued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000


class Rotation:
    """A graph that goes round copies of one call, each with its own weights."""

    def __init__(self, copies: Sequence[Callable[[], Any]]) -> None:
        self._runs = list(copies) * method.laps_per_graph(len(copies))  # keeps the operands alive
        for run in self._runs:
            run()
        self._graph = capture(self._runs)

    def us_per_call(self) -> float:
        return replay_us(self._graph) / len(self._runs)


def median_us(rotations: dict[str, Rotation], rounds: int = method.ROUNDS) -> dict[str, float]:
    """The contenders take turns, so that a drifting clock or temperature hits them all alike."""
    times = [{name: each.us_per_call() for name, each in rotations.items()} for _ in range(rounds)]
    return {name: round(statistics.median(t[name] for t in times), 2) for name in rotations}
