"""What release 0.1.0 stored, and the model that it came from.

The files in data/0.1.0 are never written again. This file wrote them, with that release's package
and unittests/ on PYTHONPATH.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle.static import InputSpec

import paddle_qgemm as pq
from support.layer_cases import integer_input, integer_weight, routing
from support.numbers import FP16, FP32
from support.tensors import download, upload

DATA = Path(__file__).parent / "data" / "0.1.0"
FORMATS = "sparse_fp8", "fp8", "block_fp8", "w4a8"
SHAPES = {"linear": (24, 136), "gate_up": (2, 160, 72), "down": (2, 72, 80)}
FIRST_EXPERT, TOTAL_EXPERTS = 1, 3
INPUTS = ("x", "tokens", "ids", "weights")
OUTPUTS = ("linear_output", "moe_output")


class Model(paddle.nn.Layer):
    """The layers lie side by side, so that each gets inputs whose first GEMM is exact."""

    def __init__(self, rng, format):
        super().__init__()
        linear, gate_up, down = (integer_weight(rng, format, *s)[0] for s in SHAPES.values())
        bias = upload(rng.integers(-9, 9, linear.shape[0]).astype(FP32))
        self.linear = pq.QuantLinear(linear, bias, promote=format == "fp8", batch_invariant=True)
        self.moe = pq.QuantMoE(
            gate_up, down, first_expert=FIRST_EXPERT, total_experts=TOTAL_EXPERTS
        )

    def forward(self, x, tokens, ids, weights):
        return self.linear(x), self.moe(tokens, ids, weights)

    def dequantized(self):
        layers = self.linear, self.moe.gate_up, self.moe.down
        return {name: layer.weight.dequantize() for name, layer in zip(SHAPES, layers, strict=True)}


def freeze(folder):
    rng = np.random.default_rng(0)
    for format in FORMATS:
        model, prefix = Model(rng, format), folder / format
        rows = [integer_input(rng, 24, SHAPES[n][-1], dtype=FP32) for n in ("linear", "gate_up")]
        inputs = dict(zip(INPUTS, (*rows, *routing(rng, 24, TOTAL_EXPERTS, 2)), strict=True))
        outputs = dict(
            zip(OUTPUTS, map(download, model(*map(upload, inputs.values()))), strict=True)
        )
        weights = {name: array.astype(FP16) for name, array in model.dequantized().items()}
        spec = [InputSpec([None, x.shape[1]], x.dtype.name, name) for name, x in inputs.items()]
        paddle.save(model.state_dict(), f"{prefix}.pdparams")
        paddle.jit.save(model, str(prefix), input_spec=spec)
        bias = download(model.linear.bias)
        np.savez_compressed(f"{prefix}.npz", **inputs, **outputs, **weights, bias=bias)
        if format == "w4a8":  # Paddle cannot unpickle FP8
            with tempfile.TemporaryDirectory() as saved:
                pq.save({"linear": model.linear.weight}, saved)
                (folder / "checkpoint.pickle").write_bytes(pickle.dumps(pq.load(saved)))


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
