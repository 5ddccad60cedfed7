"""The same results however a call is run: again, in a graph, on other streams, from threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import attrgetter

import numpy as np
import paddle
import pytest

import paddle_qgemm as pq
from paddle_qgemm.compat import sglang
from support import large, reference
from support.accuracy import assert_same_bits
from support.calls import Call, arrays
from support.numbers import BF16, FP8, FP32, bits
from support.problems import (
    FAMILIES,
    FORMATS,
    FP8_FORMATS,
    GROUPED,
    GROUPINGS,
    KINDS_OF_FORMAT,
    WITH_ZERO_POINTS,
    Case,
    draw,
)
from support.tensors import captured, download, overwrite, upload

every_format = pytest.mark.parametrize("format", FORMATS)
every_kind = pytest.mark.parametrize("format", KINDS_OF_FORMAT)
every_grouping = pytest.mark.parametrize("grouping", GROUPINGS)


@every_format
@pytest.mark.parametrize(
    "case",
    [
        Case("", sizes=(16,), n=512, k=7168),
        Case("", "offsets", (130, 3, 60), n=264, k=1024),
        Case("", "masked", (4, 16, 0), n=128, k=2048),
        Case("", "expert_index", (20, 1, 9), n=128, k=2048),
    ],
    ids=lambda case: case.grouping,
)
def test_repeated_calls_are_identical(rng, device, format, case):
    repeats = 10 if device == "cpu" else 1000
    problem = draw(rng, replace(case, format=format, exact=False))
    call = Call(problem)
    outs = large.blank((repeats, *call.out_shape), BF16)
    for out in [outs._slice(i, i + 1).reshape(call.out_shape) for i in range(repeats)]:
        call(out=out)
    outs = download(outs)
    problem.check(outs[0])
    assert_same_bits(outs, np.broadcast_to(outs[0], outs.shape))


@pytest.mark.parametrize("family", FAMILIES, ids=attrgetter("family"))
@pytest.mark.parametrize(("n", "k"), [(128, 4096), (392, 528)])
def test_a_row_does_not_depend_on_its_batch(rng, family, n, k):
    base = replace(
        family.with_row_scales(), sizes=(1,), n=n, k=k, batch_invariant=True, exact=False
    )
    alone = draw(rng, replace(base, bias="shared"))
    call = Call(alone)
    expected = call.result()
    alone.check(expected)
    batches = [("dense", (rows,)) for rows in (32, 33, 129, 4096)]
    for grouping, sizes in batches + [(g, sizes) for g in GROUPED for sizes in [(2, 1), (9, 300)]]:
        problem = draw(rng, replace(base, grouping=grouping, sizes=sizes))
        problem.w.fill_experts(alone.w)
        problem.bias = alone.bias
        used = np.flatnonzero(problem.expert_of_row >= 0)
        rows = used[[0, len(used) // 2, -1]]
        problem.a.values[0, rows], problem.a.scales[0, rows] = alone.a.values[0], alone.a.scales[0]
        out = Call(problem).result().reshape(-1, n)
        assert_same_bits(out[rows], expected.repeat(3, axis=0), problem.case)


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("grouping", GROUPED)
@pytest.mark.parametrize("k", [272, 4096])
def test_a_graph_replays_with_new_counts(rng, format, grouping, k):
    case = Case(format, grouping, (2, 2, 2, 2), k=k, spare=200 if grouping == "masked" else 100)
    problem = draw(rng, case)
    call = Call(problem)
    out, blank = call.blank(), download(call.blank())
    (groups,) = (tensor for name, tensor in call.inputs.items() if not name.startswith("x"))
    call(out=out)
    with captured(lambda: call(out=out)) as (replay, _):
        for sizes in [(2, 2, 2, 2), (0, 0, 0, 0), (0, 5, 3, 0), (1, 0, 0, 100), (30, 40, 1, 33)]:
            changed = problem.regrouped(sizes)
            overwrite(groups, changed.groups)
            overwrite(out, blank)
            replay()
            changed.check(download(out))


@pytest.mark.gpu
@every_kind
@every_grouping
def test_a_larger_eager_call_does_not_disturb_a_graph(rng, format, grouping):
    small = draw(rng, Case(format, grouping, (3, 5), k=2048, spare=0))
    big = draw(rng, Case(format, grouping, (4096, 4096), n=16, k=256, spare=0))
    call = Call(small)
    out = call.blank()
    with captured(lambda: call(out=out)) as (replay, _):
        big.check(Call(big).result())
        changed = small.regrouped((8,) if grouping == "dense" else (1, 4))
        for name, array in arrays(changed).items():
            overwrite(call.inputs[name], array)
        replay()
        changed.check(download(out))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FP8_FORMATS)
@pytest.mark.parametrize("granularity", ["usual", "tensor"])
def test_a_graph_of_quantizer_and_gemm_equals_eager(rng, format, granularity):
    case = Case(format, "masked", (30, 30, 30), k=300, spare=0)
    granularity = case.x_scale_kind if granularity == "usual" or format == "block_fp8" else "tensor"
    call = Call(draw(rng, case))
    x, counts = upload(np.zeros(case.shape(300), BF16)), call.inputs["counts"]

    def layer():
        xq, xs = pq.quantize(x, granularity, counts=counts)
        return call(x=xq, x_scale=xs)

    with captured(layer) as (replay, out):
        for sizes in np.array([(30, 0, 7), (1, 30, 29)]):
            overwrite(x, rng.standard_normal(x.shape))
            overwrite(counts, sizes)
            replay()
            used = np.arange(30) < sizes[:, None]
            assert_same_bits(download(out)[used], download(layer())[used])


class Rewriter:
    """Holds a call's inputs at the end of one buffer, which a single kernel fills with new ones.

    With a static scale of 1, the quantizer writes any bytes but FP8's NaNs. One block works through
    one long row, so it reaches the inputs well after the GEMM has been allowed to start.
    """

    FILLER = 1 << 18

    def __init__(self, calls):
        parts = [{**call.inputs, **call.weight.tensors} for call in calls]
        self.sources = [self._source(tensors.values()) for tensors in parts]
        self.buffer = large.empty(self.sources[0].shape, FP8)
        self.one = upload(np.ones(1, FP32))
        views, start = {}, self.FILLER
        for name, tensor in parts[0].items():
            size = download(tensor).nbytes
            whole = self.buffer.reshape([-1]).view(tensor.dtype)  # Paddle misplaces a slice's view
            first = start // tensor.element_size()
            views[name] = whole._slice(first, first + int(tensor.size)).reshape(tensor.shape)
            start += size + -size % 1024
        weight = calls[0].weight
        tensors = {name: views.pop(name) for name in weight.tensors}
        self.inputs = {"weight": pq.PackedWeight(weight.format, weight.shape, tensors), **views}

    def _source(self, tensors):
        pieces = [download(tensor).ravel().view(np.uint8) for tensor in tensors]
        raw = np.concatenate([np.pad(piece, (0, -len(piece) % 1024)) for piece in pieces])
        assert (raw & 0x7F != 0x7F).all()
        values = np.pad(bits(raw.view(FP8).astype(BF16)), (self.FILLER, 0)).view(BF16)
        return upload(values[None])

    def write(self, version):
        sglang.sgl_per_tensor_quant_fp8(self.sources[version], self.buffer, self.one, True)


@every_format
@every_grouping
@pytest.mark.parametrize("how", ["eager", pytest.param("graph", marks=pytest.mark.gpu)])
def test_what_the_kernel_before_wrote_is_used(rng, format, grouping, how):
    problems, k = [], 512 if format == "w8a16" else 1024  # all must fit in one row of the quantizer
    for sizes in [(40, 3, 17), (3, 17, 40)]:
        problem = draw(rng, Case(format, grouping, sizes, k=k, spare=0, bias="expert"))
        if format == "w4a8":
            problem.w.values.clip(-7, 7, out=problem.w.values)  # -8 may make a NaN's byte
        if format in WITH_ZERO_POINTS:  # and so may odd values
            problem.w.values &= ~1
            problem.w.zeros &= ~1
        if format in ("mxfp4", "nvfp4"):  # and sixes
            problem.w.values[...] = problem.w.values.astype(np.float32).clip(-4, 4)
        problems.append(problem)
    calls = [Call(problem) for problem in problems]
    rewriter = Rewriter(calls)
    outs = [calls[0].blank() for _ in range(4)]

    def alternate():
        for turn, out in enumerate(outs):
            rewriter.write(turn % 2)
            calls[0](**rewriter.inputs, out=out)

    if how == "eager":
        alternate()
    else:  # only here do the launches follow each other closely enough to overlap
        with captured(alternate) as (replay, _):
            replay()
    for turn, out in enumerate(outs):
        problems[turn % 2].check(download(out))


@pytest.mark.gpu
@every_kind
@every_grouping
def test_work_goes_to_the_current_stream(rng, format, grouping):
    """A capture on a side stream records the call, so nothing is written before the replay."""
    problem = draw(rng, Case(format, grouping))
    call = Call(problem)
    eager, replayed = call.blank(), call.blank()
    paddle.device.synchronize()
    with paddle.device.stream_guard(paddle.device.Stream()):
        call(out=eager)
        with captured(lambda: call(out=replayed)) as (replay, _):
            assert_same_bits(download(replayed), download(call.blank()), "before the replay")
            replay()
    problem.check(download(eager))
    problem.check(download(replayed))


@pytest.mark.gpu
@every_kind
@every_grouping
def test_two_streams_at_once(rng, format, grouping):
    problems = [draw(rng, Case(format, grouping, sizes, k=8192)) for sizes in [(3, 9), (20, 1)]]
    lanes = [(paddle.device.Stream(), Call(problem)) for problem in problems]
    outs = [[call.blank() for _ in range(20)] for _, call in lanes]
    paddle.device.synchronize()
    for turn in zip(*outs, strict=True):
        for (stream, call), out in zip(lanes, turn, strict=True):
            with paddle.device.stream_guard(stream):
                call(out=out)
    paddle.device.synchronize()
    for problem, (first, *others) in zip(problems, outs, strict=True):
        problem.check(download(first))
        for out in others:
            assert_same_bits(download(out), download(first))


def test_calls_from_several_threads(rng):
    cases = [Case(format, grouping) for format in FORMATS for grouping in GROUPINGS]
    problems = [draw(rng, case) for case in cases]
    calls = [Call(problem) for problem in problems]
    outs = [call.blank() for call in calls]
    x = rng.standard_normal((len(cases), 50, 300), FP32)

    def work(call, out, x):
        for _ in range(20):
            call(out=out)
            quantized = pq.quantize(x, "tensor")
        return quantized

    with ThreadPoolExecutor(8) as pool:
        quantized = list(pool.map(work, calls, outs, [upload(part) for part in x]))
    for problem, out, part, (codes, scale) in zip(problems, outs, x, quantized, strict=True):
        problem.check(download(out))
        expected = reference.quantize(part, "tensor")
        assert_same_bits(download(codes)[:, :300], expected[0])
        assert_same_bits(download(scale), expected[1])


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("tensors_on_gpu", [False, True])
def test_a_call_runs_where_its_tensors_are(rng, device, format, tensors_on_gpu):
    problem = draw(rng, Case(format, "offsets"))
    home, current = (device, "cpu") if tensors_on_gpu else ("cpu", device)
    try:
        paddle.set_device(home)
        call = Call(problem)
        out = call.blank()
        paddle.set_device(current)
        call(out=out)
        assert call().place.is_cpu_place() != tensors_on_gpu
        with pytest.raises(ValueError, match="offsets"):
            call(offsets=upload(problem.groups))
    finally:
        paddle.set_device(device)
    problem.check(download(out))
