"""What a FastDeploy user can get wrong, and what the error then tells them."""

import json
import re
from types import SimpleNamespace

import deployment
import model_classes
import numpy as np
import pytest
import stand_ins
import tiny_models
from layer_checks import Expected, check_each
from tiny_models import convert

from paddle_qgemm.engines.fastdeploy import dry_run, patches

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]

SOURCE = tiny_models.qwen3_moe()


@pytest.fixture
def folder(tmp_path):
    return SOURCE.save(tmp_path / "source")


def without(tensors, part):
    kept = {name: array for name, array in tensors.items() if part not in name}
    assert len(kept) < len(tensors)
    return kept


def test_the_advice_for_fastdeploys_own_fp8_in_another_format_works(tmp_path):
    source = tiny_models.ernie_moe()
    tensors, config = source.in_block_fp8()
    folder = source.save(tmp_path / "source", tensors, quantization_config=config)
    with pytest.raises(ValueError, match="paddle-qgemm convert --") as refusal:
        deployment.load(folder, "qgemm_w4a8")
    options = str(refusal.value).partition("paddle-qgemm convert")[2].split()
    loaded = deployment.load(convert(folder, tmp_path / "a", None, *options), "qgemm_w4a8")
    assert loaded.ernie.layers[1].mlp.experts.packed.down.format == "w4a8"


@pytest.mark.parametrize("is_converted", [False, True], ids=["float", "converted"])
@pytest.mark.parametrize(
    "part, message",
    [
        ("1.self_attn.o_proj", "model.layers.1.self_attn.o_proj got no weight from"),
        (
            "0.self_attn.k_proj",
            "model.layers.0.self_attn.qkv_proj got no weight other than q and v",
        ),
        ("1.input_layernorm", "model.layers.1.input_layernorm got no weight from"),
        ("lm_head", "lm_head.linear got no weight from"),
        ("mlp.gate.", "model.layers.1.mlp.gate got no weight from"),
        ("0.mlp.", "model.layers.0.mlp.up_gate_proj got no weight from"),
    ],
)
def test_a_layer_without_its_weight_is_named(tmp_path, part, message, is_converted):
    folder = SOURCE.save(tmp_path / "source", without(SOURCE.tensors, part))
    folder = convert(folder, tmp_path / "packed", "fp8") if is_converted else folder
    with pytest.raises(ValueError, match=f"{re.escape(message)}.*Check that the download"):
        deployment.load(folder, "qgemm_fp8")


def test_so_is_an_expert_a_bias_or_a_scale(tmp_path):
    folder = SOURCE.save(tmp_path / "expert", without(SOURCE.tensors, "experts.2.up_proj"))
    with pytest.raises(ValueError, match=r"experts\.2\.up_proj\.weight is missing"):
        deployment.load(folder, "qgemm_fp8")
    biased = tiny_models.qwen2()
    with pytest.raises(ValueError, match="qkv_proj got no bias"):
        deployment.load(
            biased.save(tmp_path / "bias", without(biased.tensors, "bias")), "qgemm_fp8"
        )
    tensors, config = SOURCE.in_block_fp8()
    tensors = without(tensors, "0.self_attn.o_proj.weight_scale_inv")
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.o_proj.*scale"):
        deployment.load(SOURCE.save(tmp_path / "fp8", tensors, quantization_config=config), "qgemm")


@pytest.mark.parametrize("option", ["--tensor-parallel", "--expert-parallel"])
def test_a_folder_for_other_ranks_says_how_to_convert(folder, tmp_path, option):
    packed = convert(folder, tmp_path / "packed", "fp8", option, 2)
    with pytest.raises(
        ValueError, match=r"needs --tensor-parallel 1 --expert-parallel 1\. Convert"
    ):
        deployment.load(packed)


def test_stored_weights_are_never_rounded_again(folder, tmp_path):
    tensors, config = SOURCE.in_block_fp8()
    block_fp8 = SOURCE.save(tmp_path / "fp8", tensors, quantization_config=config)
    for stored in block_fp8, convert(folder, tmp_path / "packed", "block_fp8"):
        with pytest.raises(ValueError, match=r"stored in block_fp8, but .* asks for w4a8\. Serve"):
            deployment.load(stored, "qgemm_w4a8")


def test_experts_that_we_cannot_compute_are_refused_by_name(tmp_path):
    folder = SOURCE.save(tmp_path / "source", swiglu_alpha=2.5)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts: .*swiglu_alpha is 2\.5"):
        deployment.load(folder, "qgemm_fp8")
    source = model_classes.gpt_oss()
    folder = source.save(tmp_path / "gpt_oss", without(source.stored(), "down_proj_bias"))
    with pytest.raises(ValueError, match="down_proj got no bias"):
        deployment.load(folder, "qgemm_fp8")


def test_experts_of_another_width_than_the_configs_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"is \[4, 640, 256\] .* makes it \[4, 512, 256\]"):
        deployment.load(SOURCE.save(tmp_path / "a", moe_intermediate_size=256), "qgemm_fp8")


def test_a_config_that_has_fastdeploy_transpose_the_weights_is_refused(tmp_path):
    source = tiny_models.qwen3_moe()
    source.config["dtype"] = source.config.pop("torch_dtype")
    with pytest.raises(ValueError, match=r"is \[N, K\], as in PyTorch, but by config\.json"):
        deployment.load(source.save(tmp_path / "source", SOURCE.tensors), "qgemm_fp8")


def test_nothing_is_pruned_unasked(folder):
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.*not 2:4 sparse") as refusal:
        deployment.load(folder, "qgemm_sparse_fp8")
    deployment.load(folder, re.search("'(.*)'", str(refusal.value))[1])


def test_a_weight_of_another_shape_or_dtype_or_with_nan_is_refused(tmp_path):
    name = "model.layers.0.self_attn.o_proj.weight"
    weight = SOURCE.tensors[name]
    for case, (wrong, message) in enumerate(
        [
            (
                weight.T.copy(),
                r"is \[512, 256\] as \[N, K\], but config.json makes it \[256, 512\]",
            ),
            (weight.astype(np.int8), "is int8"),
            (np.full_like(weight, np.nan), "must be finite"),
        ]
    ):
        folder = SOURCE.save(tmp_path / str(case), SOURCE.tensors | {name: wrong})
        with pytest.raises(ValueError, match=rf"layers\.0\.self_attn\.o_proj.*{message}"):
            deployment.load(folder, "qgemm_fp8")


@pytest.mark.parametrize(
    "options, feature",
    [
        ({"load_choices": "default"}, "--load-choices default_v1"),
        ({"dynamic_load_weight": True}, "--dynamic-load-weight"),
        ({"eplb_config": {"enable_eplb": True}}, "--enable-eplb"),
    ],
)
def test_features_that_need_fastdeploys_own_layouts_are_refused(folder, options, feature):
    from fastdeploy.model_executor.layers.linear import ReplicatedLinear

    with pytest.raises(ValueError, match=f"does not work with .*{feature}"):
        ReplicatedLinear(deployment.configure(folder, "qgemm_fp8", **options), "layer", 128, 128)


def test_layers_that_order_their_channels_otherwise_are_refused(folder):
    from fastdeploy.model_executor.models.paddleformers.base import PaddleFormersQKVParallelLinear

    fd_config, name = deployment.configure(folder, "qgemm_fp8"), "model.layers.0.qkv_proj"
    with pytest.raises(ValueError, match="loads its weight in its own way"):
        PaddleFormersQKVParallelLinear(fd_config, name)
    fd_config = deployment.configure(folder, "qgemm_fp8", model_impl="paddleformers")
    with pytest.raises(ValueError, match="does not work with FastDeploy's PaddleFormers back end"):
        PaddleFormersQKVParallelLinear(fd_config, name)


def test_what_deep_ep_cannot_do_is_refused_before_anything_is_packed(folder, monkeypatch):
    monkeypatch.delattr("paddle_qgemm.engines.fastdeploy.packing.Packer.pack")
    options = {"data_parallel_size": 2, "enable_expert_parallel": True}
    options["group"] = SimpleNamespace(rank=0, world_size=2)
    stand_ins.join_fleet()
    fd_config = deployment.configure(folder, "qgemm_w4a16", **options)
    fd_config.graph_opt_config.graph_opt_level = 1
    fd_config.graph_opt_config.cudagraph_capture_sizes = [1]
    with pytest.raises(ValueError, match="DeepEP cannot be part of a static graph"):
        dry_run.load(fd_config)
    with pytest.raises(ValueError, match="two-stage sends only FP8 tokens"):
        deployment.load(folder, "qgemm_w4a16", use_internode_ll_two_stage=True, **options)


@pytest.mark.parametrize(
    "patch, name",
    [
        (patches.patch_configuration, "layers.quantization._get_offline_quant_config_name"),
        (patches.patch_loader, "model_loader.default_loader_v1.DefaultModelLoaderV1.load_weights"),
    ],
)
def test_another_version_is_told_which_is_supported(monkeypatch, patch, name):
    from fastdeploy.config import ModelConfig

    monkeypatch.setattr(ModelConfig, "read_model_config", lambda self: None)  # it is wrapped first
    name = f"fastdeploy.model_executor.{name}"
    monkeypatch.setattr(name, lambda something, other: None)
    with pytest.raises(RuntimeError, match=r"supports FastDeploy 2\.6, but .*\(something, other\)"):
        patch.__wrapped__()
    monkeypatch.delattr(name)
    with pytest.raises(RuntimeError, match=r"2\.6, but the installed one lacks"):
        patch.__wrapped__()


def test_only_what_the_model_and_its_options_call_is_checked(folder, tmp_path, monkeypatch):
    from fastdeploy.model_executor.layers.moe import moe

    def as_in_the_first_builds(
        gating_output,
        n_group,
        topk_group,
        top_k,
        routed_scaling_factor,
        e_score_correction_bias,
        renormalize=False,
        topk_reduce_func=None,
    ):
        bias, factor = e_score_correction_bias, routed_scaling_factor
        return scores(gating_output, n_group, topk_group, top_k, factor, bias, renormalize)

    scores, source = moe.get_moe_scores, tiny_models.deepseek_v3()
    deepseek = source.save(tmp_path / "deepseek")
    monkeypatch.setattr(moe, "get_moe_scores", as_in_the_first_builds)
    monkeypatch.setattr("fastdeploy.utils.parse_quantization", json.loads)
    packed = convert(deepseek, tmp_path / "packed", "fp8")
    check_each(deployment.load(packed), Expected(source, "fp8"), skip="_proj")

    stand_ins.join_fleet()
    fd_config = deployment.configure(packed)
    fd_config.scheduler_config.enable_moe_scores_elementwise_fuse = True
    with pytest.raises(RuntimeError, match=r"get_moe_scores.*use_fused_cast\) is expected"):
        dry_run.load(fd_config)
    monkeypatch.undo()
    monkeypatch.delattr(moe, "get_moe_scores")
    deployment.load(folder, "qgemm_fp8")
