"""examples/granite.py from end to end, on a Granite of one narrow layer."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

pytestmark = pytest.mark.host

EXAMPLES = Path(__file__).parents[1] / "examples"
WORDS, HIDDEN, INNER, EXPERTS = 50, 64, 32, 4


def write_granite(folder, rng, tokenizers):
    shapes = {
        "embed_tokens": (WORDS, HIDDEN),
        "norm": (HIDDEN,),
        "layers.0.input_layernorm": (HIDDEN,),
        "layers.0.post_attention_layernorm": (HIDDEN,),
        **{f"layers.0.self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"},
        **{f"layers.0.self_attn.{name}_proj": (HIDDEN // 2, HIDDEN) for name in "kv"},
        "layers.0.block_sparse_moe.router.layer": (EXPERTS, HIDDEN),
        "layers.0.block_sparse_moe.input_linear": (EXPERTS, 2 * INNER, HIDDEN),
        "layers.0.block_sparse_moe.output_linear": (EXPERTS, HIDDEN, INNER),
    }
    tensors = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    config = {
        "hidden_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 2,
        "rope_theta": 1e4,
        "rms_norm_eps": 1e-6,
        "eos_token_id": 0,
        "embedding_multiplier": 12,
        "attention_multiplier": 1 / 64,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.models.WordLevel({str(word): word for word in range(WORDS)}, "1")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.slow
def test_calibration_brings_the_pruned_model_nearer(tmp_path, rng, monkeypatch, capsys):
    write_granite(tmp_path / "granite", rng, pytest.importorskip("tokenizers"))
    for name in "text", "other":
        (tmp_path / name).write_text(" ".join(map(str, rng.integers(0, WORDS, 2048))))
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "granite.py"))
    work, source = tmp_path / "work", str(tmp_path / "granite")
    example["main"](tmp_path / "text", work, tmp_path / "other", source=source)

    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[-5:]]
    assert names == list(example["RECIPES"])
    states = {name: example["Granite"](work / name)(list(range(WORDS))).numpy() for name in names}
    errors = {name: np.linalg.norm(state - states["block_fp8"]) for name, state in states.items()}
    assert errors["sparse-calibrated"] < 0.7 * errors["sparse-magnitude"]
    assert errors["w4a8-calibrated"] < errors["w4a8-rounding"]
