"""Unquantized sources: every container and orientation gives the same packed weights."""

import json
import os
import pickle

import huggingface_hub
import numpy as np
import paddle
import pytest
from checkpoints import (
    EXPERTS,
    LAYER,
    assert_same_weights,
    contents,
    convert,
    format_options,
    moe_model,
    normal,
    read,
    refusal,
    rounded,
    stacked,
    write_source,
)

from paddle_qgemm import formats
from paddle_qgemm.convert import slabs
from support.command import run

pytestmark = pytest.mark.host

KEPT = ("embed_tokens.weight", "lm_head.weight", "input_layernorm.weight", "mlp.gate.weight")


def expected_weights(tensors, format):
    weights = {name: tensor for name, tensor in tensors.items() if "self_attn" in name}
    weights[f"{EXPERTS}.gate_up_proj.weight"] = stacked(tensors, "gate_proj", "up_proj")
    weights[f"{EXPERTS}.down_proj.weight"] = stacked(tensors, "down_proj")
    return {name: rounded(weight, format) for name, weight in weights.items()}


def as_paddle_stores_them(tensors):
    """[K, N], gate and up fused, and bfloat16 as uint16."""
    fused = {
        name.replace("gate_proj", "up_gate_proj"): np.concatenate(
            [tensor, tensors[name.replace("gate_proj", "up_proj")]]
        )
        for name, tensor in tensors.items()
        if "gate_proj" in name
    }
    rest = {n: t for n, t in tensors.items() if "gate_proj" not in n and "up_proj" not in n}
    return {n: (t if "embed" in n else t.T).view(np.uint16) for n, t in (fused | rest).items()}


@pytest.mark.parametrize("slab_weights", [1, slabs.SLAB_WEIGHTS])
@pytest.mark.parametrize("format", formats.NAMES)
def test_experts_are_stacked_and_fused_and_the_rest_is_copied(
    tmp_path, rng, monkeypatch, format, slab_weights
):
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", slab_weights)
    tensors, config = moe_model(rng, experts=11, inner=128 if format == "block_fp8" else 200)
    source = write_source(tmp_path / "source", tensors, config, shards=3)
    convert(source, tmp_path / "out", *format_options(format))
    weights, entries, copies = read(tmp_path / "out")
    assert_same_weights(weights, expected_weights(tensors, format))
    assert_same_weights(copies, {name: t for name, t in tensors.items() if name.endswith(KEPT)})
    assert entries[f"{EXPERTS}.gate_up_proj.weight"].sources[3:5] == (
        f"{EXPERTS}.1.up_proj.weight",
        f"{EXPERTS}.2.gate_proj.weight",
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("entry", ["", "model.safetensors", "model.safetensors.index.json"])
def test_a_folder_a_file_and_an_index(tmp_path, rng, entry, dtype):
    tensors, config = moe_model(rng)
    tensors = {name: tensor.astype(dtype) for name, tensor in tensors.items()}
    source = write_source(tmp_path / "source", tensors, config, shards=2 if "index" in entry else 1)
    convert(source / entry, tmp_path / "out", "--format", "fp8")
    assert_same_weights(read(tmp_path / "out")[0], expected_weights(tensors, "fp8"))


def test_mixtral_names(tmp_path, rng):
    tensors, config = moe_model(rng)
    renamed = {
        name.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3"): tensor
        for name, tensor in tensors.items()
    }
    convert(write_source(tmp_path / "source", renamed, config), tmp_path / "out", "--format", "fp8")
    assert_same_weights(read(tmp_path / "out")[0], expected_weights(tensors, "fp8"))


@pytest.mark.parametrize("container", ["safetensors", "tensors", "arrays", "protocol 3", "index"])
def test_paddle_checkpoints(tmp_path, rng, monkeypatch, container):
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 1)
    tensors, config = moe_model(rng)
    state = as_paddle_stores_them(tensors)
    source = tmp_path / "source"
    if container == "safetensors":
        write_source(source, state, config, writer="np")
    elif container == "tensors":
        state = {name: paddle.to_tensor(np.ascontiguousarray(a)) for name, a in state.items()}
        paddle.save(state, str(source / "model_state.pdparams"))
    else:  # transposed arrays, which are pickled in Fortran order
        paddle.save(state, str(source / "a.pdparams"), protocol=3 if "3" in container else 4)
    if container == "index":
        index = {"weight_map": dict.fromkeys(state, "a.pdparams")}
        (source / "model_state.pdparams.index.json").write_text(json.dumps(index))
    report = convert(source, tmp_path / "out", "--format", "w4a8")
    weights, _, copies = read(tmp_path / "out")
    assert_same_weights(weights, expected_weights(tensors, "w4a8"))
    assert report["layout"] == "kn"
    np.testing.assert_array_equal(
        copies["lm_head.weight"], tensors["lm_head.weight"].T, strict=True
    )


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"weight": MakesFolder()}, 4))
    assert "mkdir" in refusal("convert", tmp_path / "a.pdparams", tmp_path / "o", "--format", "fp8")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_parameters_are_oriented_apart_from_linear_layers(tmp_path, rng, transposed):
    q, gate_up, down = normal(rng, 64, 128), normal(rng, 2, 128, 128), normal(rng, 2, 128, 64)
    weights = {f"{EXPERTS}.gate_up_proj": gate_up, f"{EXPERTS}.down_proj": down}
    tensors = {name: w.swapaxes(1, 2) if transposed else w for name, w in weights.items()}
    tensors[f"{LAYER}.q_proj.weight"] = weights[f"{LAYER}.q_proj.weight"] = q
    source = write_source(tmp_path / "source", tensors, {"hidden_size": 128})
    convert(source, tmp_path / "out", "--format", "fp8")
    assert_same_weights(
        read(tmp_path / "out")[0], {n: rounded(w, "fp8") for n, w in weights.items()}
    )


def test_biases_show_that_gpt2_is_transposed_though_pytorch_wrote_it(tmp_path, rng):
    shapes = {"c_attn.weight": (32, 96), "c_attn.bias": (96,), "c_proj.weight": (32, 32)}
    tensors = {name: normal(rng, *shape) for name, shape in shapes.items()}
    convert(write_source(tmp_path / "source", tensors), tmp_path / "out", "--format", "fp8")
    expected = {name: rounded(t.T, "fp8") for name, t in tensors.items() if t.ndim == 2}
    assert_same_weights(read(tmp_path / "out")[0], expected)


def test_an_ambiguous_orientation_needs_the_flag(tmp_path, rng):
    weight = normal(rng, 64, 64)
    source = write_source(
        tmp_path / "s", {"q_proj.weight": weight}, {"hidden_size": 64}, writer=None
    )
    line = refusal("convert", source, tmp_path / "out", "--format", "fp8")
    assert "q_proj.weight" in line and "--layout" in line
    for layout, logical in (("nk", weight), ("kn", weight.T)):
        convert(source, tmp_path / layout, "--format", "fp8", "--layout", layout)
        assert_same_weights(read(tmp_path / layout)[0], {"q_proj.weight": rounded(logical, "fp8")})


def test_contradicting_shapes_need_the_flag(tmp_path, rng):
    tensors = {"q_proj.weight": normal(rng, 32, 64), "k_proj.weight": normal(rng, 64, 32)}
    source = write_source(tmp_path / "source", tensors, {"hidden_size": 64})
    assert "--layout" in refusal("convert", source, tmp_path / "out", "--format", "fp8")


def test_tensors_that_are_not_linear_layers_are_copied(tmp_path, rng):
    others = {
        "conv1d.weight": normal(rng, 8, 1, 4),
        "mask": np.full((4, 4), -np.inf, np.float32),
        "step": np.array(7),
        "empty.weight": np.zeros((0, 4), np.float32),
    }
    source = write_source(tmp_path / "source", others | {"fc.weight": normal(rng, 1, 1)})
    convert(source, tmp_path / "out", "--format", "w4a8")
    assert_same_weights(read(tmp_path / "out")[2], others)


def test_config_and_tokenizer_files_are_copied_and_other_weights_are_not(tmp_path, rng):
    source = write_source(tmp_path / "source", *moe_model(rng))
    wanted = ["tokenizer.json", "tokenizer.model", "merges.txt", "generation_config.json"]
    wanted += ["tekken.json", "modeling.py", "MODEL_LICENSE"]
    (source / "original").mkdir()
    for name in [*wanted, "pytorch_model.bin", "consolidated.safetensors", "._model.safetensors"]:
        (source / name).write_text(name)
    result = run("convert", source, tmp_path / "out", "--format", "fp8")
    assert "consolidated.safetensors" in result.stderr
    assert f"not copied from {source}: original, pytorch_model.bin\n" in result.stderr
    copied = {p: data for p, data in contents(tmp_path / "out").items() if "qgemm" not in p.name}
    assert {path.name for path in copied} == {*wanted, "config.json"}
    assert copied.items() <= contents(source).items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_other_programs_save_it(tmp_path, rng, encoding):
    tensors, config = moe_model(rng)
    config = {key: float(size) for key, size in config.items()}
    source = write_source(tmp_path / "source", tensors, config, shards=2, writer=None)
    for path in source.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    convert(source, tmp_path / "out", "--format", "fp8")
    assert_same_weights(read(tmp_path / "out")[0], expected_weights(tensors, "fp8"))


def test_a_named_file_is_read_even_beside_converted_weights(tmp_path, rng):
    folder, weight = tmp_path / "converted", normal(rng, 8, 16)
    convert(write_source(tmp_path / "first", *moe_model(rng)), folder, "--format", "fp8")
    second = write_source(tmp_path / "second", {"fc.weight": weight})
    file = (second / "model.safetensors").rename(folder / "model.safetensors")
    convert(file, tmp_path / "out", "--format", "fp8")
    assert_same_weights(read(tmp_path / "out")[0], {"fc.weight": rounded(weight, "fp8")})
    assert f"not read: {file}" in run("convert", folder, tmp_path / "b", "--format", "fp8").stderr
    for ours in ("qgemm.json", "qgemm-00000.safetensors"):
        assert len(convert(folder / ours, tmp_path / ours, "--format", "fp8")["weights"]) == 6


def test_one_shard_alone_is_converted_with_a_warning(tmp_path, rng):
    tensors = {f"layers.{index}.fc.weight": normal(rng, 8, 16) for index in range(2)}
    shard = (
        write_source(tmp_path / "source", tensors, shards=2) / "model-00001-of-00002.safetensors"
    )
    result = run("convert", shard, tmp_path / "out", "--format", "fp8")
    assert "one shard of several" in result.stderr
    assert list(read(tmp_path / "out")[0]) == ["layers.0.fc.weight"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Serves the folder `hub` as the hub does: by links, in a folder that the first file makes."""
    cache = tmp_path / "cache"

    def download(name, allow_patterns, ignore_patterns):
        assert name == "owner/model-1.5"
        for path in {path for p in allow_patterns for path in (tmp_path / "hub").glob(p)}:
            link = cache / path.relative_to(tmp_path / "hub")
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(path)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache


@pytest.mark.usefixtures("cache")
def test_a_hub_model_that_has_nothing_but_weights(tmp_path, rng):
    tensors, _ = moe_model(rng)
    write_source(tmp_path / "hub", tensors)
    convert("owner/model-1.5", tmp_path / "out", "--format", "fp8")
    assert_same_weights(read(tmp_path / "out")[0], expected_weights(tensors, "fp8"))


def test_a_hub_name_downloads_only_the_indexed_weights(tmp_path, rng, cache):
    tensors, config = moe_model(rng)
    hub = write_source(tmp_path / "hub", tensors, config, shards=2)
    (hub / "consolidated.safetensors").touch()
    write_source(hub / "mtp", tensors)
    convert("owner/model-1.5", tmp_path / "out", "--format", "fp8")
    assert_same_weights(read(tmp_path / "out")[0], expected_weights(tensors, "fp8"))
    assert_same_weights(read(tmp_path / "out" / "mtp")[0], expected_weights(tensors, "fp8"))
    assert not (cache / "consolidated.safetensors").exists()
    assert not (tmp_path / "out" / "config.json").is_symlink()
