"""Real layers go through the command and `pq.load`, and are multiplied on the device."""

import numpy as np
import pytest
from checkpoints import BF16, LAYER, convert, format_options, write_source

import paddle_qgemm as pq
from paddle_qgemm import formats
from support import accuracy, models
from support.tensors import download, upload

ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
MODULES = {
    models.SMOLLM2: [*ATTENTION, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
    models.GRANITE: [*ATTENTION, "block_sparse_moe.input_linear", "block_sparse_moe.output_linear"],
}
GROUP_SIZES = [9, 0, 24]  # Granite's first three experts keep the test quick
# Bell-shaped weights lose 2.7% to FP8, 10% to int4 and 36% to 2:4; a misplaced one loses 141%.
ERROR_LIMITS = {"fp8": 0.03, "block_fp8": 0.03, "w4a8": 0.15, "mxfp4": 0.15, "sparse_fp8": 0.4}
ERROR_LIMITS |= dict.fromkeys(["w4a16", "w4a16_g64", "w4a16_g32", "nvfp4"], 0.15) | {"w8a16": 0.01}


@pytest.fixture(scope="module", params=MODULES, ids=["SmolLM2", "Granite"])
def first_layer(request, tmp_path_factory):
    weights = {}
    for module in MODULES[request.param]:
        weight = models.first_layer_weight(request.param, module)
        weights[f"{LAYER}.{module}.weight"] = weight[
            : len(GROUP_SIZES) if weight.ndim == 3 else None
        ]
    tensors = {name: weight.astype(BF16) for name, weight in weights.items()}
    folder = tmp_path_factory.mktemp("model") / "source"
    config = models.config(request.param) | {"num_hidden_layers": 1}
    if "num_local_experts" in config:
        config["num_local_experts"] = len(GROUP_SIZES)
    return write_source(folder, tensors, config), weights


def multiply(rng, weight, dense):
    """Returns the product, its reference, and the length of the channel behind each element."""
    rows, k = sum(GROUP_SIZES), dense.shape[-1]
    x, scale = upload(rng.standard_normal((rows, k)).astype(BF16)), None
    exact = download(x).astype(np.float64)
    if granularity := formats.get(weight.format).x_granularity:
        x, scale = pq.quantize(x, granularity)
        spread = download(scale).reshape(rows, -1).repeat(128 if granularity == "block" else k, 1)
        exact = download(x).astype(np.float64)[:, :k] * spread[:, :k]

    sizes = GROUP_SIZES if dense.ndim == 3 else [rows]
    offsets = np.cumsum([0, *sizes], dtype=np.int32)
    out = pq.matmul(x, scale, weight, offsets=upload(offsets) if dense.ndim == 3 else None)
    experts = dense.reshape(len(sizes), -1, k)
    groups = zip(np.split(exact, offsets[1:-1]), experts, strict=True)
    reference = np.concatenate([group @ expert.T for group, expert in groups])
    lengths = np.linalg.norm(experts, axis=-1).repeat(sizes, axis=0)
    return download(out).astype(np.float64), reference, np.where(lengths > 0, lengths, 1)


@pytest.mark.parametrize("format", formats.NAMES)
def test_converted_layers_agree_with_their_dequantized_weights(tmp_path, rng, first_layer, format):
    source, originals = first_layer
    convert(source, tmp_path / "out", *format_options(format))
    loaded = pq.load(tmp_path / "out")
    assert loaded.keys() == originals.keys()
    for name, weight in loaded.items():
        dense, original = weight.dequantize(), originals[name]
        assert weight.format == format
        assert np.linalg.norm(dense - original) < ERROR_LIMITS[format] * np.linalg.norm(original)

        out, reference, lengths = multiply(rng, weight, dense)
        # The bounds are for channels of one size; real ones differ widely.
        accuracy.assert_close(out / lengths, reference / lengths, accuracy.bound_for(format), name)
