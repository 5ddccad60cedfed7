"""`pq.save`, `pq.load`, and the promise that version 1 of the stored format stays readable."""

import json
import os
import shutil

import numpy as np
import pytest
from checkpoints import (
    BF16,
    DATA,
    FP8,
    assert_same_weights,
    contents,
    normal,
)
from safetensors import safe_open

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.formats import QuantizedWeight
from paddle_qgemm.models import checkpoint
from paddle_qgemm.operators.weight import upload as upload_weight
from paddle_qgemm.storage.manifest import read_manifest
from paddle_qgemm.storage.shards import Shard
from support.command import run
from support.tensors import download, upload

# Written by the first release, with --tensor-parallel 2 --expert-parallel 2. Never regenerate it.
VERSION_1 = DATA / "version_1"
SHAPES = {"sparse_fp8": (20, 136), "fp8": (5, 20), "block_fp8": (130, 3), "w4a8": (70, 100)}


def known_values(format, shape):
    """The values and scales in the stored checkpoint."""
    index = np.arange(np.prod(shape)).reshape(shape)
    values = index * index % 23 % 16 - 8
    if format == "sparse_fp8":
        values *= (index + index // 4 % 3) % 4 < 2
    scales = np.ones(formats.get(format).scale_shape(shape), np.float32)
    scales *= 1 + np.arange(scales.size).reshape(scales.shape) % 7 / 8
    return values.astype(np.int8 if format == "w4a8" else FP8), scales


def known_weight(format, shape):
    return formats.get(format).dequantize(*known_values(format, shape))


def dequantized(weights):
    return {name: weight.dequantize() for name, weight in weights.items()}


@pytest.fixture
def stored_copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


@pytest.mark.parametrize("rank", range(4))
def test_version_1_still_loads(rank):
    loaded = pq.load(VERSION_1, rank=rank)
    expert, channels = rank // 2, [range(128), range(128, 136)][rank % 2]
    up = range(136 + channels.start, 136 + channels.stop)
    expected = {f"{format}.weight": known_weight(format, shape) for format, shape in SHAPES.items()}
    gate_up, down = known_weight("fp8", (2, 272, 4)), known_weight("fp8", (2, 4, 136))
    expected["experts.gate_up_proj.weight"] = gate_up[expert : expert + 1, [*channels, *up]]
    expected["experts.down_proj.weight"] = down[expert : expert + 1, :, channels]
    assert_same_weights(dequantized(loaded), expected)
    assert [loaded[f"{format}.weight"].format for format in SHAPES] == list(SHAPES)

    shard = loaded.shards["experts.gate_up_proj.weight"]
    assert shard == Shard((2, 272, 4), range(expert, expert + 1), (channels, up), range(4))
    assert loaded.shards["experts.down_proj.weight"].columns == channels
    assert loaded.layout == "nk" and loaded.tensors.keys() == {"norm.weight"}
    np.testing.assert_array_equal(
        download(loaded.tensors["norm.weight"]), np.arange(4).astype(BF16), strict=True
    )


@pytest.mark.parametrize("part_bytes", [1, checkpoint._PART_BYTES])
def test_what_is_saved_is_loaded(tmp_path, rng, monkeypatch, part_bytes):
    monkeypatch.setattr(checkpoint, "_PART_BYTES", part_bytes)
    weights = {
        f"{format}/{len(shape)}": upload_weight(
            QuantizedWeight.prune_and_quantize(format, normal(rng, *shape))
        )
        for format in formats.NAMES
        for shape in ((130, 200), (3, 16, 96))
    }
    plain = {"bf16": normal(rng, 3, 5).T, "fp8": normal(rng, 4).astype(FP8), "step": np.array(7)}
    pq.save(weights | plain | {"tensor": upload(plain["bf16"])}, tmp_path / "out")
    loaded = pq.load(str(tmp_path / "out"))
    assert_same_weights(dequantized(loaded), dequantized(weights))
    tensors = {name: download(tensor) for name, tensor in loaded.tensors.items()}
    assert_same_weights(tensors, plain | {"tensor": plain["bf16"]})
    assert loaded.layout == "kn"
    assert "unknown" in run("inspect", tmp_path / "out").stdout


def test_a_loaded_rank_is_saved_with_its_tensors_and_ranges(stored_copy):
    loaded, own = pq.load(stored_copy, rank=3), stored_copy / "rank"
    before = contents(stored_copy)
    with pytest.raises(FileExistsError, match="force=True"):
        pq.save(loaded, stored_copy)
    with pytest.raises(ValueError, match="holds 4 ranks"):
        pq.save(loaded, stored_copy, force=True)
    assert contents(stored_copy) == before
    pq.save(loaded, own)
    again = pq.load(own)
    assert_same_weights(dequantized(again), dequantized(loaded))
    assert (again.shards, again.sources, again.layout) == (loaded.shards, loaded.sources, "nk")
    assert again.tensors.keys() == loaded.tensors.keys()


def test_include_loads_part_of_a_checkpoint():
    loaded = pq.load(VERSION_1, rank=0, include=["down_proj", "w4*"])
    assert (loaded.keys(), loaded.tensors) == ({"experts.down_proj.weight", "w4a8.weight"}, {})
    with pytest.raises(ValueError, match="'w8' matches no layer"):
        pq.load(VERSION_1, rank=0, include="w8")


@pytest.mark.host
def test_the_files_are_plain_safetensors_that_describe_themselves(tmp_path):
    pq.save({"w": pq.pack_quantized(*known_values("fp8", (5, 20)), "fp8")}, tmp_path)
    (name,) = json.loads((tmp_path / "qgemm.json").read_text())["files"]
    with safe_open(tmp_path / name, "numpy") as file:
        header = json.loads(file.metadata()["paddle_qgemm"])
        assert set(file.keys()) == {"w:data", "w:scale"}
    assert header["version"] == 1
    assert header["weights"]["w"].items() >= {"format": "fp8", "shape": [5, 20]}.items()
    assert (tmp_path / name).stat().st_mode == (tmp_path / "qgemm.json").stat().st_mode


def replace_in(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.host
@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("qgemm.json", b'"version": 1', b'"version": 2', "format version 2"),
        ("qgemm-00001.safetensors", b'version\\": 1', b'version\\": 7', "format version 7"),
        ("qgemm.json", b"qgemm-00001", b"../qgemm-00001", "outside"),
        ("qgemm.json", b'"files"', b'"flies"', "lacks 'files'"),
        ("qgemm-00001.safetensors", b"[20, 136]", b"[20, 436]", "damaged"),
        ("qgemm-00001.safetensors", b'\\"w4a8\\"', b'\\"w2a8\\"', "w2a8"),
    ],
)
def test_newer_and_damaged_checkpoints_are_refused(stored_copy, file, old, new, complaint):
    replace_in(stored_copy / file, old, new)
    with pytest.raises(ValueError, match=f"{file}.*{complaint}"):
        pq.load(stored_copy, rank=0)


@pytest.mark.host
def test_a_rank_needs_only_its_own_files_and_all_of_them(stored_copy):
    files = read_manifest(stored_copy).files
    (stored_copy / next(name for name in files if files[name] == [1])).unlink()
    os.truncate(stored_copy / next(name for name in files if files[name] == [2]), 900)
    assert len(pq.load(stored_copy, rank=0)) == 6
    with pytest.raises(FileNotFoundError, match="qgemm-0"):
        pq.load(stored_copy, rank=1)
    with pytest.raises(ValueError, match="truncated"):
        pq.load(stored_copy, rank=2)


@pytest.mark.host
def test_bad_arguments(tmp_path):
    for rank in (None, -1, 4):
        with pytest.raises(ValueError, match="rank must be from 0 to 3"):
            pq.load(VERSION_1, rank=rank)
    with pytest.raises(FileNotFoundError, match="not a converted checkpoint"):
        pq.load(tmp_path)
    for weights in ([], {"w": [1.0]}, {1: np.ones(1)}):
        with pytest.raises(TypeError, match="weights must"):
            pq.save(weights, tmp_path / "out")
    with pytest.raises(TypeError, match="names has"):
        pq.save({"names": np.array(["a"])}, tmp_path / "out")
    with pytest.raises(ValueError, match="'__metadata__' is reserved"):
        pq.save({"__metadata__": np.ones(1)}, tmp_path / "out")
    with pytest.raises(TypeError, match="include must name layers"):
        pq.load(VERSION_1, rank=0, include=None)
    assert not (tmp_path / "out").exists()
