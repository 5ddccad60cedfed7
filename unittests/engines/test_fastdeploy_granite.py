"""A real MoE through FastDeploy. It has no Granite, so the weights are recast as an ERNIE's."""

import json

import deployment
import numpy as np
import paddle
import pytest
import stand_ins
import tiny_models
from safetensors.numpy import load_file, save_file

import paddle_qgemm as pq
from support import models
from support.numbers import FP32

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.slow,
    pytest.mark.usefixtures("fastdeploy"),
]

FORMAT = "block_fp8"
TEXT = (
    "A lighthouse is a tower with a bright lamp at the top, which warns ships of rocks and helps "
    "them to find the way into a harbour at night. In the past a keeper lived there, and his job "
    "was to keep the lamp burning. Today almost all lighthouses are automatic."
)


def write_as_ernie(source, folder):
    """Granite's four multipliers fold into its weights, and ERNIE pairs neighbours for rotary."""
    config = json.loads((source / "config.json").read_text())
    head = config["hidden_size"] // config["num_attention_heads"]
    residual, tensors = config["residual_multiplier"], {}
    for name, weight in load_file(source / "model.safetensors").items():
        mlp = f"{name.partition('.block_sparse_moe')[0]}.mlp"
        if "q_proj" in name:
            weight = (weight * config["attention_multiplier"] * head**0.5).astype(weight.dtype)
        if "q_proj" in name or "k_proj" in name:
            halves = weight.reshape(-1, 2, head // 2, weight.shape[1])
            tensors[name] = halves.swapaxes(1, 2).reshape(weight.shape)
        elif "put_linear" in name:
            parts = ("gate", "up") if "input" in name else ("down",)
            for expert, matrix in enumerate(weight):
                names = [f"{mlp}.experts.{expert}.{part}_proj.weight" for part in parts]
                tensors |= zip(names, np.split(matrix, len(parts)), strict=True)
        elif "router" in name:
            tensors[f"{mlp}.gate.weight"] = weight
        elif "embed_tokens" in name:
            tensors["lm_head.weight"] = weight
            tensors[name] = weight.astype(FP32) * FP32.type(
                config["embedding_multiplier"] / residual
            )
        elif name == "model.norm.weight":
            tensors[name] = weight.astype(FP32) / FP32.type(config["logits_scaling"])
        else:
            tensors[name] = weight
    config |= {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "model_type": "ernie4_5_moe",
        "moe_num_experts": config.pop("num_local_experts"),
        "moe_intermediate_size": config["intermediate_size"],
        "moe_num_shared_experts": 0,
        "moe_layer_start_index": 0,
        "moe_use_aux_free": False,
        "rms_norm_eps": config["rms_norm_eps"] / residual**2,
        "tie_word_embeddings": False,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return config


def logits_of_our_layers(weights, config, tokens):
    """The same decoder from `pq.load`, `QuantLinear` and `QuantMoE`, with nothing of FastDeploy."""

    def plain(name):
        return weights.tensors[f"{name}.weight"].astype("float32")

    def norm(name, x, residual):
        return stand_ins.rms_norm(x, plain(name), config["rms_norm_eps"], residual)

    def linear(name, x):
        return pq.QuantLinear(weights[f"{name}.weight"])(x)

    head = config["hidden_size"] // config["num_attention_heads"]
    positions = np.arange(len(tokens))
    x, residual = plain("model.embed_tokens")[paddle.to_tensor(tokens)], None
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        x, residual = norm(f"{layer}.input_layernorm", x, residual)
        q, k, v = (
            linear(f"{layer}.self_attn.{n}_proj", x)
            .numpy()
            .reshape(len(x), -1, head)
            .swapaxes(0, 1)
            for n in "qkv"
        )
        q, k = (stand_ins.rotate(each, positions, config["rope_theta"], False) for each in (q, k))
        x = paddle.to_tensor(stand_ins.attend(q, k, v, positions, head**-0.5))
        x = linear(f"{layer}.self_attn.o_proj", x)
        x, residual = norm(f"{layer}.post_attention_layernorm", x, residual)
        scores = paddle.matmul(x, plain(f"{layer}.mlp.gate").T.contiguous())
        chosen = stand_ins.moe_topk_select(scores, None, config["num_experts_per_tok"], True, False)
        stacks = (weights[f"{layer}.mlp.experts.{n}_proj.weight"] for n in ("gate_up", "down"))
        x = pq.QuantMoE(*stacks)(x, *chosen)
    return paddle.matmul(
        norm("model.norm", x, residual)[0], plain("lm_head").T.contiguous()
    ).numpy()


def perplexity(logits, tokens):
    probabilities = stand_ins.softmax(logits[:-1].astype(np.float64))
    return np.exp(-np.log(probabilities[np.arange(len(tokens) - 1), tokens[1:]]).mean())


def test_granite_answers_and_predicts_as_through_our_own_layers(tmp_path):
    from tokenizers import Tokenizer

    source = models.whole_folder(models.GRANITE)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    config = write_as_ernie(source, tmp_path / "ernie")
    model = deployment.load(tmp_path / "ernie", tiny_models.flag(FORMAT))

    new, answer = tokenizer.encode("The capital of France is").ids, []
    attention = stand_ins.Attention()
    for _ in range(6):
        new = [int(deployment.logits(model, new, attention)[-1].argmax())]
        answer += new
    assert "Paris" in tokenizer.decode(answer)

    tokens = tokenizer.encode(TEXT).ids
    served = perplexity(deployment.logits(model, tokens), tokens)
    packed = pq.load(tiny_models.convert(tmp_path / "ernie", tmp_path / "packed", FORMAT))
    own = perplexity(logits_of_our_layers(packed, config, tokens), tokens)
    print(
        f"{tokenizer.decode(answer)!r}; perplexity {served:.6f} and {own:.6f}, {len(tokens)} tokens"
    )
    assert served == pytest.approx(own, rel=1e-5)
    assert served < 20  # chance is 49,155
