"""Empty layers, what a state dict records, and pickles.

data/layers_0_2_0.pickle holds three layers of that release, each with inputs and its result.
"""

import copy
import pickle
from itertools import permutations
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_qgemm as pq
from paddle_qgemm import formats
from support.accuracy import assert_same_bits
from support.layer_cases import random_weight, relative_error, routing
from support.numbers import BF16, FP32
from support.tensors import download, upload

E, H, INNER = 3, 136, 48


def full_model(rng, format, **options):
    return nn.LayerList(
        [
            pq.QuantLinear(random_weight(rng, format, 24, H), upload(rng.random(24).astype(BF16))),
            pq.QuantMoE(
                random_weight(rng, format, E, 2 * INNER, H),
                random_weight(rng, format, E, H, INNER),
                gate_up_bias=upload(rng.random((E, 2 * INNER), FP32)),
                down_bias=upload(rng.random((E, H), FP32)),
                **options,
            ),
        ]
    )


def empty_model(format, **options):
    linear = pq.QuantLinear.empty((24, H), format, bias=True)
    return nn.LayerList([linear, pq.QuantMoE.empty((E, H, INNER), format, bias=True, **options)])


def results(model):
    rng = np.random.default_rng(0)
    x, *routes = map(upload, (rng.standard_normal((5, H)).astype(BF16), *routing(rng, 5, E, 2)))
    return np.hstack([download(model[0](x)), download(model[1](x, *routes))])


def through_a_file(model, tmp_path):
    paddle.save(model.state_dict(), str(tmp_path / "state.pdparams"))
    return paddle.load(str(tmp_path / "state.pdparams"))


def arrays_of(state):
    return {key: tensor.numpy() for key, tensor in state.items()}


@pytest.mark.parametrize("format", formats.NAMES)
def test_a_state_dict_fills_empty_layers(rng, tmp_path, format):
    saved, empty = full_model(rng, format, limit=1), copy.deepcopy(empty_model(format, limit=1))
    assert empty.state_dict().keys() == saved.state_dict().keys()
    assert empty.set_state_dict(through_a_file(saved, tmp_path)) == ([], [])
    assert_same_bits(results(empty), results(saved))


def test_an_empty_layer_takes_no_memory_and_refuses_to_run_until_it_is_whole(rng, tmp_path):
    huge = pq.QuantMoE.empty((256, 7168, 2048), ("fp8", "w4a8"))
    assert not any(tensor._is_initialized() for tensor in huge.state_dict().values())
    model = empty_model("fp8").to(paddle.get_device())
    for use in results, lambda model: pq.save_model(model, tmp_path / "saved"):
        with pytest.raises(RuntimeError, match="has no data or scale or bias yet"):
            use(model)
    state = full_model(rng, "fp8").state_dict()
    del state["1.down.bias"]
    with pytest.warns(UserWarning, match="1.down.bias"):
        model.set_state_dict(state)
    with pytest.raises(RuntimeError, match="has no bias yet"):
        results(model)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: pq.QuantLinear.empty(8, "fp8"), r"shape must be \(N, K\); got 8"),
        (lambda: pq.QuantLinear.empty((0, 8), "fp8"), "shape"),
        (lambda: pq.QuantLinear.empty((8, 8), "int3"), "format must be one of"),
        (lambda: pq.QuantMoE.empty((8, 8), "fp8"), r"shape must be \(E, H, I\)"),
        (lambda: pq.QuantMoE.empty((2, 8, 8), ["fp8"]), "one name or two"),
        (
            lambda: empty_model("fp8").set_state_dict(empty_model("fp8").state_dict()),
            "never loaded",
        ),
    ],
)
def test_bad_empty_layers(build, complaint):
    with pytest.raises(ValueError, match=complaint):
        build()


@pytest.mark.parametrize("format", formats.NAMES)
def test_paddle_saves_a_packed_weight(rng, tmp_path, format):
    weight = random_weight(rng, format, 24, H)
    paddle.save({"weight": weight}, str(tmp_path / "weight"))
    again = paddle.load(str(tmp_path / "weight"))["weight"]
    np.testing.assert_array_equal(again.dequantize(), weight.dequantize())


def test_a_filled_layer_owns_its_memory_and_joins_a_graph(rng, tmp_path):
    saved, layer = full_model(rng, "fp8")[0], empty_model("fp8")[0]
    layer.set_state_dict(saved.state_dict())
    x = upload(rng.standard_normal((2, H), FP32))
    expected = download(saved(x))
    saved.set_state_dict(full_model(rng, "fp8")[0].state_dict())
    paddle.jit.save(layer, str(tmp_path / "layer"), [InputSpec([None, H], "float32")])
    assert_same_bits(download(paddle.jit.load(str(tmp_path / "layer"))(x)), expected)


def test_layers_that_were_built_from_one_weight_each_get_their_own_state(rng):
    saved = nn.LayerList([full_model(rng, "fp8")[0] for _ in range(3)])
    weight, bias = random_weight(rng, "fp8", 24, H), upload(np.zeros(24, BF16))
    first = pq.QuantLinear(weight, bias)
    model = nn.LayerList([first, pq.QuantLinear(weight, bias), pq.QuantLinear(first.weight, bias)])
    model.set_state_dict(saved.state_dict())
    x = upload(rng.standard_normal((2, H), FP32))
    for got, wanted in zip(model, saved, strict=True):
        assert_same_bits(download(got(x)), download(wanted(x)))


def test_a_layer_with_memory_of_its_own_loads_in_place(rng):
    """A CUDA graph that was captured before then sees the new weights."""
    model, saved = full_model(rng, "fp8"), full_model(rng, "fp8")
    before = [buffer.data_ptr() for buffer in model.buffers()]
    model.set_state_dict(saved.state_dict())
    assert [buffer.data_ptr() for buffer in model.buffers()] == before
    assert_same_bits(results(model), results(saved))


@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.parametrize("shape", [(128, 128), (200, 384)])
def test_no_format_loads_into_another(rng, tmp_path, shape, as_arrays):
    models = {
        f: nn.Sequential(pq.QuantLinear(random_weight(rng, f, *shape))) for f in formats.NAMES
    }
    states = {name: through_a_file(model, tmp_path) for name, model in models.items()}
    for source, target in permutations(formats.NAMES, 2):
        before, state = models[target][0].weight.dequantize(), states[source]
        with pytest.raises(ValueError, match=f"this.* {target}.*build the layer as the saved one"):
            models[target].set_state_dict(arrays_of(state) if as_arrays else state)
        np.testing.assert_array_equal(models[target][0].weight.dequantize(), before)


@pytest.mark.parametrize("form", [dict, arrays_of])
@pytest.mark.parametrize(("n", "has_bias"), [(512, False), (24, True)])
def test_a_state_that_does_not_fit_the_last_layer_changes_none(rng, form, n, has_bias):
    def build(n, bias):
        weights = random_weight(rng, "fp8", 24, H), random_weight(rng, "fp8", n, H)
        return nn.LayerList(map(pq.QuantLinear, weights, (None, bias)))

    model, state = build(24, None), build(n, paddle.ones([n]) if has_bias else None).state_dict()
    before = model[0].weight.dequantize()
    with pytest.raises(ValueError, match=r"1\.\w+ of the state dict"):
        model.set_state_dict(form(state))
    np.testing.assert_array_equal(model[0].weight.dequantize(), before)


def test_the_state_of_a_float_layer_is_refused(rng):
    model = nn.Sequential(full_model(rng, "fp8")[0])
    with pytest.raises(ValueError, match=r"0\.weight of the state dict is not packed"):
        model.set_state_dict(nn.Sequential(nn.Linear(H, 24)).state_dict())


@pytest.mark.parametrize("format", formats.NAMES)
def test_a_state_dict_of_arrays_loads(rng, format):
    saved, empty = full_model(rng, format), empty_model(format)
    assert empty.set_state_dict(arrays_of(saved.state_dict())) == ([], [])
    assert_same_bits(results(empty), results(saved))


@pytest.mark.parametrize(
    "state_of",
    [
        lambda model: model.state_dict(),
        lambda model: model.state_dict(keep_vars=False),
        lambda model: copy.deepcopy(model).state_dict(),
        # Paddle cannot unpickle a tensor of the plug-in device.
        pytest.param(
            lambda model: pickle.loads(pickle.dumps(model)).state_dict(), marks=pytest.mark.cpu
        ),
        lambda model: model.to("cpu").state_dict(),
    ],
)
@pytest.mark.parametrize("options", [{"activation": "geglu_tanh"}, {"limit": 7}])
def test_the_state_of_another_formula_is_refused(rng, state_of, options):
    state = state_of(full_model(rng, "fp8", **options))
    with pytest.raises(ValueError, match=r"1\.gate_up\.data of the state dict is that of a fp8"):
        empty_model("fp8").set_state_dict(state)
    assert empty_model("fp8", **options).set_state_dict(state) == ([], [])


def test_the_state_of_another_shape_or_with_a_bias_is_refused(rng):
    """The packed arrays are padded to one shape, and Paddle ignores a key that is left over."""
    weight = random_weight(rng, "w4a8", 100, 128)
    for other in (
        pq.QuantLinear(random_weight(rng, "w4a8", 100, 120)),
        pq.QuantLinear(weight, paddle.ones([100])),
    ):
        with pytest.raises(ValueError, match="build the layer as the saved one was"):
            pq.QuantLinear(weight).set_state_dict(other.state_dict())


@pytest.mark.parametrize("as_arrays", [False, True])
def test_scales_keep_their_dtype(rng, as_arrays):
    values = rng.integers(-8, 8, (16, 128), np.int8)
    scales = np.ones((16, 1), FP32), rng.random((16, 1), FP32)
    coarse, fine = (pq.QuantLinear(pq.pack_quantized(values, each, "w4a8")) for each in scales)
    assert coarse.scale.dtype != fine.scale.dtype
    for source, target in permutations((coarse, fine)):
        target, state = copy.deepcopy(target), source.state_dict()
        target.set_state_dict({k: v.numpy() for k, v in state.items()} if as_arrays else state)
        np.testing.assert_array_equal(target.weight.dequantize(), source.weight.dequantize())


@pytest.mark.host
def test_a_pickle_keeps_every_option(rng):
    options = {"promote": False, "batch_invariant": True, "max_sms": 7, "limit": 1.0}
    model = full_model(rng, "fp8", **options)
    again = pickle.loads(pickle.dumps(model))
    assert again[1].options == model[1].options and again[1].options.items() >= options.items()
    assert_same_bits(results(again), results(model))


@pytest.mark.cpu
def test_the_layers_that_0_2_0_pickled_run_and_sum_accurately():
    stored = pickle.loads((Path(__file__).parent / "data/layers_0_2_0.pickle").read_bytes())
    for layer, inputs, expected in stored.values():
        got = layer(*map(paddle.to_tensor, inputs)).numpy()
        assert relative_error(got, np.array(expected)) < 0.01
        assert layer.options["promote"] is True
    assert stored["linear"][0].options["batch_invariant"]
    assert (stored["moe"][0].max_sms, stored["moe"][0].total_experts) == (9, 4)
