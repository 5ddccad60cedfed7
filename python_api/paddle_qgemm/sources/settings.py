"""Every setting that a quantization section may have. Any other is refused by name.

A setting that we ignored might turn scales upside down or rotate a layer's input, and nothing in
the tensors would show it. What they do show, such as bits and groups, is left to `schemes/`.
"""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .config import Config

WAY_OUT = "convert the unquantized model"


class Only(NamedTuple):
    """The values that a setting may have, and what any other means."""

    values: tuple[Any, ...]
    otherwise: str = "stores weights in a form that has no reader here"


class Each(NamedTuple):
    """A setting that holds a section for each of its own keys, such as layers' names."""

    section: "Section"


Section = Mapping[str, "Only | Each | Section | None"]  # None takes any value


def _any(keys: str) -> Section:
    return dict.fromkeys(keys.split())


_ROTATES = "rotates a layer's input while the model runs"
_NO_ROTATION = Only((False,), _ROTATES)
_NO_ADAPTER = Only((False, 0), "adds low-rank weights to a layer")
_NO_INPUT_SCALES = Only((False,), "scales each input channel while the model runs")

LISTS = ("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers")
_COMMON = {
    **dict.fromkeys(LISTS),
    **_any("quant_method method meta provider producer backend bits group_size dequantize"),
    **_any("modules_to_convert packed_modules_mapping kv_cache_scheme kv_cache_quant_algo"),
    **dict.fromkeys(("rotation", "rotation_config", "rotation_configs"), _NO_ROTATION),
    **dict.fromkeys(("spinquant_config", "hadamard_config"), _NO_ROTATION),
    "adapter": _NO_ADAPTER,
}

_FLOATS = {
    **_COMMON,
    **_any("activation_scheme activation_scale_ub act_per_tensor is_checkpoint_fp8_serialized"),
    **_any("fmt scale_fmt expert_dtype store_dtype weight_block_size weight_per_tensor"),
    **_any("weight_scale_method linear_activation_scheme moe_activation_scheme"),
    "format": Only(("e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2")),
    "weight_scale_semantics": Only((), "means that the scales divide"),
}

# How GPTQ, AWQ and AutoRound searched for the values, and how their own kernels are to run them.
_SEARCH = _any(
    """
    act_group_aware amp autoround_version batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset disable_exllama disable_opt_rtn do_fuse enable_alg_ext
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input enable_torch_compile
    exllama_config fuse_max_seq_len gradient_accumulate_steps iters lm_head low_gpu_mem_usage lr
    max_input_length minmax_lr model_file_base_name model_free model_name_or_path model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_fuse mse n_samples
    nsamples pad_token_id quant_block_list scale_dtype seqlen supported_types tokenizer
    to_quant_block_names train_bs true_sequential use_cuda_fp16 use_exllama use_quant_input
    """
)
_OF_A_LAYER = {
    **_COMMON,
    **_SEARCH,
    **_any("sym desc_act static_groups pack_dtype activation"),
    **_any("act_bits act_data_type act_dynamic act_group_size act_sym"),
    **_any("static_kv_dtype static_kv_granularity"),
    **_any("static_attention_dtype static_attention_granularity"),
    **dict.fromkeys(("super_bits", "super_group_size"), Only(())),
    "data_type": Only(("int", "nv_fp", "mx_fp", "float", "fp", "float16", "bfloat16")),
}
_WORDS = {**_OF_A_LAYER, "dynamic": Each(_OF_A_LAYER), "extra_config": Each(_OF_A_LAYER)}
_GPTQ = {
    **_WORDS,
    **dict.fromkeys(("checkpoint_format", "format"), Only(("gptq", "gptq_v2"))),
    "is_marlin_format": Only((False,)),
}
_AWQ = {
    **_WORDS,
    **_any("zero_point w_bit q_group_size"),
    **dict.fromkeys(("version", "checkpoint_format", "format"), Only(("gemm",))),
    # transformers saves the kernel that it ran. These repack GEMM's layout only in memory.
    "backend": Only(
        (
            *("autoawq", "auto", "auto_trainable", "gemm", "gemm_triton", "machete", "marlin"),
            *("exllama_v1", "exllama_v2", "torch_awq", "torch_fused_awq"),
        )
    ),
}
_PACKINGS = ("", ":gptqmodel", ":auto_gptq", ":gptq", ":auto_awq", ":awq", ":llm_compressor")
_AUTOROUND = {**_WORDS, "packing_format": Only(tuple(f"auto_round{end}" for end in _PACKINGS))}

_CONFIG_GROUP = {
    **_any("targets input_activations output_activations"),
    "weights": {
        **_any("num_bits symmetric group_size strategy block_structure dynamic actorder"),
        **_any("scale_dtype zp_dtype observer observer_kwargs"),
        "type": Only(("int", "float")),
    },
    "format": Only(
        (
            *("dense", "mixed-precision", "naive-quantized", "float-quantized", "int-quantized"),
            *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
        )
    ),
}
_TRANSFORM = {
    **_any("type randomize requires_grad head_dim precision"),
    "apply": {
        **_any("targets inverse ignore"),
        "location": Only(("weight_input", "weight_output"), _ROTATES),  # these are folded in
    },
}
_COMPRESSED_TENSORS = {
    **_COMMON,
    **_any("version quantization_status global_compression_ratio"),
    "format": _CONFIG_GROUP["format"],
    "config_groups": Each(_CONFIG_GROUP),
    "transform_config": {"config_groups": Each(_TRANSFORM)},
    "moe_sparsity_config": {"num_experts": None, "method": Only(("prune",))},
    "sparsity_config": {
        **_any("targets ignore global_sparsity sparsity_structure registry_requires_subclass"),
        "format": Only(("dense", "sparse-24-bitmask")),
    },
}

_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MIXED_PRECISION"),
)
_NO_EXTRAS = {
    "has_zero_point": Only((False,)),
    "pre_quant_scale": _NO_INPUT_SCALES,
    "lora_rank": _NO_ADAPTER,
}
_MODELOPT = {
    **_COMMON,
    **_NO_EXTRAS,
    **_any("kv_cache_quantized_layers kv_cache_schema_version quant_library"),
    "quant_algo": Only(_ALGORITHMS),
    "config_groups": Each({**_CONFIG_GROUP, **_NO_EXTRAS}),
    # SGLang's W4AFP8 calls its experts W4A8_AWQ.
    "quantized_layers": Each(
        {**_NO_EXTRAS, "group_size": None, "quant_algo": Only((*_ALGORITHMS, "W4A8_AWQ"))}
    ),
}

# schemes/fastdeploy.py refuses the layers whose type is rotated or has a code book.
_FASTDEPLOY = _any(
    """
    quantization dense_quant_type moe_quant_type image_moe_quant_type kv_cache_quant_type algo
    is_quantized is_moe_quantized is_channel_wise has_zero_point is_permuted hadamard_block_size
    moe_dynamic_quant weight_block_size dense_quant_granularity moe_quant_config
    """
)

FASTDEPLOY = "fastdeploy"  # its sections name no method
UNNAMED = "unnamed"
METHODS: Mapping[str, Section] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "w4afp8", "w8a8_int8"), _FLOATS),
    "gptq": _GPTQ,
    "awq": _AWQ,
    **dict.fromkeys(("auto-round", "intel/auto-round"), _AUTOROUND),
    "compressed-tensors": _COMPRESSED_TENSORS,
    "modelopt": _MODELOPT,
    FASTDEPLOY: _FASTDEPLOY,
}


def check(section: Config, method: str) -> None:
    """Name every setting that is not known to be safe."""
    if method == UNNAMED:
        complaints = [f"no quant_method says what {reprlib.repr(section.fields)} means"]
    elif method not in METHODS:
        complaints = [f"quant_method {reprlib.repr(method)} is none of {', '.join(METHODS)}"]
    else:
        complaints = list(_complaints(section.fields, METHODS[method], ""))
    if complaints:
        more = [f"and {len(complaints) - 5} more"] if len(complaints) > 5 else []
        raise ValueError(f"{section.path}: {'; '.join([*complaints[:5], *more, WAY_OUT])}")


def _complaints(value: Any, rule: "Only | Each | Section | None", place: str) -> Iterator[str]:
    if rule is None or value in (None, {}, []):
        return
    if isinstance(rule, Only):
        if (value.lower() if isinstance(value, str) else value) not in (
            each.lower() if isinstance(each, str) else each for each in rule.values
        ):
            yield f"{place} {reprlib.repr(value)} {rule.otherwise}"
    elif isinstance(value, list) and not isinstance(rule, Each):
        # Names alone are the targets of one of compressed-tensors' presets.
        for item in (item for item in value if not isinstance(item, str)):
            yield from _complaints(item if isinstance(item, dict) else str(item), rule, place)
    elif not isinstance(value, dict):
        yield f"{place} must be a JSON object, not {reprlib.repr(value)}"
    else:
        for key, own in value.items():
            name = f"{place}.{key}" if place else key
            if isinstance(rule, Each):
                # GPTQModel leaves a layer alone with `false`.
                yield from _complaints(own or None, rule.section, name)
            elif key in rule:
                yield from _complaints(own, rule[key], name)
            elif own not in (None, {}, []):
                yield f"the setting {name} is unknown, and may change what the weights mean"
