"""What `pq.record` writes. unittests/convert/test_convert_calibrated.py converts with it."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.storage.samples import read_samples
from support.toy_model import Toy

pytestmark = pytest.mark.host

IDS = np.arange(40).reshape(2, 20)


def test_each_layer_records_its_first_rows_and_computes_the_same(tmp_path):
    model, ids = Toy(), paddle.to_tensor(IDS)
    pq.quantize_model(model, "fp8", include="layers.0")
    before, seen = model(ids).numpy(), []
    with pq.record(model, tmp_path, tokens=50, exclude="layers.2"):
        hook = model.layers[1].down_proj.register_forward_pre_hook(lambda _, a: seen.append(a[0]))
        for _ in range(3):
            np.testing.assert_array_equal(model(ids).numpy(), before)
        hook.remove()
    recorded = read_samples(tmp_path)
    assert set(recorded) == {f"layers.{i}.{n}_proj" for i in (0, 1) for n in ("up", "down")}
    assert {len(samples) for samples in recorded.values()} == {50}
    wanted = paddle.concat(seen).flatten(0, 1).numpy()[:50].astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(recorded["layers.1.down_proj"].read("x"), wanted)
    assert not any(layer._forward_post_hooks for layer in model.sublayers())


@pytest.mark.parametrize("format", formats.NAMES)
def test_a_mixture_records_its_routing_and_fp8_inputs(tmp_path, rng, format):
    options = {"prune": "magnitude"} if format == "sparse_fp8" else {}
    gate_up, down = (
        pq.pack_weight(rng.normal(size=(2, 256, k)), format, **options) for k in (256, 128)
    )
    moe = pq.QuantMoE(gate_up, down, first_expert=3, activation="geglu_tanh", limit=5)
    x = paddle.randn([2, 256])
    values, scale = pq.quantize(x, formats.get(format).x_granularity or "token")
    ids, weights = paddle.to_tensor([[3, 0], [-1, 4]]), paddle.to_tensor([[0.5, 9], [9, 0.25]])
    with pq.record(nn.LayerDict({"mlp": moe}), tmp_path, include="experts"):
        moe(values, topk_weights=weights, topk_ids=ids, x_scale=scale)
        moe(x[:0], ids[:0], weights[:0])
    samples = read_samples(tmp_path)["mlp"]
    np.testing.assert_allclose(samples.read("x").astype("float32"), x.numpy(), rtol=0.07, atol=1e-4)
    assert samples.read("ids").tolist() == [[0, -1], [-1, 1]]
    assert samples.read("weights").tolist() == [[0.5, 0], [0, 0.25]]
    assert (samples.origin.activation, samples.origin.limit) == ("geglu_tanh", 5)
    np.testing.assert_array_equal(samples.origin.probe, gate_up.dequantize()[0, :8])


@pytest.mark.parametrize("granularity", [None, "token", "block"])
def test_a_masked_call_records_the_rows_that_are_used(tmp_path, rng, caplog, granularity):
    gate_up, down = (pq.pack_weight(rng.normal(size=(3, 256, k)), "fp8") for k in (256, 128))
    moe, x = pq.QuantMoE(gate_up, down), paddle.randn([3, 4, 256])
    values, scale = pq.quantize(x, granularity) if granularity else (x, None)
    counts = paddle.to_tensor([3, 0, 2], "int32")
    with pq.record(nn.LayerDict({"mlp": moe}), tmp_path):
        moe.masked(values, paddle.zeros_like(counts), scale)
        y = moe.masked(values, counts, x_scale=scale, out_dtype="float16")
        moe(x[0], paddle.zeros([4, 2], "int32"), paddle.ones([4, 2]))
    assert "either masked or routed" in caplog.text
    assert "masked" not in vars(moe)
    again = moe.masked(values, counts, scale, out_dtype="float16")
    np.testing.assert_array_equal(y[0, :3].numpy(), again[0, :3].numpy())
    samples, ids = read_samples(tmp_path)["mlp"], [0, 2, 0, 2, 0]
    wanted = x.numpy()[ids, [0, 0, 1, 1, 2]]
    np.testing.assert_allclose(samples.read("x").astype("float32"), wanted, rtol=0.07, atol=1e-4)
    assert samples.read("ids").ravel().tolist() == ids
    assert samples.read("weights").ravel().tolist() == [1] * 5


def test_an_interrupt_keeps_what_was_recorded(tmp_path):
    model = Toy()
    with pytest.raises(KeyboardInterrupt), pq.record(model, tmp_path):
        model(paddle.to_tensor(IDS))
        raise KeyboardInterrupt
    assert len(read_samples(tmp_path)["layers.2.up_proj"]) == IDS.size
    with pytest.raises(FileExistsError, match="is not empty"), pq.record(model, tmp_path):
        pass


def test_layers_that_never_ran_are_named(tmp_path):
    with (
        pytest.warns(UserWarning, match="layers.0.down_proj and 5 more"),
        pq.record(Toy(), tmp_path),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 0}, "at least 1"),
        ({"include": "nope"}, "matches no"),
        ({"exclude": "*"}, "no Q"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message), pq.record(Toy(), tmp_path, **options):
        pass


@pytest.mark.parametrize("is_masked", [False, True])
def test_strided_inputs_still_follow_their_buffers(tmp_path, rng, is_masked):
    gate_up, down = (pq.pack_weight(rng.normal(size=(2, 256, k)), "block_fp8") for k in (256, 128))
    moe, x = pq.QuantMoE(gate_up, down), paddle.randn([2, 4, 256] if is_masked else [4, 256])
    values, scales = pq.quantize(x, "block")
    buffer = scales.mT.clone().contiguous()
    view = buffer.mT

    def call():
        if is_masked:
            return moe.masked(values, paddle.to_tensor([4, 4], "int32"), view)
        return moe(values, paddle.zeros([4, 1], "int32"), paddle.ones([4, 1]), x_scale=view)

    with pq.record(nn.LayerDict({"mlp": moe}), tmp_path):
        assert call().numpy().any()
    recorded = read_samples(tmp_path)["mlp"].read("x").astype("float32")
    wanted = x.numpy().swapaxes(0, -2).reshape(-1, 256)  # masked experts take turns
    np.testing.assert_allclose(recorded, wanted, rtol=0.07, atol=1e-4)
    buffer.zero_()
    assert not call().astype("float32").numpy().any()
