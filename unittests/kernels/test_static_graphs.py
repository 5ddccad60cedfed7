"""The operators under `jit.to_static`, and in a saved model run by `paddle.inference`."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_qgemm as pq
from support.accuracy import assert_same_bits
from support.calls import Call
from support.layer_cases import granularity, integer_weight
from support.numbers import BF16, FP16, FP32
from support.predictor import predictor_of
from support.problems import FORMATS, GROUPINGS, Case, draw
from support.tensors import download, upload

every_format = pytest.mark.parametrize("format", FORMATS)


def operand(x, format):
    return pq.quantize(x, granularity(format)) if granularity(format) else (x, None)


@every_format
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_out_is_written_inside_to_static(rng, format, grouping):
    problem = draw(rng, Case(format, grouping, bias="expert"))
    call = Call(problem)

    def into(out, inputs):
        return pq.matmul(weight=call.weight, out=out, **{"x_scale": None, **inputs})

    out = call.blank()
    returned = paddle.jit.to_static(into, full_graph=True)(out, call.inputs)
    problem.check(download(returned))
    problem.check(download(out))


@every_format
@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static_equals_eager_for_any_number_of_rows(rng, format, full_graph):
    case = Case(format, k=300, exact=False)
    weight = Call(draw(rng, case)).weight

    def layer(x):
        return pq.matmul(*operand(x, format), weight)

    spec = [InputSpec([None, case.k], "bfloat16")] if full_graph else None
    static = paddle.jit.to_static(layer, input_spec=spec, full_graph=full_graph)
    for rows in (1, 70):
        x = upload(rng.standard_normal((rows, case.k)).astype(BF16))
        assert_same_bits(download(static(x)), download(layer(x)))


class Experts(paddle.nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.format, self.shape = weight.format, weight.shape
        self.names = list(weight.tensors)
        for name, tensor in weight.tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x, offsets):
        tensors = {name: getattr(self, name) for name in self.names}
        weight = pq.PackedWeight(self.format, self.shape, tensors)
        return pq.matmul(*operand(x, self.format), weight, offsets=offsets, out_dtype="float16")


@every_format
def test_a_saved_model_runs_in_the_predictor(rng, tmp_path, device, format):
    case = Case(format, "offsets", (1, 1, 1), k=300, exact=False)
    model = Experts(Call(draw(rng, case)).weight)
    inputs = [InputSpec([None, case.k], "float16", "x"), InputSpec([4], "int32", "offsets")]
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=inputs)

    predictor = predictor_of(tmp_path / "model", device)
    for offsets in np.array([[0, 1, 1, 2], [0, 40, 49, 90]], np.int32):
        x = rng.standard_normal((offsets[-1], case.k)).astype(FP16)
        predictor.get_input_handle("x").copy_from_cpu(x)
        predictor.get_input_handle("offsets").copy_from_cpu(offsets)
        predictor.run()
        out = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        assert_same_bits(out, download(model(upload(x), upload(offsets))))


@every_format
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_a_linear_layer_is_one_operator(rng, tmp_path, device, format, dtype):
    bias = upload(rng.standard_normal(136).astype(dtype))
    layer = pq.QuantLinear(integer_weight(rng, format, 136, 300)[0], bias)
    inputs = [rng.standard_normal((*leading, 300)).astype(dtype) for leading in [(1, 1), (2, 35)]]
    expected = [download(layer(upload(x))) for x in inputs]
    spec = [InputSpec([None, None, 300], dtype.name, "x")]
    paddle.jit.save(layer, str(tmp_path / "model"), input_spec=spec)

    program = paddle.jit.load(str(tmp_path / "model")).program()
    names = [operator.name() for operator in program.global_block().ops]
    plumbing = "builtin.", "pd_op.data", "pd_op.fetch"
    assert [name for name in names if not name.startswith(plumbing)] == ["custom_op.qgemm_linear"]
    predictor = predictor_of(tmp_path / "model", device)
    for x, y in zip(inputs, expected, strict=True):
        predictor.get_input_handle("x").copy_from_cpu(x)
        predictor.run()
        assert_same_bits(
            predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu(), y
        )
