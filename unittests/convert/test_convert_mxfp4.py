"""MXFP4 sources, and whole four-bit models on several ranks.

data/deepseek_v4 holds seeded random bytes under DeepSeek's names and dtypes, and the digest of what
transformers 5.27.1 dequantizes them to.
"""

import json

import numpy as np
import pytest
from checkpoints import (
    DATA,
    LAYER,
    assert_same_weights,
    convert,
    digest,
    read,
    reassemble,
    refusal,
    warnings_of,
    write_source,
)
from four_bits import E8M0, MODELS, deepseek_v4, mxfp4, mxfp4_numbers

from support.command import run

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("many_slabs")]

MXFP4 = "--format", "mxfp4"


def inspected(folder):
    return json.loads(run("inspect", folder, "--json").stdout)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_a_model_whole_and_cut_at_once_or_later(tmp_path, rng, model):
    source, expected, options = model(rng, tmp_path / "source")
    planned = convert(source, tmp_path / "whole", *options, "--dry-run")
    report = convert(source, tmp_path / "whole", *options)
    assert_same_weights(read(tmp_path / "whole")[0], expected)
    assert inspected(tmp_path / "whole") == report
    assert not any("rounded_groups" in weight for weight in report["weights"])
    assert [c["name"] for c in planned["copied"]] == [c["name"] for c in report["copied"]]
    if "--requantize" not in options:
        assert {(w["method"], w["error"]) for w in report["weights"]} == {("repack", 0)}

    ranks = "--tensor-parallel", 3, "--expert-parallel", 2
    for origin, name in ((source, "cut"), (tmp_path / "whole", "later")):
        convert(origin, tmp_path / name, *options, *ranks)
        assert_same_weights(reassemble(tmp_path / name, 6), expected)
        _, entries, copies = read(tmp_path / name, 5)
        _, whole_entries, whole_copies = read(tmp_path / "whole")
        assert_same_weights(copies, whole_copies)
        assert all(entry.options == whole_entries[n].options for n, entry in entries.items())
        stacks = [entry for entry in entries.values() if len(entry.shape) == 3]
        assert stacks and all(entry.shape[1:] != entry.shard.full_shape[1:] for entry in stacks)


def test_deepseek_v4_is_read_as_transformers_reads_it(tmp_path):
    convert(DATA / "deepseek_v4" / "model.safetensors", tmp_path, *MXFP4)
    wanted = (DATA / "deepseek_v4" / "dequantized.sha256").read_text().strip()
    assert digest(read(tmp_path)[0]["w2.weight"]) == wanted


@pytest.mark.parametrize("format", ["mxfp4", "block_fp8"])
def test_deepseek_v4_keeps_both_of_its_formats(tmp_path, rng, format):
    source, expected, _ = deepseek_v4(rng, tmp_path / "source")
    said = warnings_of(source, tmp_path / "out", "--format", format)
    assert "kept in the source's format" in said
    weights, entries, _ = read(tmp_path / "out")
    assert_same_weights(weights, expected)
    for name, entry in entries.items():
        assert entry.format == ("mxfp4" if ".experts." in name else "block_fp8")


def layer(name, values, exponents):
    return {f"{name}.weight_packed": values, f"{name}.weight_scale": exponents}


def test_groups_below_their_channels_exponents_are_counted_once_and_cut_alike(tmp_path, rng):
    """The ranks share the rows of k and v, and the largest scale of o is on one rank alone."""
    qkv, o = f"{LAYER}.self_attn.qkv_proj", f"{LAYER}.self_attn.o_proj"
    tensors, dense = {}, {}
    for name, n in {qkv: 512, o: 256}.items():
        values, exponents, _ = mxfp4(rng, n, 256)
        exponents[:] = 127
        exponents[-1, 4:] = 127 - np.array([14, 15, 16, 40])
        exponents[-2, 7], values[-2, -16:] = 0, 0x88  # zeros need no exponent
        tensors |= layer(name, values, exponents)
        dense[f"{name}.weight"] = mxfp4_numbers(values, exponents)
    config = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    source = write_source(tmp_path / "source", tensors, config)
    report = convert(source, tmp_path / "whole", *MXFP4)
    weights = read(tmp_path / "whole")[0]
    for name, weight in weights.items():
        changed = (weight != dense[name]).reshape(len(weight), -1, 32).any(axis=-1)
        assert np.argwhere(changed).tolist() == [[len(weight) - 1, g] for g in (5, 6, 7)]
    assert all(w["rounded_groups"] == 3 and 0 < w["error"] < 1e-5 for w in report["weights"])

    for origin, name in ((source, "cut"), (tmp_path / "whole", "later")):
        assert not warnings_of(origin, tmp_path / name, *MXFP4, "--tensor-parallel", 2)
        assert_same_weights(reassemble(tmp_path / name, 2), weights)
        assert "15 exponents of their channel: 6, in 2 of" in run("inspect", tmp_path / name).stdout
    assert "exponents" not in run("convert", DATA / "gpt_oss", tmp_path / "exact", *MXFP4).stdout


@pytest.mark.parametrize(
    ("exponents", "complaint"),
    [
        (None, "has no fc.weight_scale"),
        (np.full((8, 2), 255, np.uint8), "NaN or Inf at output channel 0"),
        (np.full((8, 2), 254, np.uint8), "NaN or Inf at output channel 0"),
        (np.full((8, 4), 127, np.uint8), "is uint8 [8, 4], but MXFP4 of [8, 64]"),
        (np.ones((8, 2), np.float32), "is float32 [8, 2], but MXFP4"),
    ],
)
def test_bad_exponents(tmp_path, rng, exponents, complaint):
    tensors = layer("fc", mxfp4(rng, 8, 64)[0], exponents)
    source = write_source(tmp_path / "source", {n: t for n, t in tensors.items() if t is not None})
    assert complaint in refusal("convert", source, tmp_path / "out", *MXFP4)


@pytest.mark.parametrize("exponent", [0, 1, 14, 250])
def test_exponents_at_the_ends_of_their_range_lose_nothing(tmp_path, rng, exponent):
    values, exponents = mxfp4(rng, 8, 64)[0], np.full((8, 2), exponent, np.uint8)
    source = write_source(tmp_path / "source", layer("fc", values, exponents))
    convert(source, tmp_path / "out", *MXFP4)
    assert_same_weights(read(tmp_path / "out")[0], {"fc.weight": mxfp4_numbers(values, exponents)})


def test_int8_with_exponents_is_not_taken_for_fp4(tmp_path):
    tensors = {"fc.weight": np.ones((8, 64), np.int8), "fc.scale": np.ones((8, 2), E8M0)}
    source = write_source(tmp_path / "source", tensors)
    assert "fc.scale is float8_e8m0fnu [8, 2]" in refusal("convert", source, tmp_path / "o", *MXFP4)
