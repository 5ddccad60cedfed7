"""Times Paddle calls by the host's clock, since not every Paddle device has timed events."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import paddle

from . import method

Call = Callable[[], object]

_BURST_US = 2000  # long enough for the noise of the host's clock to vanish
# The GPU's clock drops after some 40 ms of arithmetic. So many calls bring a long GEMM there,
# as the peers' turns do in benchmarks.gemms.
_WARM_CALLS = 500
_EAGER_CALLS = 32  # far fewer than fill the launch queue, so the host never waits


def on_gpu() -> bool:
    return paddle.get_device() != "cpu"


def _wait() -> None:
    if on_gpu():
        paddle.device.synchronize()


def _elapsed_us(call: Call, times: int, finish: Call = _wait) -> float:
    _wait()
    start = time.perf_counter()
    for _ in range(times):
        call()
    finish()
    return (time.perf_counter() - start) * 1e6


@contextlib.contextmanager
def _captured(calls: Sequence[Call]) -> Iterator[Call]:
    """Gives a function that replays the calls: from a CUDA graph, or on the CPU one by one."""

    def run_all() -> None:
        for call in calls:
            call()

    run_all()
    if not on_gpu():
        yield run_all
        return
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph()
    _wait()
    graph.capture_begin()
    try:
        run_all()
    finally:
        graph.capture_end()
    try:
        yield graph.replay
    finally:
        _wait()
        graph.reset()


def _replay_us(replay: Call) -> float:
    once = _elapsed_us(replay, 1)
    if not on_gpu():
        return once
    # The difference leaves out the delays of the first launch and of the last wait.
    more = math.ceil(_BURST_US / once)
    burst = _elapsed_us(replay, 1 + more)
    # On a GPU that others use too, one replay may have waited longer than the burst took.
    return (burst - once) / more if burst > once else burst / (1 + more)


def median_us(*contenders: Sequence[Call]) -> list[float]:
    """The time of one call of each contender, which is given as its copies. They take turns."""
    laps = method.laps_per_graph if on_gpu() else lambda copies: 1
    graphs = [list(copies) * laps(len(copies)) for copies in contenders]
    with contextlib.ExitStack() as stack:
        replays = [stack.enter_context(_captured(calls)) for calls in graphs]
        for replay, calls in zip(replays, graphs, strict=True):
            _elapsed_us(replay, _WARM_CALLS // len(calls) if on_gpu() else 0)
        rounds = [[_replay_us(replay) for replay in replays] for _ in range(method.ROUNDS)]
    return [
        statistics.median(times) / len(calls) for calls, *times in zip(graphs, *rounds, strict=True)
    ]


def host_us(call: Call) -> float:
    """How long an eager call holds the host, while the GPU works in the background."""
    times = [_elapsed_us(call, _EAGER_CALLS, finish=lambda: None) for _ in range(method.ROUNDS)]
    return statistics.median(times) / _EAGER_CALLS
