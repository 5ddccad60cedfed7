"""The layers as parts of a model: state, casts, static graphs, saved models and CUDA graphs."""

import copy
from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_qgemm as pq
from support.accuracy import assert_same_bits
from support.layer_cases import integer_weight, routing
from support.moe_problems import LIMIT, RAGGED, Block, fp8_tokens
from support.numbers import BF16, FP16, FP32
from support.predictor import predictor_of
from support.problems import FORMATS
from support.tensors import captured, download, overwrite, upload

every_format = pytest.mark.parametrize("format", FORMATS)


class Model(paddle.nn.Layer):
    def __init__(self, rng, format):
        super().__init__()
        shapes = (200, 72), (4, 272, 200), (4, 200, 136), (24, 200)
        first, gate_up, down, last = (integer_weight(rng, format, *shape)[0] for shape in shapes)
        self.first = pq.QuantLinear(first, upload(rng.standard_normal(200, FP32)))
        self.experts = pq.QuantMoE(gate_up, down)
        self.last = pq.QuantLinear(last)

    def forward(self, x, ids, weights):
        return self.last(self.experts(self.first(x), ids, weights))


def draw_inputs(rng, tokens, dtype=FP32):
    return rng.standard_normal((tokens, 72)).astype(dtype), *routing(rng, tokens, 4, 2)


def result(model, inputs):
    out = download(model(*map(upload, inputs)))
    assert np.isfinite(out).all()
    assert out.any()
    return out


def input_spec(*leading):
    return [
        InputSpec([*leading, 72], "float32", "x"),
        InputSpec([*leading, 2], "int32", "ids"),
        InputSpec([*leading, 2], "float32", "weights"),
    ]


@every_format
def test_a_state_dict_survives_saving(rng, tmp_path, format):
    saved, other, inputs = Model(rng, format), Model(rng, format), draw_inputs(rng, 5)
    paddle.save(saved.state_dict(), str(tmp_path / "state.pdparams"))
    assert other.set_state_dict(paddle.load(str(tmp_path / "state.pdparams"))) == ([], [])
    assert_same_bits(result(other, inputs), result(saved, inputs))


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda model: model.to(dtype="bfloat16"),
        lambda model: model.float(),
        lambda model: model.astype("float16"),
        lambda model: model.to("cpu").to(paddle.get_device()),
    ],
    ids=["deepcopy", "to_dtype", "float", "astype", "to_device"],
)
@pytest.mark.parametrize("format", ["sparse_fp8", "w4a8"])
def test_copies_moves_and_casts_leave_the_weights_alone(rng, format, change):
    model, inputs = Model(rng, format), draw_inputs(rng, 5)
    expected = result(model, inputs)
    assert_same_bits(result(change(model), inputs), expected)


@every_format
@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static_equals_eager(rng, format, full_graph):
    model = Model(rng, format)
    batches = [draw_inputs(rng, tokens) for tokens in (1, 70, 9)]
    expected = [result(model, inputs) for inputs in batches]
    spec = input_spec(None) if full_graph else None
    static = paddle.jit.to_static(model, input_spec=spec, full_graph=full_graph)
    for inputs, eager in zip(batches, expected, strict=True):
        assert_same_bits(result(static, inputs), eager)


@every_format
def test_a_saved_model_loads_and_runs_in_the_predictor(rng, tmp_path, device, format):
    model, prefix = Model(rng, format), str(tmp_path / "model")
    paddle.jit.save(model, prefix, input_spec=input_spec(None, None))
    loaded, predictor = paddle.jit.load(prefix), predictor_of(prefix, device)
    for batch, length in (1, 1), (3, 11):
        inputs = [each.reshape(batch, length, -1) for each in draw_inputs(rng, batch * length)]
        expected = result(model, inputs)
        assert_same_bits(result(loaded, inputs), expected)
        for name, array in zip(("x", "ids", "weights"), inputs, strict=True):
            predictor.get_input_handle(name).copy_from_cpu(array)
        predictor.run()
        out = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        assert_same_bits(out, expected)


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_a_cuda_graph_sees_new_inputs(rng, format, dtype):
    model = Model(rng, format)
    tensors = [upload(each) for each in draw_inputs(rng, 19, dtype)]
    with captured(lambda: model(*tensors)) as (replay, out):
        for _ in range(2):
            inputs = draw_inputs(rng, 19, dtype)
            for tensor, array in zip(tensors, inputs, strict=True):
                overwrite(tensor, array)
            replay()
            assert_same_bits(download(out), result(model, inputs))


def test_each_layer_can_be_saved_on_its_own(rng, tmp_path):
    model, (x, ids, weights) = Model(rng, "block_fp8"), draw_inputs(rng, 5)
    hidden = result(model.first, [x])
    for layer, inputs in (model.first, [x]), (model.experts, [hidden, ids, weights]):
        spec = [InputSpec([None, each.shape[1]], each.dtype.name) for each in inputs]
        paddle.jit.save(layer, str(tmp_path / "layer"), input_spec=spec)
        loaded = paddle.jit.load(str(tmp_path / "layer"))
        assert_same_bits(result(loaded, inputs), result(layer, inputs))


def test_the_state_dict_has_a_bias_only_if_one_was_given(rng):
    keys = {f"{name}.{part}" for name in ("gate_up", "down") for part in ("data", "scale")}
    assert Block(rng, "fp8").layer.state_dict().keys() == keys
    one_bias = Block(rng, "fp8", down_bias=np.ones((5, 200), FP32))
    assert one_bias.layer.state_dict().keys() == keys | {"down.bias"}


def test_biases_and_options_survive_state_dicts_copies_and_casts(rng, tmp_path):
    saved, other = (Block(rng, "w4a8", biases=BF16, limit=LIMIT, max_sms=9) for _ in range(2))
    inputs = saved.inputs()
    expected = saved.run_and_check(*inputs)
    paddle.save(saved.layer.state_dict(), str(tmp_path / "state.pdparams"))
    assert other.layer.set_state_dict(paddle.load(str(tmp_path / "state.pdparams"))) == ([], [])
    assert_same_bits(other(*inputs), expected)
    other.layer = copy.deepcopy(saved.layer).to(dtype="float16")
    assert_same_bits(other(*inputs), expected)


class EveryForm(paddle.nn.Layer):
    def __init__(self, moe):
        super().__init__()
        self.moe = moe

    def forward(self, codes, scales, x, ids, weights, rows, counts):
        return (
            self.moe(codes, ids, weights, x_scale=scales),
            self.moe(codes, ids, weights, x_scale=scales, out_dtype="float32"),
            self.moe(x, ids, weights),
            self.moe.masked(rows, counts, expected_rows=3),
            self.moe.masked(rows, counts, out_dtype="float16"),
        )


EVERY_FORM_SPEC = [
    InputSpec([None, 200], paddle.float8_e4m3fn, "codes"),
    InputSpec([None, 2], "float32", "scales"),
    InputSpec([None, 200], "float32", "x"),
    InputSpec([None, 3], "int32", "ids"),
    InputSpec([None, 3], "float32", "weights"),
    InputSpec([5, None, 200], "float32", "rows"),
    InputSpec([5], "int32", "counts"),
]


@every_format
@pytest.mark.parametrize("how", ["ast", "sot", "saved"])
def test_every_form_of_a_mixture_joins_a_graph(rng, tmp_path, format, how):
    block = Block(rng, format, biases=FP32, activation="swiglu_oai", limit=LIMIT, max_sms=50)
    if how == "saved":
        paddle.jit.save(EveryForm(block.layer), str(tmp_path / "model"), EVERY_FORM_SPEC)
        static = paddle.jit.load(str(tmp_path / "model"))
    else:
        spec = EVERY_FORM_SPEC if how == "ast" else None
        static = paddle.jit.to_static(EveryForm(block.layer), spec, full_graph=how == "ast")

    for tokens in 1, 30:
        block.size = replace(RAGGED, tokens=tokens)
        codes, scales, _ = fp8_tokens(rng, (tokens, 200), "block")
        rows, counts = block.masked_inputs(FP32)
        arrays = codes, scales, *block.inputs(FP32), rows, np.full_like(counts, tokens)
        tensors = [upload(each) for each in arrays]
        outs = [download(out) for out in static(*tensors)]
        assert [out.dtype for out in outs] == [BF16, FP32, FP32, BF16, FP16]
        for out, eager in zip(outs, EveryForm(block.layer)(*tensors), strict=True):
            assert_same_bits(out, download(eager))


def test_a_graph_knows_the_shapes_and_dtypes_of_a_mixtures_results(rng):
    static = paddle.jit.to_static(
        EveryForm(Block(rng, "fp8").layer), EVERY_FORM_SPEC, full_graph=True
    )
    operators = static.forward.main_program.global_block().ops
    results = [op.result(0) for op in operators if "qgemm" in op.name()]
    assert [(result.shape, result.dtype.name) for result in results] == [
        ([-1, 200], "BFLOAT16"),
        ([-1, 200], "FLOAT32"),
        ([-1, 200], "FLOAT32"),
        ([5, -1, 200], "BFLOAT16"),
        ([5, -1, 200], "FLOAT16"),
    ]


def test_a_mixture_is_not_saved_for_tokens_of_another_width(rng, tmp_path):
    spec = [InputSpec([None, 72]), InputSpec([None, 2], "int32"), InputSpec([None, 2])]
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., 200\]"):
        paddle.jit.save(Block(rng, "fp8").layer, str(tmp_path / "layer"), input_spec=spec)
