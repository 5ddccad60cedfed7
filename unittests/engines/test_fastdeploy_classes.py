"""Every model class of FastDeploy, by either route, on one rank and on two."""

import re
import shutil

import deployment
import model_classes
import numpy as np
import pytest
import tiny_models
from layer_checks import Expected, check_each, layers_of
from tiny_models import convert, flag

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]

RANKS = (0, 1), (0, 2), (1, 2)  # each with the number of all


def test_no_class_is_left_out():
    from fastdeploy.model_executor.models.model_base import ModelRegistry

    tested = {make().config["architectures"][0] for make in model_classes.ALL}
    others = {"Ernie4_5_MTPForCausalLM", "Glm4MTPForCausalLM", "PaddleFormersForCausalLM"}
    registered = {re.sub(r"_\d$", "", name) for name in ModelRegistry().get_supported_archs()}
    assert registered == tested | others


def folders_of(source, folder, format):
    """Returns the folders that a conversion gives, by the ranks that they serve."""
    options = "--qkv-order", "sections"
    whole = convert(folder, folder.with_name("whole"), format, *options)
    if source.config["model_type"].startswith("qwen2"):  # its two KV heads make one block
        return {1: [whole], 2: [whole]}
    cut = convert(folder, folder.with_name("cut"), format, *options, "--tensor-parallel", 2)
    return {1: [whole], 2: [whole, cut]}


def native_parameters(model, source):
    """All that has loaded, but for the decoder's projections and experts."""
    layers = layers_of(model, source).values()
    packed = {id(p) for layer in layers for n, p in layer.named_parameters() if "weight" in n}
    return {
        name: parameter.astype("float32").numpy()
        for name, parameter in model.named_parameters()
        if parameter._is_initialized() and id(parameter) not in packed and "proj_bias" not in name
    }


def check_routes(source, folder, format, draft=None):
    converted, unpacked = folders_of(source, folder, format), folder
    if source.config["model_type"] == "gpt_oss":  # FastDeploy itself cannot cut these experts
        tensors = {name: array for name, array in source.stored().items() if "experts" not in name}
        unpacked = source.save(folder.with_name("bare"), tensors)
    for rank, ranks in RANKS:

        def load(folder, quantization, rank=rank, ranks=ranks):
            own = None if draft is None else folder / draft
            return deployment.load_rank(folder, quantization, rank, ranks, own)

        stock = native_parameters(load(unpacked, None), source)
        results = []
        for model in load(folder, flag(format)), *(load(each, None) for each in converted[ranks]):
            floats = [(pattern, None) for pattern in model_classes.KEPT]
            results.append(check_each(model, Expected(source, format, False, floats, rank, ranks)))
            np.testing.assert_equal(results[-1], results[0])
            own = native_parameters(model, source)
            assert own.keys() == stock.keys()
            for name, values in stock.items():
                np.testing.assert_array_equal(own[name], values, name)


@pytest.mark.parametrize("make", model_classes.ALL, ids=lambda make: make.__name__)
def test_the_layers_match_numpy_and_the_rest_is_as_without_the_plug_in(tmp_path, make):
    source = make()
    format = "mxfp4" if make is model_classes.gpt_oss else "w4a8"
    check_routes(source, source.save(tmp_path / "source"), format)


def test_glms_draft_is_a_further_layer_of_its_folder(tmp_path):
    source = model_classes.glm_moe()
    check_routes(source, source.save(tmp_path / "source"), "w4a8", draft=".")


@pytest.mark.parametrize("has_config", [True, False])
def test_ernies_draft_is_a_subfolder(tmp_path, has_config):
    source, folder = model_classes.ernie_draft(), tiny_models.ernie_moe().save(tmp_path / "source")
    source.save(folder / "mtp")
    if not has_config:
        (folder / "mtp" / "config.json").unlink()
    check_routes(source, folder, "w4a8", draft="mtp")


def test_a_draft_in_floating_point_follows_the_flag_beside_a_converted_model(tmp_path):
    source, folder = model_classes.ernie_draft(), tiny_models.ernie_moe().save(tmp_path / "source")
    packed = convert(folder, tmp_path / "packed", "fp8")
    shutil.copytree(source.save(tmp_path / "draft"), packed / "mtp")
    for quantization, format in ("qgemm_fp8", "fp8"), (None, None):
        draft = deployment.load_rank(packed, quantization, 0, 1, packed / "mtp")
        check_each(draft, Expected(source, format))
