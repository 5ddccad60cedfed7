"""Runs the public operators on the device, and checks them against the references."""

from dataclasses import replace

import numpy as np

import paddle_qgemm as pq
from paddle_qgemm.compat import sglang

from . import reference
from .accuracy import BLANK, assert_same_bits
from .numbers import bits
from .problems import SGLANG, WEIGHT_ONLY, WITH_ZERO_POINTS
from .tensors import download, paddle_dtype, upload

_GROUPS_ARGUMENT = {"offsets": "offsets", "masked": "counts", "expert_index": "expert_index"}
_GUARD = 256  # elements on either side of an output


def arrays(problem):
    """The inputs of `pq.matmul` other than the weight, by name."""
    case, scales = problem.case, problem.a.scales[0]
    inputs = {"x": problem.a.values.reshape(case.shape(case.k))}
    if case.x_scale_kind == "tensor":
        inputs["x_scale"] = scales.reshape(1)
    elif case.x_scale_kind != "none":
        inputs["x_scale"] = scales.reshape(case.shape(scales.shape[-1]))
    if problem.groups is not None:
        inputs[_GROUPS_ARGUMENT[case.grouping]] = problem.groups
    if problem.bias is not None:
        inputs["bias"] = problem.bias
    return inputs


def blank(shape, dtype):
    return upload(np.full(shape, BLANK, np.uint16).view(dtype))


def packed_weight(problem):
    format, options = problem.case.format, problem.zeros_or_global_scale()
    weight = pq.pack_quantized(*problem.quantized_weight(), format, **options)
    if format not in WITH_ZERO_POINTS:
        return weight
    scale = upload(problem.stored_scales(download(weight.tensors["scale"])))
    return pq.PackedWeight(format, weight.shape, {**weight.tensors, "scale": scale})


class Call:
    """`inputs` and `weight` stay on the device, so a call can be repeated or captured."""

    def __init__(self, problem, weight=None):
        self.case = problem.case
        self.weight = weight or packed_weight(problem)
        self.inputs = {name: upload(array) for name, array in arrays(problem).items()}
        self.out_shape = self.case.shape(self.case.n)

    def __call__(self, **changes):
        """Enqueues the GEMM; `changes` replace or add arguments."""
        case = self.case
        arguments = {"x_scale": None, "weight": self.weight, **self.inputs, **changes}
        return pq.matmul(
            out_dtype=paddle_dtype(case.dtype),
            promote=case.promote,
            batch_invariant=case.batch_invariant,
            expected_rows=case.expected_rows,
            **arguments,
        )

    def blank(self):
        return blank(self.out_shape, self.case.dtype)

    def result(self, *, misalign=0, **changes):
        """Runs into a blank `out` between two guards, `misalign` elements off alignment."""
        __tracebackhide__ = True
        start = _GUARD + misalign
        stop = start + int(np.prod(self.out_shape))
        buffer = blank(stop + _GUARD, self.case.dtype)
        self(out=buffer._slice(start, stop).reshape(self.out_shape), **changes)
        after = download(buffer)
        assert (bits(after[:start]) == BLANK).all(), f"{self.case}: stores before the output"
        assert (bits(after[stop:]) == BLANK).all(), f"{self.case}: stores past the output"
        return after[start:stop].reshape(self.out_shape)


def run_as_sglang(problem):
    """The only way to SGLang's int4 layout, which takes offsets and one activation scale."""
    case = problem.case
    b, b_scales = map(upload, problem.packed().values())
    x, x_scale, _ = map(upload, arrays(problem).values())
    out = blank(case.shape(case.n), case.dtype)
    along_k, along_n = (upload(np.full((case.experts, 3), size)) for size in (case.k, case.n))
    groups = map(upload, problem.sglang_groups())
    sglang.cutlass_w4a8_moe_mm(
        out, x, b, x_scale, b_scales, *groups, along_k, along_k, along_n, along_n
    )
    return download(out)


def run_and_check(problem, **changes):
    __tracebackhide__ = True
    is_sglang = problem.case.format == SGLANG
    out = run_as_sglang(problem) if is_sglang else Call(problem).result(**changes)
    problem.check(out)
    return out


def run_from_floats(problem, x, weight, **pruning):
    """The whole way from x [rows, K] and weight [E, N, K], checked against what they became."""
    __tracebackhide__ = True
    case = problem.case
    packed = pq.pack_weight(
        weight[0] if case.grouping == "dense" else weight, case.format, **pruning
    )
    x = x.reshape(case.shape(case.k))
    if case.format in WEIGHT_ONLY:
        xq, xs, scales = upload(x.astype(case.x_dtype)), None, np.ones((1, 1, 1))
    else:
        xq, xs = pq.quantize(upload(x), case.x_scale_kind)
        scales = download(xs).reshape(1, 1 if case.x_scale_kind == "tensor" else case.rows, -1)
    a = reference.Operand(download(xq).reshape(1, case.rows, -1)[..., : case.k], scales)
    problem = replace(problem, a=a, w=reference.unquantized(packed.dequantize()))
    out = Call(problem, packed).result(x=xq, x_scale=xs)
    problem.check(out)
    return out


def quantize_and_check(
    x, granularity, *, scale=None, counts=None, power_of_two=False, transfer=upload, **options
):
    __tracebackhide__ = True
    label = f"{granularity}, {x.dtype}{list(x.shape)}"
    options.update(scale=upload(scale), counts=upload(counts), power_of_two=power_of_two)
    results = pq.quantize(transfer(x), granularity, **options)
    codes, scales = map(download, results)
    if counts is not None:
        used = np.arange(x.shape[1]) < counts[:, None]
        x, codes, scales = x[used], codes[used], scales if granularity == "tensor" else scales[used]
    expected = reference.quantize(x, granularity, scale=scale, power_of_two=power_of_two)
    assert_same_bits(scales, expected[1], f"{label}: scales")
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 16)]
    assert_same_bits(codes, np.pad(expected[0], padding), f"{label}: codes")
    return results
