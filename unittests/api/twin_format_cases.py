"""Run by test_new_format.py, on a copy of the package in which each format has a twin."""

import json

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.cli.main import app
from paddle_qgemm.operators import gemm
from support.numbers import FP32
from support.tensors import download, upload

ORIGINALS = [name for name in formats.NAMES if not name.startswith("twin_")]
every_format = pytest.mark.parametrize("format", ORIGINALS)


@pytest.fixture(autouse=True)
def operators_know_the_twins(monkeypatch):
    options, build = gemm.options, pq.QuantMoE.__init__

    def as_original(format, *arguments, **keywords):
        return options(format.removeprefix("twin_"), *arguments, **keywords)

    def build_as_original(layer, *arguments, **keywords):
        build(layer, *arguments, **keywords)
        layer.__dict__["_options"] = layer._options.replace("=twin_", "=")

    monkeypatch.setattr(gemm, "options", as_original)
    monkeypatch.setattr(pq.QuantMoE, "__init__", build_as_original)


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def contents(checkpoint):
    return {
        name: (weight.shape, {key: download(t).tobytes() for key, t in weight.tensors.items()})
        for name, weight in checkpoint.items()
    }


def test_check():
    lines = [line.split() for line in command("check").splitlines()]
    for format in ORIGINALS:
        assert [f"twin_{format},", "offsets", "ok"] in lines


@every_format
def test_bench(format):
    both = "--format", format, "--format", f"twin_{format}"
    report = json.loads(command("bench", "2x136x264", "--rows", 3, *both, "--json"))
    original, twin = report["results"]
    assert (twin["format"], twin["error"]) == (f"twin_{format}", original["error"])


@every_format
def test_convert(rng, tmp_path, format):
    shapes = {"gate_proj": (192, 160), "up_proj": (192, 160), "down_proj": (160, 192)}
    tensors = {
        f"experts.{expert}.{name}.weight": rng.standard_normal(shape, FP32)
        * (np.arange(shape[1]) % 2)
        for expert in range(2)
        for name, shape in shapes.items()
    }
    source, twin, cut = tmp_path / "model.safetensors", f"twin_{format}", ("--tensor-parallel", 2)
    save_file(tensors, source, {"format": "pt"})
    for name in format, twin:
        command("convert", source, tmp_path / name, "--format", name, *cut)
    # The numbers are the same, so this needs no --requantize.
    command("convert", source, tmp_path / "whole", "--format", format)
    command("convert", tmp_path / "whole", tmp_path / "repacked", "--format", twin, *cut)

    for rank in range(2):
        expected = contents(pq.load(tmp_path / format, rank=rank))
        for folder in twin, "repacked":
            loaded = pq.load(tmp_path / folder, rank=rank)
            assert [weight.format for weight in loaded.values()] == [twin, twin]
            assert contents(loaded) == expected


@every_format
def test_models(rng, tmp_path, format):
    def build():
        paddle.seed(0)
        return paddle.nn.Sequential(paddle.nn.Linear(136, 24))

    x = upload(rng.standard_normal((200, 136), FP32))
    options = {
        "sparse_fp8": {"prune": "sparsegpt", "calibration": [x]},
        "w4a8": {"calibration": [x]},
    }.get(format, {})
    original, twin, loaded = build(), build(), build()
    method = pq.quantize_model(original, format, **options)["0"].method
    assert pq.quantize_model(twin, f"twin_{format}", **options)["0"].method == method
    pq.save_model(twin, tmp_path)
    pq.load_model(loaded, tmp_path)
    assert loaded[0].weight.format == f"twin_{format}"
    np.testing.assert_array_equal(download(loaded(x)), download(original(x)))
