"""`paddle-qgemm check FOLDER`."""

import os
import subprocess
import sys

import model_classes
import pytest
import tiny_models
from tiny_models import convert
from typer.testing import CliRunner

from paddle_qgemm.cli.main import app

pytestmark = [pytest.mark.host, pytest.mark.cpu]


def check(*arguments, status):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.fastdeploy
def test_it_needs_nothing_but_fastdeploy_and_notices_fd_plugins(pytestconfig, tmp_path):
    packed = convert(model_classes.ernie_vl().save(tmp_path / "a"), tmp_path / "packed", "w4a8")
    paths = os.pathsep.join([pytestconfig.option.fastdeploy, *sys.path])
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("FD_", "PROMETHEUS"))}
    command = [sys.executable, "-m", "paddle_qgemm.cli", "check", packed, "--tensor-parallel", "2"]
    result = subprocess.run(
        command, cwd=tmp_path, env=inherited | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert result.returncode == 1, result.stderr
    assert "FAILED: FastDeploy will not load the plug-in; export FD_PLUGINS=qgemm" in result.stdout
    assert "ok on 2 rank(s)" in result.stdout and "image experts in w4a8 (1)" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "packed"]


@pytest.mark.fastdeploy
@pytest.mark.usefixtures("fastdeploy")
@pytest.mark.parametrize("make", model_classes.ALL, ids=lambda make: make.__name__)
def test_every_model_passes_and_nothing_is_packed(tmp_path, monkeypatch, make):
    monkeypatch.delattr("paddle_qgemm.engines.fastdeploy.packing.Packer.pack")
    options = "--quantization", "qgemm_w4a8", "--tensor-parallel", 2
    assert "attention in " in check(make().save(tmp_path / "source"), *options, status=0)


@pytest.mark.fastdeploy
@pytest.mark.usefixtures("fastdeploy")
def test_it_says_why_a_folder_will_not_be_served(tmp_path):
    source = tiny_models.qwen3_moe(head=32)
    folder = source.save(tmp_path / "source")
    assert "is not a converted folder" in check(folder, status=1)
    native = '{"quantization": "qgemm_fp8", "moe_quant_type": "wint4"}'
    assert "routed experts in wint4" in check(folder, "--quantization", native, status=0)

    packed = convert(folder, tmp_path / "packed", "block_fp8")
    check(packed, status=0)
    check(packed, "--expert-parallel", 4, status=0)
    assert "use fewer tensor-parallel ranks" in check(packed, "--tensor-parallel", 2, status=1)
    assert "AssertionError" in check(packed, "--tensor-parallel", 3, status=1)
    cut = convert(folder, tmp_path / "cut", "fp8", "--tensor-parallel", 2)
    assert "needs --tensor-parallel 4" in check(cut, "--tensor-parallel", 4, status=1)


@pytest.mark.fastdeploy
@pytest.mark.usefixtures("fastdeploy")
def test_a_name_in_its_refusal_stays_text(tmp_path):
    output = check(tiny_models.qwen3_moe().save(tmp_path / "a\x1b]0;title\x07"), status=1)
    assert r"a\x1b]0;title\x07 is not a converted folder" in output


def test_its_options_need_a_folder_and_a_folder_its_config(tmp_path):
    assert "need a FOLDER" in check("--tensor-parallel", 2, status=1)
    assert "has no config.json" in check(tmp_path, status=1)
