"""Have each library quantize and save a tiny mixture of experts, and record what it reads back.

    python write.py NAME

It needs PyTorch 2.13 and the library: llmcompressor 0.15 (compressed-tensors 0.20), auto-round
0.16.1, nvidia-modelopt 0.49, or autoawq 0.2.7 with transformers 4.46. Each folder gets the
library's own config and weights, and in read_back.json the digest of each layer as it reads them.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

KEPT = "config.json", "hf_quant_config.json", "model.safetensors"
VOCABULARY = 16
ROUTER, ATTENTION, EXPERTS = "re:.*gate$", "re:.*self_attn.*_proj$", "re:.*experts.*_proj$"


def save_tiny_model(folder, hidden, dtype, family="Qwen3Moe"):
    """Its experts are 256 wide, so that each of two ranks gets a block."""
    torch.manual_seed(0)
    sizes = {"num_experts": 2, "moe_intermediate_size": 256}
    config = getattr(transformers, f"{family}Config")(
        **(sizes if family == "Qwen3Moe" else {"num_local_experts": 2}),
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_experts_per_tok=2,
    )
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    words = models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    tokenizer.save_pretrained(folder)


def layers(folder, key):
    """The tensors of each layer that has `key`, with 16-bit scales widened so that none rounds."""
    state = load_file(folder / "model.safetensors")
    state = {
        n: t.float() if t.dtype in (torch.half, torch.bfloat16) else t for n, t in state.items()
    }
    for name in state:
        if name.endswith(f".{key}"):
            layer = name.removesuffix(key)
            yield layer, {n.removeprefix(layer): t for n, t in state.items() if n.startswith(layer)}


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def autoawq(plain, out):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    save_tiny_model(plain, 64, torch.half, "Mixtral")
    model = AutoAWQForCausalLM.from_pretrained(str(plain))
    samples = torch.randint(VOCABULARY, (4, 32)).tolist()
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    model.quantize(None, settings, calib_data=samples, max_calib_seq_len=32)
    model.save_quantized(str(out))
    return read_awq(out, dequantize_gemm)


def read_awq(out, dequantize_gemm):
    size = quantization_of(out)["group_size"]
    for layer, t in layers(out, "qweight"):
        yield layer, dequantize_gemm(t["qweight"], t["qzeros"], t["scales"], 4, size).T


def autoround(plain, out, format, hidden=64, attention=None, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    save_tiny_model(plain, hidden, torch.half)
    own = {f"model.layers.0.self_attn.{p}_proj": dict(attention) for p in "qkvo" if attention}
    if "scheme" in settings:  # some need samples, for the scales of activations
        settings |= {"dataset": [torch.randint(VOCABULARY, (1, 32))], "seqlen": 32, "nsamples": 1}
        settings |= {"enable_torch_compile": False, "disable_model_free": True}
    rounder = AutoRound(str(plain), iters=0, disable_opt_rtn=True, layer_config=own, **settings)
    rounder.quantize_and_save(str(out), format=format)
    if not (out / "config.json").exists():  # it saves into a subfolder named after the model
        for file in next(out.iterdir()).iterdir():
            file.rename(out / file.name)
    packing = quantization_of(out).get("packing_format", format)
    if "awq" in packing:
        yield from read_awq(out, dequantize_gemm)
        return
    if "llm_compressor" in packing:
        yield from read_autoround_floats(out, settings["scheme"])
    for layer, t in layers(out, "qweight"):
        used = settings | (attention or {}) if "self_attn" in layer else settings
        k, n = 32 * len(t["qweight"]) // used["bits"], t["scales"].shape[1]
        kind = qlinear_torch_zp if "gptq" in packing else qlinear_torch
        linear = kind.QuantLinear(used["bits"], used["group_size"], k, n, False)
        for key in ("qweight", "qzeros", "scales"):  # its g_idx is in order
            setattr(linear, key, t[key])
        yield layer, linear(torch.eye(k)).T


def read_autoround_floats(out, scheme):
    from auto_round.experimental import qmodules
    from auto_round.schemes import PRESET_SCHEMES

    for layer, t in layers(out, "weight_scale"):
        config, (n, groups) = PRESET_SCHEMES[scheme], t["weight_scale"].shape
        linear = getattr(qmodules, f"{scheme}QuantLinear")(groups * config.group_size, n, config)
        for key, tensor in t.items():
            setattr(linear, key, tensor)
        yield layer, linear.dequant_weight_online().bfloat16()  # as its forward pass casts it


def llmcompressor(plain, out, hidden=64, **groups):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    save_tiny_model(plain, hidden, torch.bfloat16)
    schemes = {}
    for name, (preset, changes) in groups.items():
        scheme = preset_name_to_scheme(preset, [EXPERTS if name == "experts" else ATTENTION])
        scheme.weights = scheme.weights.model_copy(update=changes)
        schemes[name] = scheme
    recipe = QuantizationModifier(config_groups=schemes, ignore=["lm_head", ROUTER])
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    oneshot(model=str(plain), processor=tokenizer, recipe=recipe, output_dir=str(out))
    stated = QuantizationConfig.model_validate(quantization_of(out)).config_groups.values()
    for layer, t in layers(out, "weight_scale"):
        (scheme,) = (s for s in stated if ("experts" in layer) == ("experts" in s.targets[0]))
        reader = BaseCompressor.get_value_from_registry(scheme.format)
        yield layer, reader.decompress(t, scheme)["weight"]


def modelopt(plain, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    save_tiny_model(plain, 64, torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda m: m(torch.randint(VOCABULARY, (4, 32))))
    export_hf_checkpoint(model, export_dir=out)
    for layer, t in layers(out, "weight_scale_2"):
        n, pairs = t["weight"].shape
        weight = NVFP4QTensor(torch.Size([n, 2 * pairs]), torch.float32, t["weight"])
        scales = {"scale": t["weight_scale"], "double_scale": t["weight_scale_2"]}
        yield layer, weight.dequantize(torch.float32, block_sizes={-1: 16}, **scales)


def rounded(format, bits, group_size, sym, **more):
    return partial(autoround, format=format, bits=bits, group_size=group_size, sym=sym, **more)


WRITERS = {
    "awq": autoawq,
    "gptq_mixed": rounded("auto_gptq", 4, 128, True, hidden=128, attention={"bits": 8}),
    "gptq_zero_points": rounded(
        "auto_gptq", 4, 32, False, hidden=32, attention={"bits": 8, "group_size": -1}
    ),
    "gptq_3_bits": rounded("auto_gptq", 3, 32, True, hidden=32),
    "autoround": rounded("auto_round", 4, 64, False, attention={"group_size": 32}),
    "autoround_gptq": rounded("auto_round:auto_gptq", 4, 32, True, hidden=32),
    "autoround_awq": rounded("auto_round:auto_awq", 4, 32, False, hidden=32),
    "autoround_nvfp4": partial(autoround, format="auto_round", scheme="NVFP4", hidden=32),
    "autoround_mxfp4": partial(autoround, format="auto_round", scheme="MXFP4", hidden=32),
    "autoround_mxfp8": partial(autoround, format="auto_round", scheme="MXFP8", hidden=32),
    "ct_int4": partial(
        llmcompressor, experts=("W4A16", {"group_size": 32}), attention=("W8A8", {}), hidden=32
    ),
    "ct_zero_points": partial(
        llmcompressor,
        experts=("W4A16_ASYM", {"group_size": 64}),
        attention=("W4A16_ASYM", {"num_bits": 8, "strategy": "channel", "group_size": None}),
    ),
    "ct_fp8_activations": partial(
        llmcompressor, experts=("W4AFP8", {}), attention=("W8A16", {}), hidden=128
    ),
    "ct_nvfp4": partial(
        llmcompressor, experts=("NVFP4A16", {}), attention=("NVFP4A16", {}), hidden=32
    ),
    "ct_mxfp8": partial(llmcompressor, experts=("MXFP8A16", {}), attention=("MXFP8A16", {})),
    "modelopt_nvfp4": modelopt,
}


def digest(weight):
    numbers = weight.detach().float().contiguous().numpy() + 0  # with no negative zeros
    return [str(weight.dtype).removeprefix("torch."), hashlib.sha256(numbers.data).hexdigest()[:16]]


def write(name):
    home = Path(__file__).with_name(name)
    with tempfile.TemporaryDirectory() as scratch:
        plain, out = Path(scratch, "plain"), Path(scratch, "out")
        digests = {f"{layer}weight": digest(weight) for layer, weight in WRITERS[name](plain, out)}
        home.mkdir(exist_ok=True)
        for file in filter(Path.exists, (out / file for file in KEPT)):
            shutil.copyfile(file, home / file.name)
        config = (home / "config.json").read_text().replace(str(plain), "tiny")
    (home / "config.json").write_text(config)
    lines = (f"  {json.dumps(layer)}: {json.dumps(own)}" for layer, own in sorted(digests.items()))
    (home / "read_back.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(sys.argv[1])  # one for each process, since the libraries patch transformers
