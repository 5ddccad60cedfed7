"""Recording while FastDeploy's models run, and converting with what was recorded."""

import json

import deployment
import numpy as np
import pytest
import tiny_models
from layer_checks import Expected, layers_of

from paddle_qgemm.convert.report import describe_checkpoint
from paddle_qgemm.storage.samples import read_samples
from support.numbers import BF16

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]

TOKENS = 600
TEXT = np.random.default_rng(0).integers(0, tiny_models.VOCABULARY, (2, 400))


def flag(folder, **keys):
    return json.dumps({"quantization": "qgemm_fp8", "record": str(folder), **keys})


@pytest.mark.parametrize("model", ["qwen3_moe", "ernie_moe"])
def test_the_experts_record_what_is_served_and_not_the_warm_up(tmp_path, model):
    source = getattr(tiny_models, model)()
    folder, samples = source.save(tmp_path / "source"), tmp_path / "samples"
    loaded, seen = deployment.load(folder, flag(samples, record_tokens=TOKENS)), []
    deployment.logits(loaded, [5] * 64, is_dummy=True)
    name = f"{source.root}.layers.1.mlp.experts"
    layers_of(loaded, source)[name].packed.register_forward_pre_hook(lambda _, a: seen.append(a))
    logits = [deployment.logits(loaded, tokens) for tokens in TEXT]

    (recorded,) = read_samples(samples).values()  # with no exit, which a server never reaches
    x = np.concatenate([call[0].numpy() for call in seen])[:TOKENS]
    np.testing.assert_array_equal(recorded.read("x"), x.astype(BF16))
    ids, weights = Expected(source, "fp8").routing(name, x)
    np.testing.assert_array_equal(recorded.read("ids"), ids)
    np.testing.assert_allclose(recorded.read("weights"), weights, rtol=1e-4)
    plain = deployment.load(folder, "qgemm_fp8")
    np.testing.assert_array_equal(logits[0], deployment.logits(plain, TEXT[0]))


@pytest.mark.parametrize("model", ["qwen3_moe", "ernie_moe"])
def test_a_served_folder_is_converted_again_with_its_recording(tmp_path, model):
    source = getattr(tiny_models, model)()
    served = tiny_models.convert(source.save(tmp_path / "source"), tmp_path / "fp8", "fp8")
    samples = tmp_path / "samples"
    loaded = deployment.load(served, flag(samples, record_tokens=TOKENS, record_include=["*"]))
    for tokens in TEXT:
        deployment.logits(loaded, tokens)
    out = tiny_models.convert(served, tmp_path / "out", "w4a8", "--calibration", samples)
    assert {w["method"] for w in describe_checkpoint(out, verify=False)["weights"]} == {"gptq"}
    assert np.isfinite(deployment.logits(deployment.load(out), TEXT[0, :9])).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"record_tokens": "9"}, "must be a whole number"),
        ({"record_tokens": 9, "record": None}, "must name the folder"),
        ({"record_include": 3}, "must be a pattern"),
        ({"record_include": "nope"}, "matches no"),
    ],
)
def test_what_cannot_be_recorded_is_refused(tmp_path, keys, message):
    folder = tiny_models.qwen2().save(tmp_path / "source")
    with pytest.raises(ValueError, match=message):
        deployment.load(folder, flag(tmp_path / "samples", **keys))


def test_a_restarted_server_comes_up_and_keeps_the_recording(tmp_path):
    folder, samples = tiny_models.qwen2().save(tmp_path / "source"), tmp_path / "samples"
    found = []
    for tokens in TEXT:
        deployment.logits(deployment.load(folder, flag(samples, record_tokens=9)), tokens)
        found.append({path.name: path.read_bytes() for path in samples.iterdir()})
    assert len(found[0]) == 2 and found[1] == found[0]


@pytest.mark.parametrize("option", ["use_cudagraph", "graph_opt_level"])
def test_graphs_are_refused(tmp_path, option):
    from paddle_qgemm.engines.fastdeploy import recording

    folder = tiny_models.qwen2().save(tmp_path / "source")
    fd_config = deployment.configure(folder, flag(tmp_path / "samples"))
    setattr(fd_config.graph_opt_config, option, 1)  # afterwards, as FastDeploy has none on a CPU
    with pytest.raises(ValueError, match="runs eagerly; add --graph-optimization-config"):
        recording.start(fd_config)
