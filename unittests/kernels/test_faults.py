"""Faults that users of other libraries have met, each in every format and grouping it concerns."""

from dataclasses import replace

import numpy as np
import pytest

import paddle_qgemm as pq
from support import accuracy, large, reference
from support.accuracy import assert_same_bits
from support.calls import Call, arrays, run_and_check, run_from_floats
from support.numbers import BF16, FP8, FP16, FP32, bits
from support.problems import (
    FORMATS,
    GROUPED,
    GROUPINGS,
    KINDS_OF_FORMAT,
    WEIGHT_ONLY,
    X_SCALES,
    Case,
    draw,
)
from support.tensors import download, left_part, numpy_dtype, refusable, shifted, upload

every_format = pytest.mark.parametrize("format", FORMATS)
every_kind = pytest.mark.parametrize("format", KINDS_OF_FORMAT)
every_grouping = pytest.mark.parametrize("grouping", GROUPINGS)
grouped = pytest.mark.parametrize("grouping", GROUPED)


@every_format
@every_grouping
@pytest.mark.parametrize("tiny", [0, 1e-38])
def test_zeros_give_the_bias_and_never_nan(rng, format, grouping, tiny):
    case = Case(format, grouping, bias="expert", exact=False)
    problem = draw(rng, case)
    x = rng.standard_normal((case.rows, case.k), FP32)
    x[::2] = x[1::4, 128:256] = tiny
    weight = problem.w.values.astype(FP32)
    weight[:, 5] = weight[:, :128, :128] = weight[1:][-1:] = tiny
    weight *= (kept := problem.w.values != 0)
    for x_scale in X_SCALES[format][: 1 if format in WEIGHT_ONLY else 2]:
        problem.case = replace(case, x_scale=x_scale)
        run_from_floats(problem, x, weight)
        for operands in [(np.full_like(x, tiny), weight), (x, kept * np.float32(tiny))]:
            out = run_from_floats(problem, *operands).reshape(-1, case.n)
            used = problem.expert_of_row >= 0
            bias = problem.bias.reshape(-1, case.n)[problem.expert_of_row[used]]
            assert_same_bits(out[used], bias.astype(BF16), x_scale)


@every_format
@every_grouping
def test_no_float16_intermediate_overflows(rng, format, grouping):
    # A sum of one sign is exact in the tensor core only if its terms are powers of two.
    a, w, total = {
        "sparse_fp8": (256, [16, 0], 1 << 20),
        "fp8": (256, 8, 1 << 20),
        "mxfp4": (256, 4, 1 << 19),
        "nvfp4": (448, 6, 1_376_256),
    }.get(format, (448, 7, 1_605_632))
    problem = draw(rng, Case(format, grouping, k=512, x_dtype=FP16))
    problem.a.fill(a)
    problem.w.fill(np.resize(w, 512))
    out = run_and_check(problem).reshape(problem.case.rows, -1)
    assert (out[problem.expert_of_row >= 0].astype(FP32) == total).all()

    problem.case = replace(problem.case, dtype=FP16)
    problem.w.free_scales[...] = 2**-10
    run_and_check(problem)


@every_format
@grouped
@pytest.mark.parametrize("sizes", [(3, 0, 9, 1), (150, 0, 70, 201)], ids=["decode", "prefill"])
def test_padding_does_not_leak_in(rng, format, grouping, sizes):
    problem = draw(rng, Case(format, grouping, sizes, k=1040, exact=False).with_row_scales())
    clean = run_and_check(problem).reshape(problem.case.rows, -1)

    unused = problem.expert_of_row < 0
    problem.a.values.view(np.uint8)[0, unused] = 0xFF
    problem.a.scales.view(np.uint8)[0, unused] = 0xFF
    assert_same_bits(Call(problem).result().reshape(clean.shape), clean)

    poisoned = problem.expert_of_row == 2
    problem.w.free_scales[1:3] = np.nan
    problem.a.values.view(np.uint8)[0, poisoned] = 0xFF
    out = Call(problem).result().reshape(clean.shape)
    assert_same_bits(out[~poisoned], clean[~poisoned])
    assert np.isnan(out[poisoned].astype(FP32)).all()


@every_format
@every_grouping
def test_bytes_past_k_do_not_leak_in(rng, format, grouping):
    problem = draw(rng, Case(format, grouping, k=261))
    dtype = problem.a.values.dtype
    padded = np.full(problem.case.shape(272 * dtype.itemsize), 0xFF, np.uint8).view(dtype)
    padded[..., :261] = arrays(problem)["x"]
    run_and_check(problem, x=upload(padded))


@every_format
@grouped
@pytest.mark.parametrize("capacity", [8, 16, 32])
def test_stores_do_not_leak_out(rng, format, grouping, capacity):
    sizes = (capacity - 1, 0, 1, capacity, capacity // 2 + 1)
    for n in (8, 100, 128, 200):
        run_and_check(draw(rng, Case(format, grouping, sizes, n, spare=int(grouping != "masked"))))


@every_format
@every_grouping
@pytest.mark.parametrize(
    ("sizes", "spare"),
    [((0, 0, 0), 0), ((0, 0, 0), 5), ((0, 7, 40, 0), 0), ((0, 300, 0), 0)],
    ids=["no_rows", "all_counts_zero", "ends_empty", "all_in_one"],
)
def test_empty_work(rng, format, grouping, sizes, spare):
    problem = draw(rng, Case(format, grouping, sizes, spare=spare, bias="shared"))
    assert Call(problem)().shape == list(problem.case.shape(problem.case.n))
    run_and_check(problem)
    run_and_check(draw(rng, Case(format, grouping)))


@every_format
@pytest.mark.parametrize(
    ("axis", "shape"), [("E", (0, 8, 16)), ("N", (2, 0, 16)), ("K", (2, 8, 0))]
)
def test_an_empty_weight_is_an_error(rng, format, axis, shape):
    with pytest.raises(ValueError, match=f"weight.*{axis}"):
        pq.pack_weight(np.zeros(shape, FP32), format)
    run_and_check(draw(rng, Case(format)))


@every_kind
@grouped
def test_many_tiny_groups(rng, format, grouping):
    sizes = np.bincount(rng.integers(0, 160, 256), minlength=160)
    case = Case(format, grouping, tuple(sizes.tolist()), n=384, k=5120, spare=0)
    # Seven experts over and over: packing 160 would take most of this file's time.
    few = draw(rng, replace(case, sizes=(1,) * 7))
    tensors = {
        name: large.repeated(part.reshape([-1]), [160, *part.shape[1:]])
        for name, part in Call(few).weight.tensors.items()
    }
    problem = draw(rng, replace(case, n=1))
    problem.case = case
    call = Call(problem, weight=pq.PackedWeight(format, (160, 384, 5120), tensors))
    out = call.result().reshape(-1, 384)
    experts = np.where(problem.expert_of_row < 0, -1, problem.expert_of_row % 7)
    accuracy.assert_product([(0, out)], reference.Product(problem.a, few.w, experts), problem.bound)


@every_kind
@pytest.mark.parametrize("experts", [80, 320])
def test_weights_past_32_bit_offsets(rng, format, experts):
    """Only the last expert has rows, and only its part of the weight is ever written."""
    if experts > 80 and format in ("fp8", "block_fp8", "w8a16"):
        experts //= 2  # just past 4 GiB, like the formats of half a byte
    last = draw(rng, Case(format, "offsets", (21,), n=4096, k=7168, spare=0).with_row_scales())
    call = Call(last)
    tensors = {}
    for name, part in call.weight.tensors.items():
        tensors[name] = large.empty([experts, *part.shape[1:]], numpy_dtype(part))
        tensors[name]._slice(experts - 1, experts).copy_(part, True)
    call.weight = pq.PackedWeight(format, (experts, 4096, 7168), tensors)
    x, x_scale = call.inputs["x"], call.inputs["x_scale"]

    def at_the_end(rows):
        return upload(np.pad(download(rows)[None], [(experts - 1, 0), (0, 0), (0, 0)]))

    counts = np.array([0] * (experts - 1) + [21], np.int32)
    by_offsets = call.result(offsets=upload(np.array([0, *counts], np.int32)))
    accuracy.assert_product([(0, by_offsets)], last, last.bound, sample_with=rng)
    by_index = call.result(offsets=None, expert_index=upload(np.full(21, experts - 1, np.int32)))
    assert_same_bits(by_index, by_offsets, "expert_index")
    masked = call(x=at_the_end(x), x_scale=at_the_end(x_scale), offsets=None, counts=upload(counts))
    assert_same_bits(download(masked._slice(experts - 1, experts))[0], by_offsets, "masked")
    del call, tensors
    large.release_memory()


@every_kind
@pytest.mark.parametrize(("n", "k"), [(2048, 16), (16, 4096)], ids=["output", "activations"])
def test_rows_past_32_bit_offsets(rng, format, n, k):
    """Only the last rows are used, and only they are ever written."""
    tail = draw(rng, Case(format, "offsets", (40,), n, k, spare=0))
    call = Call(tail)
    rows = (1 << 32) // max(2 * n, k * tail.a.values.itemsize) + 100
    inputs = {}
    for name, part in {**call.inputs, "out": call.blank()}.items():
        if name != "offsets":
            inputs[name] = large.empty([rows, part.shape[1]], numpy_dtype(part))
            inputs[name]._slice(rows - 40, rows).copy_(part, True)
    call(**inputs, offsets=upload(np.array([rows - 40, rows], np.int32)))
    tail.check(download(inputs["out"]._slice(rows - 40, rows)))
    del inputs
    large.release_memory()


@every_format
@every_grouping
@pytest.mark.parametrize("rows", [1, 17, 129, 257])
def test_nothing_past_the_last_row_is_used(rng, format, grouping, rows):
    """NaNs follow every input. The sanitizer runner shows that they are not even read."""
    problem = draw(rng, Case(format, grouping, (rows,), spare=0, bias="shared"))
    inputs = {}
    for name, array in arrays(problem).items():
        poison = np.full(1 << 16, 0xFF, np.uint8).view(array.dtype)
        buffer = upload(np.concatenate([array.ravel(), poison]))
        inputs[name] = buffer._slice(0, array.size).reshape(array.shape)
    run_and_check(problem, **inputs)


INT32 = np.iinfo(np.int32)
BAD_GROUPS = [
    ("offsets", [-5, 10, 20, 30]),
    ("offsets", [0, 10, 20, 61]),
    ("offsets", [0, 10, 1000, INT32.max]),
    ("offsets", [INT32.min, 10, 20, INT32.max]),
    ("offsets", [0, 40, 10, 60]),
    ("offsets", [60, 40, 20, 0]),
    ("masked", [5, -1, 7]),
    ("masked", [21, 3, 21]),
    ("masked", [INT32.max, INT32.min, INT32.max]),
]


def with_bad_groups(rng, format, grouping, groups):
    problem = draw(rng, Case(format, grouping, (20, 20, 20), spare=0))
    problem.groups = np.array(groups, np.int32)
    return problem


@pytest.mark.cpu
@every_format
@pytest.mark.parametrize(("grouping", "groups"), BAD_GROUPS, ids=str)
def test_bad_counts_raise_on_the_cpu(rng, format, grouping, groups):
    with pytest.raises(ValueError, match="offsets" if grouping == "offsets" else "counts"):
        Call(with_bad_groups(rng, format, grouping, groups))()


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize(("grouping", "groups"), BAD_GROUPS, ids=str)
def test_bad_counts_are_clamped_on_the_gpu(rng, format, grouping, groups):
    problem = with_bad_groups(rng, format, grouping, groups)
    # Decreasing offsets make experts overlap; equal weights make the winner immaterial.
    problem.w.fill_experts(problem.w)
    if grouping == "masked":
        starts, sizes = [0, 20, 40], np.clip(groups, 0, 20)
    else:
        edges = np.clip(groups, 0, 60)
        starts, sizes = edges[:-1], np.diff(edges).clip(0)
    problem.expert_of_row = reference.experts_of_spans(60, starts, sizes)
    run_and_check(problem)


@pytest.mark.gpu
@every_format
def test_overlapping_groups_do_not_hang_a_launch_that_splits_k(rng, format):
    """They make more tiles than the launch has clusters, and a cluster can reduce only once."""
    problem = draw(rng, Case(format, "offsets", (1, 1, 0, 0, 0, 0, 0), k=8192, spare=0))
    Call(replace(problem, groups=np.array([0, 2] * 4, np.int32))).result()
    run_and_check(problem)


@every_format
def test_an_expert_index_out_of_range_is_padding(rng, format):
    problem = draw(rng, Case(format, "expert_index"))
    padding = problem.expert_of_row < 0
    strays = np.resize([problem.case.experts, -2, INT32.max, INT32.min], problem.case.rows)
    problem.groups = np.where(padding, strays, problem.groups).astype(np.int32)
    run_and_check(problem)


@every_kind
@grouped
@pytest.mark.parametrize("k", [128, 4096])
def test_odd_tile_counts_finish(rng, format, grouping, k):
    run_and_check(draw(rng, Case(format, grouping, (128, 384, 1), n=384, k=k, spare=0)))


@every_kind
@every_grouping
@pytest.mark.parametrize("k", [1368, 1076, 576, 192, 96])
def test_shard_shapes(rng, format, grouping, k):
    for n in (16, 80, 576, 2112):
        run_and_check(draw(rng, Case(format, grouping, (9, 20), n, k)))
    problem = draw(rng, Case(format, grouping, (9, 20), 80, k, exact=False))
    x = rng.standard_normal((problem.case.rows, k), FP32).astype(BF16)
    run_from_floats(problem, x, problem.w.values.astype(FP32))


@every_format
@every_grouping
@pytest.mark.parametrize("view", [shifted, left_part])
def test_inputs_may_be_views(rng, format, grouping, view):
    problem = draw(rng, Case(format, grouping, k=256, bias="expert"))
    call = Call(problem)
    for name, array in arrays(problem).items():
        tensor = view(array)
        with refusable(name, tensor):
            problem.check(call.result(**{name: tensor}))


@every_format
def test_a_misaligned_weight_is_right_or_refused(rng, format):
    problem = draw(rng, Case(format))
    call = Call(problem)
    for name, tensor in call.weight.tensors.items():
        tensors = {**call.weight.tensors, name: shifted(download(tensor))}
        try:
            out = call.result(weight=pq.PackedWeight(format, call.weight.shape, tensors))
        except ValueError as error:
            assert "align" in str(error)
        else:
            problem.check(out)


@every_format
@every_grouping
def test_a_strided_output_is_refused(rng, format, grouping):
    call = Call(draw(rng, Case(format, grouping)))
    with pytest.raises(ValueError, match="out"):
        call(out=left_part(download(call.blank())))


@every_grouping
def test_both_zeros_count_as_zero_in_a_quad(rng, grouping):
    problem = draw(rng, Case("sparse_fp8", grouping))
    quads = bits(problem.w.values).reshape(-1, 4)
    quads[::3] *= np.eye(4, dtype=np.uint8)[rng.integers(0, 4, len(quads[::3]))]
    quads[::5] = 0
    quads[(quads == 0) & (rng.random(quads.shape) < 0.5)] = 0x80
    assert set(np.count_nonzero(quads & 0x7F, axis=1)) == {0, 1, 2}
    run_and_check(problem)


def test_three_in_a_quad_need_pruning(rng):
    weight = np.tile(np.array([448, 0, -0.0, 0], FP32), (8, 8))
    weight[5, 12:16] = 1, -2, 0, 4
    with pytest.raises(ValueError, match="prune"):
        pq.pack_weight(weight, "sparse_fp8")
    packed = pq.pack_weight(weight, "sparse_fp8", prune="magnitude")
    weight[5, 12] = 0
    out = pq.matmul(upload(np.eye(32).astype(FP8)), None, packed)
    np.testing.assert_array_equal(download(out).astype(FP32), weight.T)


@every_grouping
def test_the_mask_survives_quantizing_and_packing(rng, grouping):
    problem = draw(rng, Case("sparse_fp8", grouping, exact=False))
    shape = problem.quantized_weight()[0].shape
    dense = (rng.uniform(0.1, 1, shape) * rng.choice([-1, 1], shape)).astype(FP32)
    mask = (rng.random((dense.size // 4, 4)).argsort(axis=1) < 2).reshape(shape)
    packed = pq.pack_weight(dense, "sparse_fp8", mask=mask)
    np.testing.assert_array_equal(packed.dequantize() != 0, mask)
    problem.w = reference.unquantized(packed.dequantize())
    problem.check(Call(problem, weight=packed).result())


@every_format
@every_grouping
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_bias_runs_along_n(rng, format, grouping, dtype):
    case = Case(format, grouping, (256, 2), n=256, bias="shared", bias_dtype=dtype, dtype=dtype)
    problem = draw(rng, case)
    problem.a.values[...], problem.bias[...] = 0, np.arange(256)
    call = Call(problem)
    out = call.blank()
    assert call(out=out) is out
    used = download(out).reshape(-1, 256)[problem.expert_of_row >= 0]
    assert (used.astype(FP32) == np.arange(256)).all()
