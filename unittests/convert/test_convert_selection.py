"""Choosing layers, and what the command reports."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from checkpoints import (
    COMMAND,
    DATA,
    EXPERTS,
    LAYER,
    convert,
    format_options,
    moe_model,
    normal,
    read,
    refusal,
    stacked,
    write_source,
)

from paddle_qgemm import formats
from paddle_qgemm.cli import progress
from paddle_qgemm.storage.selection import Selection
from support.command import run

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("name", "options", "format"),
    [
        ("layers.1.mlp.gate_proj.weight", {}, "fp8"),
        ("layers.1.mlp.shared_experts.up_proj", {}, "fp8"),
        ("layer.1.attention.output.dense.weight", {}, "fp8"),
        ("model.embed_tokens.weight", {}, None),
        ("transformer.wte.weight", {}, None),
        ("tok_emb.weight", {}, None),
        ("pos_emb.weight", {}, None),
        ("proj_out.weight", {}, None),
        ("cls.predictions.transform.dense.weight", {}, None),
        ("cls.predictions.decoder.weight", {}, None),
        ("cls.seq_relationship.weight", {"include": "cls"}, "fp8"),
        ("layers.1.mlp.gate.weight", {}, None),
        ("layers.1.mlp.shared_expert_gate.weight", {}, None),
        ("layers.1.block_sparse_moe.router.layer.weight", {}, None),
        ("lm_head.weight", {"include": "*"}, None),
        ("lm_head.weight", {"include": ["*", "lm_head"]}, "fp8"),
        ("lm_head.weight", {"layer_formats": {"*lm_head*": "w4a8"}}, "w4a8"),
        ("layers.1.mlp.gate.weight", {"include": "layers.1.*"}, None),
        ("layers.1.mlp.gate.weight", {"layer_formats": {"mlp": "w4a8"}}, None),
        ("model.layers.1.q_proj.weight", {"include": "layers.1"}, "fp8"),
        ("model.layers.10.q_proj.weight", {"include": "layers.1"}, None),
        ("layers.1.q_proj.weight", {"include": "q_proj", "exclude": "layers.[01]"}, None),
        ("attn.q_proj.weight", {"layer_formats": {"q_*": "w4a8", "attn": "block_fp8"}}, "w4a8"),
        ("block_sparse_moe.input_linear.weight", {"layer_formats": {"experts": "w4a8"}}, "w4a8"),
    ],
)
def test_selection(name, options, format):
    assert Selection("fp8", **options).format_of(name) == format


@pytest.fixture
def model(rng):
    return moe_model(rng, inner=128)


@pytest.fixture
def source(tmp_path, model):
    return write_source(tmp_path / "source", *model)


def test_patterns_on_the_command_line(tmp_path, source):
    patterns = "--layer-format", "*.experts.*=w4a8", "--exclude", "[kv]_proj", "--exclude", "o_proj"
    convert(source, tmp_path / "out", "--format", "block_fp8", *patterns)
    _, entries, copies = read(tmp_path / "out")
    assert {name: entry.format for name, entry in entries.items()} == {
        f"{EXPERTS}.gate_up_proj.weight": "w4a8",
        f"{EXPERTS}.down_proj.weight": "w4a8",
        f"{LAYER}.self_attn.q_proj.weight": "block_fp8",
    }
    assert f"{LAYER}.self_attn.k_proj.weight" in copies


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--exclude", "exprts"], "'exprts' matches no layer"),
        (["--exclude", "*"], "no linear layer"),
        (["--layer-format", "experts"], "like experts=w4a8"),
        (["--layer-format", "experts=int4"], "got 'int4'"),
        (["--prune", "magnitude"], "--prune is for sparse_fp8"),
        (["--layer-format", "q_proj=sparse_fp8"], "q_proj.weight is not 2:4"),
    ],
)
def test_bad_options(tmp_path, source, options, complaint):
    assert complaint in refusal("convert", source, tmp_path / "out", "--format", "fp8", *options)
    assert not (tmp_path / "out").exists()


def test_pruning_says_what_it_costs(tmp_path, source):
    result = run("convert", source, tmp_path / "out", *format_options("sparse_fp8"))
    assert result.exit_code == 0 and "costs much quality" in result.stderr


@pytest.mark.parametrize("format", formats.NAMES)
def test_the_plan_the_report_and_inspect_agree_with_the_files(tmp_path, model, source, format):
    dest = tmp_path / "out"
    plan = convert(source, dest, *format_options(format), "--dry-run")
    assert not dest.exists()
    report = convert(source, dest, *format_options(format))
    assert json.loads(run("inspect", dest, "--json").stdout) == report

    assert report["bytes_before"] == sum(tensor.nbytes for tensor in model[0].values())
    on_disk = sum(path.stat().st_size for path in dest.glob("*.safetensors"))
    assert on_disk - 8000 < report["bytes_after"] < on_disk
    errors = {weight["name"]: weight.pop("error") for weight in report["weights"]}
    actions = {weight.pop("action") for weight in plan["weights"]}
    for item in (*plan["weights"], *plan["copied"]):
        assert item.pop("reason")
    assert report.pop("checksums")
    assert plan == report and actions == {"prune" if format == "sparse_fp8" else "quantize"}

    name, original = f"{EXPERTS}.down_proj.weight", stacked(model[0], "down_proj").astype(float)
    error = np.linalg.norm(read(dest)[0][name] - original) / np.linalg.norm(original)
    assert errors[name] == pytest.approx(error)


def test_the_table_lists_the_largest_errors_first_and_names_as_they_are(tmp_path, rng):
    odd = "[/red]:smile:.weight"
    tensors = {f"layers.{index}.fc.weight": normal(rng, 16, 128) for index in range(12)}
    source = write_source(tmp_path / "source", tensors | {odd: normal(rng, 16, 128)})
    options = "--format", "fp8", "--layer-format", "*smile*=w4a8"
    plan = run("convert", source, tmp_path / "out", *options, "--dry-run").stdout
    assert "layers.*.fc.weight 12 16x128 quantize to fp8" in " ".join(plan.split())
    table = run("convert", source, tmp_path / "out", *options).stdout
    assert table.splitlines()[1].split()[:2] == [odd, "w4a8"]
    assert "53.2 kB before" in table
    assert run("inspect", tmp_path / "out").stdout == table


def test_the_plan_gives_each_decision_and_its_reason(tmp_path, source):
    options = "--format", "fp8", "--exclude", "o_proj", "--tensor-parallel", 2, "--dry-run"
    table = run("convert", source, tmp_path / "out", *options).stdout
    lines = table.partition("\n\n")[0].splitlines()[1:]
    rows = {line.split()[0].split(".")[-2]: line for line in lines}
    assert "text k; nk by its part's hidden size; not cut: the other end" in rows["k_proj"]
    assert "text gate_up; nk by its part's hidden size" in rows["gate_up_proj"]
    assert "left out" in rows["o_proj"]
    assert "router, kept by default" in rows["gate"]
    assert "not a linear layer" in rows["input_layernorm"]


def test_inspect_lists_every_layer_with_its_method(tmp_path, rng):
    tensors = {f"layers.{index}.fc.weight": normal(rng, 16, 128) for index in range(12)}
    source = write_source(tmp_path / "source", tensors)
    options = "--exclude", "layers.0", "--layer-format", "layers.1=sparse_fp8"
    convert(source, tmp_path / "out", "--format", "fp8", "--prune", "magnitude", *options)
    rows = [line.split() for line in run("inspect", tmp_path / "out", "--all").stdout.splitlines()]
    assert {row[0]: row[3] for row in rows[1:-4]} == dict.fromkeys(tensors, "rounding") | {
        "layers.0.fc.weight": "copy",
        "layers.1.fc.weight": "magnitude",
    }


def test_the_help_explains_every_format_and_its_examples_run(tmp_path, rng, monkeypatch):
    lines = [line.split() for line in run("convert", "--help").stdout.splitlines()]
    assert set(formats.NAMES) <= {words[0] for words in lines if len(words) > 3}
    examples = [words[1:] for words in lines if words[:2] == ["paddle-qgemm", "convert"]]
    assert len(examples) > 2
    monkeypatch.chdir(tmp_path)
    tensors, config = moe_model(rng)
    write_source(
        tmp_path / "MODEL", tensors | {"model.layers.1.fc.weight": normal(rng, 8, 8)}, config
    )
    (tmp_path / "AWQ").symlink_to(DATA / "written" / "awq")
    for example in examples:
        assert run(*example, "--force").exit_code == 0


def test_a_log_gets_lines_of_progress(tmp_path, source, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    lines = run("convert", source, tmp_path / "out", "--format", "fp8").stderr.splitlines()
    shown = [int(line.removeprefix("progress: ").partition("%")[0]) for line in lines]
    assert len(shown) > 5 and shown == sorted(set(shown)) and shown[-1] == 100


def test_a_terminal_gets_a_progress_bar(tmp_path, source):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "convert", source, tmp_path / "out", "--format", "fp8", "--json"]
    environment = {"TERM": "xterm", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # EIO once it has exited
        while chunk := terminal.read(4096):
            shown += chunk
    size = json.loads(process.communicate()[0])["bytes_before"] / 1000
    assert f"{size:.1f}/{size:.1f} kB".encode() in shown


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_reader_that_stops_early_is_no_error_to_report(tmp_path, source, options):
    command = [*COMMAND, "convert", source, tmp_path / "out", "--format", "fp8", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert all(line.startswith(b"progress: ") for line in process.stderr)
    assert len(read(tmp_path / "out")[0]) == 6


def test_converting_imports_neither_paddle_nor_pytorch():
    code = "import sys, paddle_qgemm.cli; assert not {'paddle', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
