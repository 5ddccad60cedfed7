"""What release 0.2.0 stored and 0.1.0 did not, and the models that it came from.

The files in data/0.2.0 are never written again. This file wrote them, with that release's package
and unittests/ on PYTHONPATH, and a new folder as its argument. Each NAME.npz holds the inputs, and
what the release computed from NAME.
"""

import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec
from safetensors.numpy import save_file

import paddle_qgemm as pq
from support.layer_cases import integer_input, integer_weight, routing
from support.numbers import BF16, FP8, FP16, FP32
from support.tensors import download, upload

DATA = Path(__file__).parent / "data" / "0.2.0"
EXPERTS, HIDDEN, INNER, CHANNELS, TOKENS = 2, 72, 32, 24, 24
FIRST_EXPERT, TOTAL_EXPERTS = 1, 3
LONG_K = 4096
RANKS = 4

# For each format, the options of both layers and those of the block alone. Two leave `promote` out.
OPTIONS = {
    "sparse_fp8": ({}, {"activation": "geglu_tanh"}),
    "fp8": ({"promote": True, "batch_invariant": True}, {"limit": 0.5, "max_sms": 100}),
    "block_fp8": ({"promote": True}, {}),
    "w4a8": ({"batch_invariant": True}, {"activation": "geglu_tanh", "limit": 1.0}),
    "mxfp4": ({}, {"activation": "swiglu_oai", "limit": 0.75}),
}
INPUTS = "x", "ids", "weights", "rows", "counts"
OUTPUTS = "linear_output", "routed_output", "masked_output"


def bias(rng, *shape):
    return upload(rng.integers(-9, 9, shape).astype(FP32) / 16)


def block(rng, format, **options):
    gate_up, down = (
        integer_weight(rng, format, EXPERTS, *shape)[0]
        for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    )
    return pq.QuantMoE(gate_up, down, **options)


def biases(rng):
    return {"gate_up_bias": bias(rng, EXPERTS, 2 * INNER), "down_bias": bias(rng, EXPERTS, HIDDEN)}


class Model(nn.Layer):
    """The layers lie side by side, so that each gets inputs whose first GEMM is exact."""

    def __init__(self, linear, moe):
        super().__init__()
        self.linear, self.moe = linear, moe

    @classmethod
    def draw(cls, rng, format):
        both, own = OPTIONS[format]
        weight = integer_weight(rng, format, CHANNELS, HIDDEN)[0]
        experts = {"first_expert": FIRST_EXPERT, "total_experts": TOTAL_EXPERTS}
        moe = block(rng, format, **biases(rng), **experts, **both, **own)
        return cls(pq.QuantLinear(weight, bias(rng, CHANNELS), **both), moe)

    def forward(self, x, ids, weights, rows, counts):
        masked = self.moe.masked(rows, counts, expected_rows=3, out_dtype="float16")
        return self.linear(x), self.moe(x, ids, weights), masked

    def dequantized(self):
        layers = {"linear": self.linear, "gate_up": self.moe.gate_up, "down": self.moe.down}
        return {name: layer.weight.dequantize() for name, layer in layers.items()}


class LongSum(nn.Layer):
    """Leaves `promote` at its default. Batch invariance keeps each sum in one piece on a GPU.

    The expert is one channel wide, so rounding its hidden value to FP8 costs nothing.
    """

    def __init__(self, values):
        super().__init__()
        linear, gate_up, down = (
            pq.pack_quantized(each.astype(FP8), 2.0**-8, "fp8")
            for each in (values, values[None], np.ones((1, LONG_K, 1)))
        )
        self.linear = pq.QuantLinear(linear, batch_invariant=True)
        self.moe = pq.QuantMoE(gate_up, down, batch_invariant=True)

    def forward(self, x, ids, weights):
        return self.linear(x), self.moe(x, ids, weights)


class Grouped(nn.Layer):
    """`quantize` and `matmul` themselves, with every option that a saved model names."""

    def __init__(self, rng):
        super().__init__()
        self.weight = integer_weight(rng, "block_fp8", EXPERTS, CHANNELS, HIDDEN)[0]
        for name, tensor in {**self.weight.tensors, "bias": bias(rng, EXPERTS, CHANNELS)}.items():
            tensor.name = name
            self.register_buffer(name, tensor)

    def forward(self, x, offsets):
        return pq.matmul(
            *pq.quantize(x, "block", power_of_two=True),
            self.weight,
            offsets=offsets,
            bias=self.bias,
            out_dtype="float16",
            batch_invariant=True,
            expected_rows=12,
            max_sms=64,
        )


def command(*arguments):
    line = [sys.executable, "-m", "paddle_qgemm.cli", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def save_static(model, prefix, inputs):
    """The first axis of the tokens is dynamic."""
    spec = [
        InputSpec([None, *x.shape[1:]] if x.ndim == 2 else x.shape, x.dtype.name, name)
        for name, x in inputs.items()
    ]
    paddle.jit.save(model, str(prefix), input_spec=spec)
    Path(f"{prefix}.pdiparams.info").unlink(missing_ok=True)


def freeze_layers(rng, folder, format):
    """A static model and a state dict; in mxfp4 also a folder of `save_model`, and its pickle."""
    model, prefix = Model.draw(rng, format), folder / format
    x, rows = (integer_input(rng, *shape, HIDDEN, dtype=FP32) for shape in ([TOKENS], [EXPERTS, 4]))
    arrays = x, *routing(rng, TOKENS, TOTAL_EXPERTS, 2), rows, np.int32([4] * EXPERTS)
    inputs = dict(zip(INPUTS, arrays, strict=True))
    outputs = dict(zip(OUTPUTS, map(download, model(*map(upload, arrays))), strict=True))
    weights = {name: array.astype(FP16) for name, array in model.dequantized().items()}
    np.savez_compressed(f"{prefix}.npz", **inputs, **outputs, **weights)
    paddle.save(model.state_dict(), f"{prefix}.pdparams")
    save_static(model, prefix, inputs)
    if format == "mxfp4":
        pq.save_model(model, folder / "saved_model")
        (folder / "checkpoint.pickle").write_bytes(pickle.dumps(pq.load(folder / "saved_model")))


def freeze_operators(rng, folder):
    # A short run is repeated, so that the files compress.
    run = rng.integers(1, 8, (2, 256))
    x = np.tile(np.abs(integer_input(rng, 2, 256, dtype=FP32)), LONG_K // 256)
    model = LongSum(np.tile(run, LONG_K // 256))
    inputs = {"x": x, "ids": np.zeros((2, 1), np.int32), "weights": np.ones((2, 1), FP32)}
    sums = x.astype(np.float64) @ model.linear.weight.dequantize().T
    products = sums.prod(1, keepdims=True) * 2.0**-8  # so large a gate is its own SiLU
    np.savez_compressed(folder / "long_sum.npz", **inputs, sums=sums, products=products)
    save_static(model, folder / "long_sum", inputs)

    model = Grouped(rng)
    x = integer_input(rng, TOKENS, HIDDEN, dtype=FP32)
    inputs = {"x": x, "offsets": np.int32([0, 5, TOKENS])}
    output = download(model(*map(upload, inputs.values())))
    np.savez_compressed(folder / "grouped.npz", **inputs, output=output)
    save_static(model, folder / "grouped", inputs)


def freeze_shards(rng, folder):
    """mxfp4 experts and an fp8 MLP, on two tensor-parallel times two expert-parallel ranks."""
    hidden, inner, mlp = 32, 192, "model.layers.0.mlp"
    shapes = {f"{mlp}.gate.weight": (EXPERTS, hidden), "model.norm.weight": (hidden,)}
    for parent in "shared_experts", *(f"experts.{e}" for e in range(EXPERTS)):
        shapes |= {f"{mlp}.{parent}.{p}_proj.weight": (inner, hidden) for p in ("gate", "up")}
        shapes[f"{mlp}.{parent}.down_proj.weight"] = hidden, inner
    tensors = {name: (rng.integers(-3, 4, s) / 16).astype(BF16) for name, s in shapes.items()}
    config = {"hidden_size": hidden, "hidden_act": "silu", "swiglu_limit": 0.5}
    options = "--format fp8 --layer-format experts=mxfp4 --tensor-parallel 2 --expert-parallel 2"
    with tempfile.TemporaryDirectory() as source:
        save_file(tensors, f"{source}/model.safetensors", {"format": "pt"})
        Path(source, "config.json").write_text(json.dumps(config))
        command("convert", source, folder / "sharded", *options.split(), "--jobs", 1)

    arrays, facts = {}, []
    for rank in range(RANKS):
        checkpoint = pq.load(folder / "sharded", rank=rank)
        facts.append(facts_of(checkpoint))
        arrays |= {f"{rank}:{name}": array for name, array in arrays_of(checkpoint).items()}
    np.savez_compressed(folder / "sharded.npz", **arrays)
    (folder / "sharded_ranks.json").write_text(json.dumps(facts))


def arrays_of(checkpoint):
    arrays = {name: weight.dequantize() for name, weight in checkpoint.items()}
    return arrays | {name: download(t).astype(FP32) for name, t in checkpoint.tensors.items()}


def facts_of(checkpoint):
    """What the manual says that a `Checkpoint` knows besides its numbers, as JSON holds it."""

    def ends(span):
        return [span.start, span.stop]

    def facts(name, shard):
        return {
            "format": checkpoint[name].format,
            "sources": list(checkpoint.sources[name]),
            "full_shape": list(shard.full_shape),
            "experts": ends(shard.experts),
            "rows": list(map(ends, shard.rows)),
            "columns": ends(shard.columns),
        }

    weights = {name: facts(name, checkpoint.shards[name]) for name in checkpoint}
    return {"layout": checkpoint.layout, "layouts": dict(checkpoint.layouts), "weights": weights}


def freeze_recording(rng, folder):
    """A recording, the fp8 folder that it is of, and the w4a8 one that was calibrated on it."""
    linear = pq.QuantLinear(integer_weight(rng, "fp8", CHANNELS, HIDDEN)[0])
    moe = block(rng, "fp8", activation="geglu_tanh", limit=2.0)
    model = nn.LayerDict({"o_proj": linear, "experts": moe})
    x, (ids, weights) = integer_input(rng, 192, HIDDEN, dtype=FP32), routing(rng, 192, EXPERTS, 2)
    pq.save_model(model, folder / "recorded_model")
    with pq.record(model, folder / "recording"):
        linear(upload(x))
        moe(*map(upload, (x, ids, weights)))
    np.savez_compressed(folder / "recording.npz", x=x, ids=ids, weights=weights)
    options = "--format", "w4a8", "--calibration", folder / "recording"
    command("convert", folder / "recorded_model", folder / "calibrated", *options)
    np.savez_compressed(folder / "calibrated.npz", **arrays_of(pq.load(folder / "calibrated")))


def freeze(folder):
    rng = np.random.default_rng(0)
    folder.mkdir()
    for format in OPTIONS:
        freeze_layers(rng, folder, format)
    freeze_operators(rng, folder)
    freeze_shards(rng, folder)
    freeze_recording(rng, folder)
    names = "sharded", "saved_model", "calibrated"
    reports = {name: json.loads(command("inspect", folder / name, "--json")) for name in names}
    (folder / "reports.json").write_text(json.dumps(reports))


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
