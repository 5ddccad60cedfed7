"""Each layer of a loaded model against NumPy, from the checkpoint's own floating-point weights.

Logits would not do: FP8's rounding turns a nudge of 1e-6 into percents within two layers.
"""

import re
from dataclasses import dataclass

import deployment
import numpy as np
import paddle
import stand_ins
import tiny_models

from paddle_qgemm.formats import QuantizedWeight
from support import reference
from support.layer_cases import as_operand, relative_error
from support.numbers import BF16, BLOCK, FP32
from support.tensors import download, upload

# A GEMM's result is rounded once to bfloat16. An expert's is too, and so is their sum; now and
# then a hidden value also falls on the other side of an FP8 rounding.
LINEAR_ERROR, MOE_ERROR, FLOAT_ERROR = 0.002, 0.005, 1e-5

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "up_gate_proj": ("gate_proj", "up_proj"),
    "qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}


def rounded(weight, format):
    if format is None:
        return weight.astype(np.float64)
    return QuantizedWeight.prune_and_quantize(format, weight).dequantize().astype(np.float64)


@dataclass
class Expected:
    """What one rank's layers must compute."""

    source: tiny_models.Model
    format: str | None
    is_stored: bool = False  # the weights were rounded whole, before they were cut
    exceptions: tuple = ()  # pairs of a pattern and the format of the weights that it finds
    rank: int = 0
    ranks: int = 1
    whole: str = "q_a_proj|kv_a_proj|indexer"  # the weights that no rank cuts

    def format_of(self, name):
        return next((f for pattern, f in self.exceptions if re.search(pattern, name)), self.format)

    def channels(self, name, size):
        if re.search(self.whole, name):
            return np.arange(size)
        if "mlp" in name:
            blocks = np.array_split(np.arange(-(-size // BLOCK)), self.ranks)[self.rank]
            return np.flatnonzero(np.isin(np.arange(size) // BLOCK, blocks))
        parts = self.ranks
        if re.search(r"\.[kv]_proj", name):
            parts = min(parts, tiny_models.KV_HEADS)
        return np.split(np.arange(size), parts)[self.rank * parts // self.ranks]

    def weight(self, name, format):
        """The rank's share in float64. A rank with none has a block of zeros."""
        whole = self.source.tensors[f"{name}.weight"]
        axis = int(name.endswith(("o_proj", "down_proj")))
        channels = self.channels(name, whole.shape[axis])
        if not len(channels):
            return np.zeros(whole.take(range(BLOCK), axis, mode="wrap").shape)
        if self.is_stored:
            return rounded(whole, format).take(channels, axis)
        return rounded(whole.take(channels, axis), format)

    def linear(self, name, x):
        """Returns the layer's result, and the error that it may have."""
        parent, _, last = name.rpartition(".")
        names = [f"{parent}.{part}" for part in _FUSED.get(last, [last])]
        is_float = last == "kv_b_proj" or None in map(self.format_of, names)
        outputs = []
        for part in names:
            format = self.format_of(part)
            weight = self.weight(part, None if is_float and not self.is_stored else format)
            y = (x if is_float else as_operand(x, format)) @ weight.T
            if (bias := self.source.tensors.get(f"{part}.bias")) is not None:
                is_shared = last == "o_proj"  # FastDeploy gives each rank an equal part of it
                own = bias if is_shared else bias[self.channels(part, len(bias))]
                y += own.astype(FP32) / (self.ranks if is_shared else 1)
            outputs.append(y)
        return np.hstack(outputs), FLOAT_ERROR if is_float else LINEAR_ERROR

    def routing(self, name, x):
        block, is_image = name.partition(".mlp.")[0] + ".mlp", ".image." in name
        own = {n: t.astype(FP32) for n, t in self.source.tensors.items() if n.startswith(block)}
        router = own.get(f"{block}.gate.weight{'_1' * is_image}", own.get(f"{block}.router.weight"))
        logits = x.astype(FP32) @ router.T + own.get(f"{block}.router.bias", 0)
        factor = self.source.config.get("routed_scaling_factor")
        scores = 1 / (1 + np.exp(-logits)) if factor else stand_ins.softmax(logits)
        bias = sum(np.atleast_2d(t)[int(is_image)] for n, t in own.items() if "correction" in n)
        ids, weights = stand_ins.top_k(scores, scores + bias, tiny_models.TOP_K)
        return ids, weights * (factor or 1)

    def experts(self, name, x, ids, weights):
        """`x` has been rounded as often as on its way to the experts."""
        first, config = tiny_models.EXPERTS * (".image." in name), self.source.config
        activation = "swiglu_oai" if config["model_type"] == "gpt_oss" else "swiglu"
        activation = "geglu_tanh" if config["hidden_act"] == "gelu" else activation
        out = np.zeros(x.shape)
        for expert in range(tiny_models.EXPERTS):
            tokens, slots = np.nonzero(ids == expert)
            prefix = f"{name.replace('.image.', '.')}.{first + expert}"
            y = np.hstack([self.project(f"{prefix}.{n}_proj", x[tokens]) for n in ("gate", "up")])
            hidden = reference.activate(y.astype(BF16), activation, config.get("swiglu_limit"))
            down = f"{prefix}.down_proj"
            y = self.project(down, as_operand(hidden, self.format_of(down)))
            np.add.at(out, tokens, weights[tokens, slots, None] * y)
        return out

    def project(self, name, x):
        """An expert's projection. The first rank alone adds the bias of down."""
        y = x.astype(np.float64) @ self.weight(name, self.format_of(name)).T
        if (bias := self.source.tensors.get(f"{name}.bias")) is None:
            return y
        if name.endswith("down_proj"):
            return y + bias.astype(FP32) * (self.rank == 0)
        return y + bias[self.channels(name, len(bias))].astype(FP32)

    def moe(self, name, x):
        tokens = as_operand(x, self.format_of(f"{name}.0.gate_proj"))
        return self.experts(name, tokens, *self.routing(name, x)), MOE_ERROR


def assert_close(actual, expected, bound, label):
    __tracebackhide__ = True
    if not expected.any():
        assert actual.shape == expected.shape and not actual.any(), label
        return
    error = relative_error(actual, expected)
    assert error <= bound, f"{label}: relative error {error:.3g}, over {bound}"


def layers_of(model, source):
    """Every projection and every set of experts of the decoder, by its name in the checkpoint."""
    layers = {}
    for name, layer in model.named_sublayers():
        found = re.fullmatch(r"\w+\.((layers|mtp_block).*(_proj|_mqa|\.wq_b|\.wk|\.experts))", name)
        if found and "eh_proj" not in name:
            own = found[1].replace("layers.0.mtp_block", "layers.2")  # GLM's draft
            own = own.replace(".text_fused_moe", "").replace("_fused_moe", "")
            layers[f"{source.root}.{own}"] = layer
    return layers


def check_call(expected, name, x, y):
    compute = expected.moe if name.endswith(".experts") else expected.linear
    assert_close(y, *compute(name, x), name)


def check_forward(model, expected):
    """Runs the model, and checks each layer on the input that it got, before any all-reduce."""
    layers, seen = layers_of(model, expected.source), set()
    for name, layer in layers.items():

        def checked(layer, x, *args, name=name, apply=layer.quant_method.apply, **options):
            y = apply(layer, x, *args, **options)
            check_call(expected, name, download(x), download(y))
            seen.add(name)
            return y

        layer.quant_method.apply = checked
    logits = deployment.logits(model, tiny_models.TOKENS)
    assert seen == layers.keys() and len(seen) >= 4
    return logits


@paddle.no_grad()
def check_each(model, expected, skip="^$"):
    """Checks each layer on a random input, and returns the results."""
    rng, results = np.random.default_rng(0), {}
    layers = layers_of(model, expected.source)
    for name, layer in layers.items():
        if re.search(skip, name):
            continue
        if name.endswith(".experts"):
            width, router = layer.hidden_size, [router_of(model, layer)]
        elif name.endswith("down_proj"):
            width, router = expected.weight(name, None).shape[1], []
        else:
            width, router = layer.input_size, []
        x = rng.standard_normal((9, width)).astype(BF16).astype(FP32)
        results[name] = download(layer.quant_method.apply(layer, upload(x), *router))
        check_call(expected, name, x, results[name])
    assert results
    return results


def router_of(model, experts):
    block = next(b for b in model.sublayers() if b._sub_layers.get("experts") is experts)
    return block.router if hasattr(block, "router") else block.gate
