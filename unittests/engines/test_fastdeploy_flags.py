"""The plug-in's reading of flags and folders, which needs no FastDeploy."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_models
from layer_checks import rounded

from paddle_qgemm import formats
from paddle_qgemm.engines.fastdeploy.folder import ModelFolder
from paddle_qgemm.engines.fastdeploy.recipe import DENSE, EXPERTS, IMAGE_EXPERTS, Recipe
from paddle_qgemm.engines.fastdeploy.settings import resolve

pytestmark = pytest.mark.host

SOURCE = tiny_models.qwen3_moe()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return SOURCE.save(tmp_path_factory.mktemp("flags") / "source")


def test_importing_the_package_and_its_entry_point_leaves_fastdeploy_alone(tmp_path):
    (tmp_path / "fastdeploy.py").write_text("raise SystemExit('FastDeploy was imported')")
    script = "from paddle_qgemm import *; from paddle_qgemm.engines.fastdeploy import register"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def methods(flag, is_mixture=True, name="model.layers.3.self_attn.o_proj"):
    recipe, kinds = Recipe.parse(flag), (DENSE, EXPERTS, IMAGE_EXPERTS)
    return [recipe.choose([name], kind, is_mixture).method for kind in kinds]


@pytest.mark.parametrize("format", formats.NAMES)
def test_a_short_flag_keeps_the_dense_layers_of_a_mixture_at_eight_bits(format):
    safe = {"block_fp8": "block_fp8"} | dict.fromkeys(["fp8", "sparse_fp8", "w4a8", "mxfp4"], "fp8")
    flag = {"quantization": f"qgemm_{format}"}
    assert methods(flag) == [safe.get(format, "w8a16"), format, format]
    assert methods(flag, is_mixture=False)[0] == format


@pytest.mark.parametrize(
    "name, keys, expected",
    [
        ("qgemm_fp8", {"moe_quant_type": "qgemm_w4a8"}, ["fp8", "w4a8", "w4a8"]),
        ("qgemm_w4a8", {"dense_quant_type": "w4a8"}, ["w4a8", "w4a8", "w4a8"]),
        ("qgemm_fp8", {"dense_quant_type": None}, [None, "fp8", "fp8"]),
        ("qgemm", {"moe_quant_type": "w4a8"}, [None, "w4a8", "w4a8"]),
        ("qgemm_w4a8", {"image_moe_quant_type": "wint8"}, ["fp8", "w4a8", "wint8"]),
        ("mix_quant", {DENSE: "wint8", EXPERTS: "qgemm_w4a8"}, ["wint8", "w4a8", "w4a8"]),
        ("qgemm_fp8", {"exclude": "layers.3"}, [None] * 3),
        ("qgemm_fp8", {"include": ["q_proj"]}, [None] * 3),
        (
            "qgemm_fp8",
            {"layer_formats": {"mlp": None, "?_proj": "wint4", "*": None}},
            ["wint4"] * 3,
        ),
    ],
)
def test_the_json_form_gives_each_kind_of_layer_its_method(name, keys, expected):
    assert methods({"quantization": name, **keys}) == expected


@pytest.mark.parametrize(
    "flag, message",
    [
        ({"quantization": "qgemm"}, "must name a format: qgemm_sparse_fp8, qgemm_fp8"),
        ({"quantization": "qgemm_int4"}, "must be one of qgemm, qgemm_sparse_fp8.*'qgemm_int4'"),
        ({"quantization": "mix_quant", DENSE: "qgemm_fp8", EXPERTS: "w4a8"}, "qgemm_w4a8.*'w4a8'"),
        ({"quantization": "qgemm", EXPERTS: "wint2"}, "FastDeploy's wint8, wint4.*got 'wint2'"),
        ({"quantization": "qgemm_fp8", "moe": "w4a8"}, "unknown key 'moe'"),
        ({"quantization": "qgemm_fp8", "prune": "magnitude"}, "goes with sparse_fp8 only"),
        ({"quantization": "qgemm_sparse_fp8", "prune": True}, 'must be "magnitude"'),
        ({"quantization": "qgemm_fp8", "layer_formats": ["fp8"]}, "must map patterns to formats"),
        ({"quantization": "qgemm_fp8", "exclude": 3}, "must be a pattern or a list"),
    ],
)
def test_a_wrong_flag_is_refused(folder, flag, message):
    with pytest.raises(ValueError, match=message):
        resolve(flag, folder)


def test_only_its_name_or_a_converted_folder_asks_for_the_plug_in(tmp_path):
    stored = {"quant_method": "awq", "kv_cache_quant_type": "int8"}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": stored}))
    assert resolve(None, tmp_path) is resolve({"quantization": "wint4"}, tmp_path) is None
    (tmp_path / "qgemm.json").touch()
    assert resolve(None, tmp_path) == {"quantization": "qgemm", "kv_cache_quant_type": "int8"}
    with pytest.raises(ValueError, match="only qgemm can serve it"):
        resolve({"quantization": "wint4"}, tmp_path)


@pytest.mark.parametrize("format", formats.NAMES)
def test_a_shard_gives_its_own_channels_and_refuses_others(folder, tmp_path, format):
    packed = tiny_models.convert(folder, tmp_path / "packed", format, "--tensor-parallel", 2)
    parallel = SimpleNamespace(
        expert_parallel_size=1, tensor_parallel_size=2, tensor_parallel_rank=1
    )
    gate_up, down = ModelFolder(packed, {}, "nk", parallel).experts("layers.1", range(3, 4))
    share, hidden, width = range(256, 320), range(256), tiny_models.EXPERT_WIDTH
    for part, matrix, channels in [
        ("gate", gate_up.matrices[0][0].section(slice(width)), (share, hidden)),
        ("up", gate_up.matrices[0][0].section(slice(width, None)), (share, hidden)),
        ("down", down.matrices[0][0], (hidden, share)),
    ]:
        whole = rounded(SOURCE.tensors[f"model.layers.1.mlp.experts.3.{part}_proj.weight"], format)
        np.testing.assert_array_equal(matrix.share(*channels).floats(), whole[np.ix_(*channels)])
        with pytest.raises(ValueError, match="Convert without --tensor-parallel"):
            matrix.share(range(128), range(128))

    parallel = SimpleNamespace(expert_parallel_size=4, expert_parallel_rank=3)
    with pytest.raises(ValueError, match="needs --tensor-parallel 1 --expert-parallel 4"):
        ModelFolder(packed, {}, "nk", parallel)
