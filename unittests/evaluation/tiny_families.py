"""Tiny random models that transformers itself writes, and the commands to run on them."""

import json
import math

import numpy as np
import tokenizers
import torch
import transformers

from support.command import succeed

WORDS, WINDOW = 96, 32
TEMPLATE = "{% for m in messages %}{{ m['role'] }} {{ m['content'] }} end {% endfor %}"
_SPECIAL = ["unknown", "begin", "end", "user", "assistant"]

_COMMON = {
    "vocab_size": WORDS,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "n_group": 2,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "deepseek_v3": _GROUPED
    | {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 32}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16},
    "glm4_moe": _GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
    # Its down is square, as in the real model, so no shape shows how that lies.
    "gpt_oss": _LOCAL | {"intermediate_size": 128, "head_dim": 32, "sliding_window": 8},
    "mixtral": _LOCAL | {"intermediate_size": 256},
    "granitemoe": _LOCAL | {"logits_scaling": 3.0, "tie_word_embeddings": True},
}
FAMILIES = MIXTURES | {
    "llama": {},
    "gpt2": {"max_position_embeddings": 128},  # whose weights are [K, N]
    "llama4_text": _LOCAL | {"head_dim": 32, "intermediate_size": 128, "intermediate_size_mlp": 64},
}


def build(family, seed=0, **changes):
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():  # many would start as zeros
        is_gain = "norm" in name or ".ln_" in name
        tensor.normal_(float(is_gain and name.endswith("weight")), 0.07)
    return model.eval()


def save(family, folder, seed=0, **changes):
    build(family, seed, **changes).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder, begins=False, template=TEMPLATE):
    words = _SPECIAL + [str(word) for word in range(len(_SPECIAL), WORDS)]
    numbers = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "unknown"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if begins:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "begin $A", special_tokens=[("begin", 1)]
        )
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="begin", chat_template=template
    )
    made.save_pretrained(folder)
    return made


def write_text(path, tokens, seed=0):
    ids = np.random.default_rng(seed).integers(len(_SPECIAL), WORDS, tokens)
    path.write_text(" ".join(map(str, ids)))
    return path


def windows_of(text, tokens):
    return torch.tensor(list(map(int, text.read_text().split()[:tokens]))).view(-1, WINDOW)


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    return model.requires_grad_(False)


def perplexity(logits, windows):
    predicted, following = logits[:, :-1].flatten(0, 1), windows[:, 1:].flatten()
    return math.exp(torch.nn.functional.cross_entropy(predicted, following))


def convert(source, folder, format, *options):
    pruning = ("--prune", "magnitude") if format == "sparse_fp8" else ()
    succeed("convert", source, folder, "--format", format, "--jobs", 1, *pruning, *options)
    return folder


def evaluate(text, *arguments, tokens=256):
    options = "--text", text, "--tokens", tokens, "--window", WINDOW, "--json"
    return json.loads(succeed("evaluate", *arguments, *options).stdout)
