"""The operators under `jit.to_static`, and in a saved model run by `paddle.inference`."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_qgemm as pq
from support.accuracy import assert_same_bits
from support.calls import Call
from support.numbers import BF16, FP32
from support.predictor import predictor_of
from support.problems import FORMATS, GROUPINGS, Case, draw
from support.tensors import download, upload

every_format = pytest.mark.parametrize("format", FORMATS)


@every_format
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_out_is_written_inside_to_static(rng, format, grouping):
    problem = draw(rng, Case(format, grouping, bias="expert"))
    call = Call(problem)

    def into(out, inputs):
        return pq.matmul(weight=call.weight, out=out, **inputs)

    out = call.blank()
    returned = paddle.jit.to_static(into, full_graph=True)(out, call.inputs)
    problem.check(download(returned))
    problem.check(download(out))


@every_format
@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static_equals_eager_for_any_number_of_rows(rng, format, full_graph):
    case = Case(format, k=300, exact=False)
    weight, granularity = Call(draw(rng, case)).weight, case.x_scale_kind

    def layer(x):
        xq, xs = pq.quantize(x, granularity)
        return pq.matmul(xq, xs, weight)

    spec = [InputSpec([None, case.k], "bfloat16")] if full_graph else None
    static = paddle.jit.to_static(layer, input_spec=spec, full_graph=full_graph)
    for rows in (1, 70):
        x = upload(rng.standard_normal((rows, case.k)).astype(BF16))
        assert_same_bits(download(static(x)), download(layer(x)))


class Experts(paddle.nn.Layer):
    def __init__(self, weight, granularity):
        super().__init__()
        self.format, self.shape, self.granularity = weight.format, weight.shape, granularity
        self.names = list(weight.tensors)
        for name, tensor in weight.tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x, offsets):
        tensors = {name: getattr(self, name) for name in self.names}
        weight = pq.PackedWeight(self.format, self.shape, tensors)
        xq, xs = pq.quantize(x, self.granularity)
        return pq.matmul(xq, xs, weight, offsets=offsets, out_dtype="float16")


@every_format
def test_a_saved_model_runs_in_the_predictor(rng, tmp_path, device, format):
    case = Case(format, "offsets", (1, 1, 1), k=300, exact=False)
    model = Experts(Call(draw(rng, case)).weight, case.x_scale_kind)
    inputs = [InputSpec([None, case.k], "float32", "x"), InputSpec([4], "int32", "offsets")]
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=inputs)

    predictor = predictor_of(tmp_path / "model", device)
    for offsets in np.array([[0, 1, 1, 2], [0, 40, 49, 90]], np.int32):
        x = rng.standard_normal((offsets[-1], case.k), FP32)
        predictor.get_input_handle("x").copy_from_cpu(x)
        predictor.get_input_handle("offsets").copy_from_cpu(offsets)
        predictor.run()
        out = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        assert_same_bits(out, download(model(upload(x), upload(offsets))))
