"""A model that is run a layer at a time, against transformers' own forward pass."""

import json
import shutil
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("paddle_qgemm.evaluation")

import torch
import transformers
from safetensors.numpy import load_file, save_file
from tiny_families import FAMILIES, convert, load, windows_of

from paddle_qgemm.evaluation import architecture, matching, streaming
from paddle_qgemm.evaluation.stored import open_model
from paddle_qgemm.formats import QuantizedWeight
from paddle_qgemm.storage.names import role_of
from support.command import succeed

pytestmark = pytest.mark.host

WRITTEN = Path(__file__).parents[1] / "convert/data/written"


def streamed(source, folder=None, **options):
    empty = architecture.empty_model(source, trust_remote_code=False)
    stored = open_model(str(folder or source), **options)
    return streaming.StreamedModel(empty, stored, torch.device("cpu"))


def logits_of(model, windows):
    batches = streaming.batches_of(windows.tolist())
    with model.opened():
        outputs = model.run(batches, lambda tokens: None)
        return torch.cat([model.logits(*pair) for pair in zip(batches, outputs, strict=True)])


def assert_same(logits, expected):
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=1e-5)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(streaming, "_BATCH_TOKENS", 64)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers(saved, text, family):
    model, windows = streamed(saved(family)), windows_of(text, 160)
    assert not model.matching.unused
    assert_same(logits_of(model, windows), load(saved(family))(windows).logits)


def test_a_model_that_also_takes_images_runs_on_text(text, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    config = transformers.Mistral3Config(
        text_config=sizes | {"model_type": "mistral", "vocab_size": 96},
        vision_config=sizes | {"model_type": "pixtral"},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    model.save_pretrained(tmp_path)
    windows = windows_of(text, 128)
    assert_same(logits_of(streamed(tmp_path), windows), model(windows).logits)


@pytest.mark.parametrize("pass_tokens, reads", [(1024, 1), (128, 2)])
def test_one_layer_is_held_and_each_is_read_once_a_pass(
    saved, text, monkeypatch, pass_tokens, reads
):
    monkeypatch.setattr(streaming, "_PASS_TOKENS", pass_tokens)
    model, make, made = streamed(saved("qwen3_moe")), matching.Assembly.make, []

    def watched(assembly, *arguments):
        layer = assembly.target.split(".")[2] if ".layers." in assembly.target else None
        assert {own for own, _, memory in made if memory()} <= {None, layer}
        tensors = make(assembly, *arguments)
        made.extend((layer, name, weakref.ref(t.untyped_storage())) for name, t in tensors.items())
        return tensors

    monkeypatch.setattr(matching.Assembly, "make", watched)
    windows = windows_of(text, 256)
    assert_same(logits_of(model, windows), load(saved("qwen3_moe"))(windows).logits)
    names = [name for layer, name, _ in made if layer]
    assert {names.count(name) for name in names} == {reads}
    assert all(parameter.is_meta for parameter in model.model.parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_gives_each_weight_its_place(saved, tmp_path, family):
    """FP8 leaves about 3% of error, and any other order or orientation about 140%."""
    model = streamed(saved(family), convert(saved(family), tmp_path / "folder", "fp8"))
    assert not model.matching.unused
    errors = [
        float((model.read(name) - tensor).norm() / tensor.norm())
        for name, tensor in load(saved(family)).state_dict().items()
    ]
    assert 0.02 < max(errors) < 0.04


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("format", ["block_fp8", "w4a16_g32"])
def test_shards_are_put_together(saved, tmp_path, family, format):
    source, ranks = saved(family), ("--tensor-parallel", 3, "--expert-parallel", 2)
    whole = streamed(source, convert(source, tmp_path / "whole", format))
    cut = streamed(source, convert(source, tmp_path / "cut", format, *ranks))
    for name in whole.matching.assemblies:
        assert torch.equal(cut.read(name), whole.read(name)), name


@pytest.mark.parametrize(
    "name", ["awq", "gptq_mixed", "autoround", "ct_zero_points", "modelopt_nvfp4"]
)
def test_other_programs_checkpoints_run_as_their_repacked_folders_do(tmp_path, name):
    succeed("convert", WRITTEN / name, tmp_path / "folder", "--jobs=1")
    source, folder = streamed(WRITTEN / name), streamed(WRITTEN / name, tmp_path / "folder")
    assert not source.matching.unused
    for key in source.matching.assemblies:
        assert torch.equal(source.read(key), folder.read(key)), key
    windows = torch.arange(16).view(2, 8)
    expected = logits_of(source, windows)
    assert 0 < (logits_of(folder, windows) - expected).norm() < 0.02 * expected.norm()


def rewritten(source, folder, tensors, writer="pt", **config):
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", {"format": writer})
    fields = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | config))
    return folder


def test_a_block_fp8_source_is_read_as_its_floats(saved, text, tmp_path):
    source = saved("deepseek_v3")
    tensors = load_file(source / "model.safetensors")
    floats = dict(tensors)
    for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
        weight = QuantizedWeight.quantize("block_fp8", tensors[name])
        tensors[name], tensors[f"{name}_scale_inv"] = weight.values, weight.scales
        floats[name] = weight.dequantize()
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    fp8 = rewritten(source, tmp_path / "fp8", tensors, quantization_config=settings)
    expected, windows = load(rewritten(source, tmp_path / "floats", floats)), windows_of(text, 64)
    assert_same(logits_of(streamed(fp8), windows), expected(windows).logits)


def test_gpt_oss_is_read_from_its_mxfp4_blocks(saved, text, tmp_path, rng):
    source = saved("gpt_oss")
    tensors = load_file(source / "model.safetensors")
    floats = dict(tensors)
    for name in [name for name in tensors if tensors[name].ndim == 3]:
        experts, k, n = tensors.pop(name).shape
        codes = rng.integers(16, size=(experts, n, k // 32, 32), dtype=np.uint8)
        exponents = rng.integers(-7, -4, codes.shape[:-1])
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = (exponents + 127).astype(np.uint8)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        floats[name] = np.ldexp(values, exponents[..., None]).reshape(experts, n, k).swapaxes(1, 2)
        floats[name] = np.ascontiguousarray(floats[name], np.float32)
    settings = {"quant_method": "mxfp4"}
    mxfp4 = rewritten(source, tmp_path / "mxfp4", tensors, quantization_config=settings)
    expected, windows = load(rewritten(source, tmp_path / "floats", floats)), windows_of(text, 64)
    assert_same(logits_of(streamed(mxfp4), windows), expected(windows).logits)
    folder = streamed(mxfp4, convert(mxfp4, tmp_path / "folder", "mxfp4"))
    for name, tensor in expected.state_dict().items():
        assert torch.equal(folder.read(name), tensor), name


@pytest.mark.parametrize("order", ["sections", "kv_groups"])
def test_a_checkpoint_in_paddles_layout_is_turned_and_unfused(saved, text, tmp_path, order):
    source = saved("ernie4_5_moe")
    tensors = load_file(source / "model.safetensors")
    for name in list(tensors):
        if role_of(name) == "q":
            parts = [tensors.pop(name.replace("q_proj", f"{role}_proj")) for role in "qkv"]
            groups = 2 if order == "kv_groups" else 1
            fused = np.concatenate([part.reshape(groups, -1, 128) for part in parts], 1)
            tensors[name.replace("q_proj", "qkv_proj")] = fused.reshape(-1, 128)
        elif role_of(name) == "gate":
            parts = [tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))]
            tensors[name.replace("gate_proj", "up_gate_proj")] = np.concatenate(parts)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name.endswith("weight") and "embed" not in name:
            tensors[name] = np.ascontiguousarray(tensor.T)
    paddle = rewritten(source, tmp_path / "paddle", tensors, writer="pd")
    with pytest.raises(ValueError, match="pass --qkv-order"):
        streamed(paddle)
    windows = windows_of(text, 64)
    assert_same(logits_of(streamed(paddle, qkv_order=order), windows), load(source)(windows).logits)
    folder = streamed(paddle, convert(paddle, tmp_path / "folder", "fp8", "--qkv-order", order))
    for name, tensor in load(source).state_dict().items():
        assert (folder.read(name) - tensor).norm() < 0.04 * tensor.norm(), name
