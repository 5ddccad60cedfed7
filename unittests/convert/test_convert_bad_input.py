"""Each kind of bad source gets one line that names the file or tensor, and leaves no DEST."""

import json
import os
import shutil

import huggingface_hub
import numpy as np
import paddle
import pytest
from checkpoints import EXPERTS, FP8, LAYER, format_options, moe_model, refusal, write_source

from paddle_qgemm import formats
from paddle_qgemm.convert import slabs

pytestmark = pytest.mark.host

SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
Q, UP = f"{LAYER}.self_attn.q_proj.weight", f"{EXPERTS}.1.up_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"


@pytest.fixture
def source(tmp_path, rng):
    return write_source(tmp_path / "source", *moe_model(rng), shards=2)


def assert_refused(source, *words, format="fp8"):
    dest = source.parent / "out"
    line = refusal("convert", source, dest, *format_options(format))
    assert all(word in line for word in words), line
    assert not dest.exists()


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_shard(source, kept):
    (source / SHARD).write_bytes((source / SHARD).read_bytes()[:kept])
    assert_refused(source, SHARD, "truncated")


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard(source, with_index):
    (source / SHARD).unlink()
    if not with_index:
        (source / INDEX).unlink()
    assert_refused(source, SHARD, "missing")


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json"])
def test_a_git_lfs_pointer(source, name):
    (source / name).write_text(LFS_POINTER)
    assert_refused(source, name, "git lfs pull")


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json"])
def test_a_link_that_broke_when_the_folder_was_copied(source, name):
    (source / name).unlink(missing_ok=True)
    (source / name).symlink_to("../../blobs/4d7a")
    assert_refused(source, name, "missing" if name == SHARD else "broken link")


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"hidden_size": 160,}',
        "[]",
        "[" * 100_000,
        '{"hidden_size": "160"}',
        '{"swiglu_limit": NaN}',
        '{"swiglu_limit": "n/a"}',
        '{"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}',
        '{"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}}',
        '{"quantization_config": "fp8"}',
        '{"quantization_config": {"quant_method": "compressed-tensors", "config_groups": [1]}}',
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_config(source, text):
    (source / "config.json").write_text(text)
    assert_refused(source, "config.json")


@pytest.mark.parametrize("place", ["../{}", "sub/../../{}", "..\\{}", "{parent}/{}"])
def test_an_index_that_points_outside_its_folder(source, place):
    shutil.copy(source / SHARD, source.parent)
    outside = json.dumps(place.format(SHARD, parent=source.parent))
    (source / INDEX).write_text((source / INDEX).read_text().replace(f'"{SHARD}"', outside))
    assert_refused(source, INDEX, "outside")


@pytest.mark.parametrize("index", [{}, {"weight_map": {}}, {"weight_map": {"a": ["b"]}}])
def test_a_bad_index(source, index):
    (source / INDEX).write_text(json.dumps(index))
    assert_refused(source, INDEX, "weight_map")


def test_a_tensor_that_is_not_where_the_index_says(source):
    (source / INDEX).write_text(json.dumps({"weight_map": {"absent.weight": SHARD}}))
    assert_refused(source, SHARD, "absent.weight")


def test_a_tensor_in_two_files(source):
    (source / INDEX).unlink()
    shutil.copy(source / SHARD, source / "other.safetensors")
    assert_refused(source, SHARD, "other.safetensors")


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("format", formats.NAMES)
def test_a_weight_that_is_not_finite(tmp_path, rng, monkeypatch, format, value):
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 1)
    tensors, config = moe_model(rng)
    tensors[UP][150, 7] = value
    source = write_source(tmp_path / "source", tensors, config)
    assert_refused(source, UP, "NaN or Inf", "channel 150", "channel 7", format=format)


ONES = np.ones((384, 160), FP8)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lm_head.weight": np.full((50, 160), np.nan)}, ["lm_head.weight", "NaN"]),
        ({Q: ONES, f"{Q}_scale": np.float32([np.inf])}, [Q, "NaN"]),
        ({Q: np.full_like(ONES, np.nan), f"{Q}_scale": np.float32([1])}, [Q, "NaN"]),
        ({Q: ONES}, [Q, "has no"]),
        ({Q: ONES, f"{Q}_scale_inv": np.ones((6, 3), np.float32)}, [Q, "block size"]),
        ({Q: ONES.T, f"{Q}_scale": np.float32([1])}, [Q, "[K, N]"]),
        ({Q: ONES, f"{Q}_scale": np.ones(7, np.float32)}, [Q, "[7]"]),
        ({"fc.qweight": np.ones((4, 4), np.int32)}, ["fc.qweight", "unsupported"]),
        ({UP: None}, [UP, "missing"]),
        ({UP: np.ones((191, 160), np.float32)}, [UP, "cannot stack"]),
    ],
)
def test_bad_tensors(tmp_path, rng, changes, words):
    tensors, config = moe_model(rng)
    tensors = {name: t for name, t in (tensors | changes).items() if t is not None}
    assert_refused(write_source(tmp_path / "source", tensors, config), *words)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda path: os.truncate(path, 5000), "truncated"),
        (lambda path: path.write_text(LFS_POINTER), "git lfs pull"),
        (lambda path: path.write_text("<html>"), "not a readable"),
        (lambda path: paddle.save({"a": np.ones(1)}, str(path), protocol=2), "protocol=4"),
        (lambda path: paddle.save({"model": {"a": np.ones(1)}}, str(path)), "model is not a"),
        (lambda path: paddle.save([paddle.ones([2])], str(path)), "state dict"),
        (lambda path: paddle.save({0: paddle.ones([2])}, str(path)), "state dict"),
        (lambda path: paddle.save({"a": np.ones(1, complex)}, str(path)), "dtype complex128"),
        (lambda path: paddle.save({"a": np.ones(1, ">f4")}, str(path)), "dtype >f4"),
    ],
)
def test_a_bad_pdparams_file(tmp_path, damage, complaint):
    path = tmp_path / "model.pdparams"
    paddle.save(paddle.nn.Linear(64, 32).state_dict(), str(path))
    damage(path)
    assert_refused(path, path.name, complaint)


def test_sources_that_are_not_checkpoints(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise RuntimeError("no route\nand a page of advice")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.gguf").touch()
    assert_refused(tmp_path / "empty", "empty", "holds no")
    assert_refused(tmp_path / "model.gguf", "model.gguf", "must be")
    assert_refused(tmp_path / "absent", "absent", "does not exist")
    line = refusal("convert", "owner/model", tmp_path / "out", "--format", "fp8")
    assert "owner/model" in line and line.endswith("no route")


def test_a_hub_model_with_no_weights_that_we_read(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path / "cache")
    line = refusal("convert", "owner/model", tmp_path / "out", "--format", "fp8")
    assert "owner/model on the hub holds no" in line


def test_inspecting_what_is_no_converted_folder(source):
    assert "does not exist" in refusal("inspect", source / "absent")
    assert "is a file" in refusal("inspect", source / SHARD)
    assert "not a converted checkpoint" in refusal("inspect", source)
