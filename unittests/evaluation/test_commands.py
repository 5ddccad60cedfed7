"""`paddle-qgemm record` and `paddle-qgemm evaluate`, as a user runs them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("paddle_qgemm.evaluation")

import torch
from tiny_families import (
    MIXTURES,
    WINDOW,
    convert,
    evaluate,
    load,
    perplexity,
    save,
    windows_of,
    write_text,
)

from paddle_qgemm.cli import progress
from paddle_qgemm.evaluation.text import read_windows
from paddle_qgemm.storage.samples import read_samples
from support.command import run, succeed

pytestmark = pytest.mark.host


@pytest.mark.parametrize("family", MIXTURES)
def test_the_figures_are_those_of_transformers(saved, text, tmp_path, family):
    source, tuned = saved(family), shutil.copytree(saved(family), tmp_path / "tuned")
    model, windows = load(source), windows_of(text, 256)
    expected = model(windows).logits
    for parameter in model.parameters():
        parameter.mul_(1 + 0.2 * torch.randn_like(parameter))
    model.save_pretrained(tuned)
    logits = model(windows).logits
    p, q = (each[:, :-1].flatten(0, 1).log_softmax(-1) for each in (expected, logits))

    first, second = evaluate(text, source, tuned)
    assert (first["name"], first["kl"], first["same_top_token"]) == (str(source), 0, 1)
    assert first["perplexity"] == pytest.approx(perplexity(expected, windows), rel=1e-5)
    assert second["perplexity"] == pytest.approx(perplexity(logits, windows), rel=1e-5)
    kl = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert second["kl"] == pytest.approx(float(kl), rel=1e-3)
    assert second["same_top_token"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean())


def test_the_table_has_a_row_for_each_folder(saved, text, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    source = saved("qwen3_moe")
    folders = [convert(source, tmp_path / f"[b]{f}", f) for f in ("fp8", "w4a8", "sparse_fp8")]
    rows = evaluate(text, source, *folders)
    assert 0 < 4 * rows[1]["kl"] < rows[2]["kl"] < rows[3]["kl"]
    for row, folder in zip(rows[1:], folders, strict=True):
        report = json.loads(succeed("inspect", folder, "--json").stdout)
        assert (row["bytes"], rows[0]["bytes"]) == (report["bytes_after"], report["bytes_before"])

    result = succeed("evaluate", source, *folders, "--text", text, "--tokens=256", "--window=32")
    lines = [line.split() for line in result.stdout.splitlines()[1:]]
    assert [line[:2] for line in lines[1:]] == [[str(f), f.name[3:]] for f in folders]
    assert [line[4] for line in lines] == [f"{row['perplexity']:.3f}" for row in rows]
    assert result.stderr.splitlines()[-1].startswith("progress: 100% after")
    assert result.stderr.endswith("0:00:00 left\n")


def test_the_activations_are_rounded(saved, text, tmp_path):
    """The second folder has the first one's very weights, so only its activations are new."""
    source = saved("mixtral")
    model = load(source)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            parameter.copy_(parameter.sign() * 448 / 2**13)
    model.save_pretrained(exact := shutil.copytree(source, tmp_path / "exact"))
    folder = convert(exact, tmp_path / "fp8", "fp8")
    assert {
        w["error"] for w in json.loads(succeed("inspect", folder, "--json").stdout)["weights"]
    } == {0}
    assert 1e-4 < evaluate(text, exact, folder)[1]["kl"] < 0.1


@pytest.mark.parametrize("family", MIXTURES)
def test_a_recording_holds_what_the_layers_were_given(saved, text, tmp_path, family):
    source, options = saved(family), ("--tokens", 1024, "--window", WINDOW)
    succeed("record", source, text, tmp_path / "samples", *options)
    recorded = read_samples(tmp_path / "samples")

    model, seen = load(source), {}
    layer = model.model.layers[1]
    layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: seen.update(o=args))
    experts = next(each for each in layer.modules() if hasattr(each, "has_gate"))
    experts.register_forward_pre_hook(lambda _, args: seen.update(experts=args))
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)
    model(torch.tensor(read_windows(text, tokenizer, 1024, WINDOW, mixed=True)))
    [mixture] = [s for n, s in recorded.items() if "layers.1." in n and len(s.origin.shape) == 3]
    x, ids, weights = (each.numpy() for each in seen["experts"])
    np.testing.assert_allclose(mixture.read("x").astype(np.float32), x, 2**-8, 1e-5)
    np.testing.assert_array_equal(mixture.read("ids"), ids)
    np.testing.assert_allclose(mixture.read("weights"), weights, atol=1e-5)
    rows = recorded["model.layers.1.self_attn.o_proj"].read("x").astype(np.float32)
    np.testing.assert_allclose(rows, seen["o"][0].flatten(0, 1), 2**-8, 1e-5)

    folder = convert(source, tmp_path / "int4", "w4a8", "--calibration", tmp_path / "samples")
    weights = json.loads(succeed("inspect", folder, "--json").stdout)["weights"]
    assert {weight["method"] for weight in weights} == {"gptq"}


def test_calibration_brings_the_model_nearer(saved, text, tmp_path):
    source, other = saved("qwen3_moe"), write_text(tmp_path / "other.txt", 4096, seed=1)
    result = succeed("record", source, other, tmp_path / "samples", "--window", WINDOW)
    assert "has only 4,096 tokens" in result.stderr
    rounded = convert(source, tmp_path / "rounded", "w4a8")
    solved = convert(source, tmp_path / "solved", "w4a8", "--calibration", tmp_path / "samples")
    _, rounded, solved = evaluate(text, source, rounded, solved, tokens=1024)
    assert solved["kl"] < 0.8 * rounded["kl"]


@pytest.mark.parametrize(
    "family, patterns, names",
    [
        ("mixtral", "--include=experts", ["block_sparse_moe.experts"]),
        ("granitemoe", "--include=experts", ["block_sparse_moe"]),
        (
            "llama",
            "--include=self_attn --exclude=[qk]_proj",
            ["self_attn.o_proj", "self_attn.v_proj"],
        ),
        ("llama", "--include=lm_head", ["lm_head"]),
    ],
)
def test_patterns_are_the_converters(saved, text, tmp_path, family, patterns, names):
    succeed("record", saved(family), text, tmp_path / "samples", "--tokens=256", *patterns.split())
    recorded = read_samples(tmp_path / "samples")
    assert sorted({name.split(".", 3)[-1] for name in recorded}) == names
    assert {len(samples) for samples in recorded.values()} == {256}


def refusal(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def edited(source, folder, **fields):
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


@pytest.mark.parametrize(
    "family, changes, evidence",
    [
        ("mixtral", {"seed": 1}, "their weights differ"),
        ("mixtral", {"num_hidden_layers": 1}, "it lacks model.layers.1."),
        ("mixtral", {"num_hidden_layers": 3}, "the source has no model.layers.2."),
        ("mixtral", {"num_local_experts": 5}, "is [5, 512, 128], and the model's is [4, 512, 128]"),
        ("llama", {}, "it lacks"),
    ],
)
def test_a_folder_of_another_model_is_refused(saved, text, tmp_path, family, changes, evidence):
    folder = convert(save(family, tmp_path / "other", **changes), tmp_path / "fp8", "fp8")
    message = refusal("evaluate", saved("mixtral"), folder, "--text", text)
    assert f"{folder} is of another model" in message and evidence in message


def test_a_damaged_folder_is_refused(saved, text, tmp_path):
    folder = convert(saved("mixtral"), tmp_path / "fp8", "fp8")
    with (folder / "qgemm-00000.safetensors").open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    assert "checksum" in refusal("evaluate", saved("mixtral"), folder, "--text", text)


@pytest.mark.parametrize(
    "words, options, message",
    [
        (0, [], "too short: it has 0 tokens"),
        (100, [], "too short: it has 100 tokens, and needs 256"),
        (1000, ["--tokens=2000"], "too short: it has 1000 tokens for --tokens 2000"),
        (1000, ["--tokens=128"], "128 tokens cannot calibrate the 128 input channels"),
        (1000, ["--window=512"], "the model has 256 positions"),
        (1000, ["--device=tpu"], "--device must be"),
        (1000, ["--device=gpu:99"], "sees"),
        (1000, ["--include=exprets"], "'exprets' matches no layer"),
    ],
)
def test_bad_input_is_refused_before_any_work(saved, tmp_path, words, options, message):
    text = write_text(tmp_path / "text.txt", words)
    assert message in refusal("record", saved("mixtral"), text, tmp_path / "samples", *options)
    assert not (tmp_path / "samples").exists()


def test_what_cannot_be_run_or_recorded_is_refused_by_name(saved, text, tmp_path):
    samples = tmp_path / "samples"
    unknown = edited(saved("llama"), tmp_path / "unknown", model_type="alpaca9")
    assert "'alpaca9', an architecture that is unknown" in refusal("record", unknown, text, samples)
    wordless = edited(saved("llama"), tmp_path / "wordless")
    (wordless / "tokenizer.json").unlink()
    assert "has no tokenizer" in refusal("record", wordless, text, samples)
    assert "pass --exclude experts" in refusal("record", saved("llama4_text"), text, samples)
    succeed("record", saved("llama4_text"), text, samples, "--exclude=experts", "--tokens=256")
    assert "is not empty" in refusal("record", saved("llama"), text, samples)


OWN_CODE = """
import pathlib
import transformers

pathlib.Path({mark!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(saved, text, tmp_path, monkeypatch):
    modules = pytest.importorskip("transformers.dynamic_module_utils")
    monkeypatch.setattr(modules, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "modeling.OwnConfig", "AutoModelForCausalLM": "modeling.OwnModel"}
    known = edited(saved("llama"), tmp_path / "known", auto_map=classes)
    own = edited(known, tmp_path / "own", model_type="own")
    for folder in known, own:
        (folder / "modeling.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran")))
    assert "pass --trust-remote-code" in refusal("evaluate", own, own, "--text", text)
    expected = evaluate(text, known, known)[0]["perplexity"]
    assert not (tmp_path / "ran").exists()
    assert evaluate(text, own, own, "--trust-remote-code")[0]["perplexity"] == expected
    assert (tmp_path / "ran").exists()


@pytest.mark.slow
def test_neither_command_needs_paddle(saved, text, tmp_path):
    source = str(saved("mixtral"))
    script = f"""
import sys
sys.modules["paddle"] = None
from paddle_qgemm.cli.main import app
source, text = {source!r}, {str(text)!r}
for words in ["record", source, text, "samples"], ["evaluate", source, source, "--text", text]:
    assert not app([*words, "--tokens=256"], standalone_mode=False)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_ctrl_c_says_that_a_recording_is_unfinished(saved, text, tmp_path):
    script = """
import signal
from paddle_qgemm.cli import __main__
from paddle_qgemm.storage.samples import Writer
signal.signal(signal.SIGINT, signal.default_int_handler)
Writer.add = lambda *_: signal.raise_signal(signal.SIGINT)
__main__.main()
"""
    arguments = "record", saved("mixtral"), text, tmp_path / "samples", f"--window={WINDOW}"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 130
    assert result.stderr.endswith("the recording is unfinished, so delete it and record again\n")
