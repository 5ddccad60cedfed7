"""A calibration can be left alone: faults come first, and solved work is reused, not lost."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import (
    BF16,
    EXPERTS,
    LAYER,
    contents,
    convert,
    moe_model,
    refusal,
    write_source,
)

from paddle_qgemm.convert.calibrated import checks, stage
from paddle_qgemm.convert.targets import Target
from paddle_qgemm.storage.manifest import UNFINISHED
from paddle_qgemm.storage.samples import Origin, Writer

pytestmark = pytest.mark.host

HIDDEN, INNER, COUNT, TOKENS = 32, 32, 4, 512
W4A8 = "--format", "fp8", "--layer-format", "experts=w4a8"
SPARSE = "--format", "sparse_fp8", "--prune", "calibrated", "--steps", 2, "--include", "experts"
DOWN = f"{EXPERTS}.down_proj.weight"


class Case:
    """A small mixture and its traffic. Change them, and then `write` them."""

    def __init__(self, folder, rng):
        self.source, self.samples, self.dest = (folder / n for n in ("source", "samples", "out"))
        self.tensors, self.config = moe_model(rng, HIDDEN, INNER, COUNT, 1, 1, 16)
        self.probe = self.tensors[f"{EXPERTS}.0.gate_proj.weight"][:8]
        self.rows = {
            "x": rng.normal(size=(TOKENS, HIDDEN)),
            "ids": rng.integers(COUNT, size=(TOKENS, 1)),
            "weights": rng.uniform(0.1, 1, (TOKENS, 1)),
        }
        self.solved, self.stop_after, self.meanwhile = [], None, lambda: None

    def write(self, *formula):
        for folder in self.source, self.samples:
            shutil.rmtree(folder, ignore_errors=True)
        write_source(self.source, self.tensors, self.config)
        with Writer(self.samples) as writer:
            writer.introduce(EXPERTS, Origin((COUNT, 2 * INNER, HIDDEN), self.probe, *formula))
            writer.add(EXPERTS, self.rows)
        return self

    def convert(self, *options, dest=None):
        self.solved.clear()
        report = convert(self.source, dest or self.dest, *options, "--calibration", self.samples)
        return next((weight for weight in report["weights"] if weight["name"] == DOWN), None)

    def refusal(self, *options):
        self.solved.clear()
        return refusal("convert", self.source, self.dest, *options, "--calibration", self.samples)

    def interrupt(self):
        self.stop_after = 2
        assert "killed" in self.refusal(*W4A8)
        self.stop_after = None
        return sorted((self.dest / UNFINISHED / "solved").iterdir())

    def assert_as_if_never_stopped(self, *options):
        self.convert(*options, dest=self.dest.with_name("clean"))
        assert contents(self.dest) == contents(self.dest.with_name("clean"))


@pytest.fixture
def case(tmp_path, rng, monkeypatch):
    case, solve = Case(tmp_path, rng), stage.solve

    def watched(task):
        if len(case.solved) == case.stop_after:
            raise ValueError("killed")
        case.solved += [member.expert for member in task.members]
        case.meanwhile()
        return solve(task)

    monkeypatch.setattr(stage, "solve", watched)
    return case


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.input_layernorm.weight",
        f"{LAYER}.self_attn.v_proj.weight",
        f"{EXPERTS}.3.down_proj.weight",
        f"{EXPERTS}.3.up_proj.bias",
    ],
)
def test_a_nan_anywhere_is_found_before_any_solving(case, name):
    case.tensors.setdefault(name, np.zeros(INNER, BF16))[-1] = np.nan
    assert "NaN or Inf" in case.write().refusal(*W4A8)
    assert not case.solved and not case.dest.exists()


def test_a_nan_in_the_draft_model_is_found_before_any_solving(case):
    case.write()
    case.tensors[f"{LAYER}.self_attn.v_proj.weight"][-1] = np.nan
    write_source(case.source / "mtp", case.tensors, case.config)
    assert "NaN or Inf" in case.refusal(*W4A8)
    assert not case.solved


def test_a_dense_weight_and_a_small_disk_are_found_before_any_solving(case, monkeypatch):
    assert "not 2:4" in case.write().refusal(*W4A8, "--layer-format", "v_proj=sparse_fp8")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
    assert "GB free" in case.refusal(*W4A8)
    assert not case.solved and not case.dest.exists()


def test_what_changes_no_number_does_not_stop_a_resume(case):
    case.write().interrupt()
    case.config["max_position_embeddings"] = 9
    case.write()  # new files, as after a copy
    for path in *case.samples.iterdir(), *case.source.iterdir():
        path.chmod(0o640)
    case.meanwhile = lambda: (case.source / "generation_config.json").write_text(f"{case.solved}")
    case.meanwhile()
    case.convert(*W4A8)
    assert case.solved == [2, 3]
    assert (case.dest / "generation_config.json").read_text() == "[2, 3]"
    case.meanwhile = lambda: None
    case.assert_as_if_never_stopped(*W4A8)


def test_a_file_that_is_touched_during_the_run_costs_no_solved_expert(case):
    def touch():
        if len(case.solved) == 3:
            os.utime(min(case.samples.glob("*.safetensors")), (0, 0))

    case.meanwhile = touch
    assert "changed while it was being read" in case.write().refusal(*W4A8)
    case.convert(*W4A8)
    assert case.solved == [2, 3]


@pytest.mark.parametrize(
    ("change", "again"),
    [("norm", []), ("ranks", []), ("weight", [1]), ("routing", [0, 1]), ("formula", [0, 1])],
)
def test_a_change_is_refused_and_force_solves_again_only_what_it_touches(case, change, again):
    solved, options = case.write().interrupt(), W4A8
    if change == "norm":
        case.tensors[f"{LAYER}.input_layernorm.weight"] *= 2
    elif change == "ranks":
        options += "--expert-parallel", 2
    elif change == "weight":
        case.tensors[f"{EXPERTS}.1.up_proj.weight"][3] *= 2
    elif change == "routing":
        case.rows["weights"][5] /= 2
    else:
        case.config["swiglu_limit"] = 0.1
    assert "--force" in case.write().refusal(*options)
    assert len(solved) == 2 and all(path.exists() for path in solved)
    case.convert(*options, "--force")
    assert case.solved == [*again, 2, 3]
    case.assert_as_if_never_stopped(*options)


def test_no_resume_takes_the_work_of_another_solver(case, monkeypatch):
    case.write().interrupt()
    monkeypatch.setattr(checks, "REVISION", checks.REVISION + 1)
    assert "--force" in case.refusal(*W4A8)
    case.convert(*W4A8, "--force")
    assert case.solved == [0, 1, 2, 3]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_solution_is_solved_again(case, damage):
    file = case.write().interrupt()[0]
    file.write_bytes(damage(file.read_bytes()))
    case.convert(*W4A8)
    assert len(case.solved) == 3
    case.assert_as_if_never_stopped(*W4A8)


@pytest.mark.parametrize(("key", "padding"), [("ids", -1), ("weights", 0), ("x", 0)])
def test_padding_is_neither_held_out_nor_solved_on(case, key, padding):
    wanted = case.write().convert(*SPARSE, dest=case.dest.with_name("unpadded"))["output_error"]
    case.rows = {name: np.vstack([rows, rows[:100]]) for name, rows in case.rows.items()}
    case.rows["x"][TOKENS:] = np.nan
    case.rows[key][TOKENS:] = padding
    got = case.write().convert(*SPARSE, "--max-error", 0.05)
    assert got["format"] == "fp8" and got["refused_error"] == pytest.approx(wanted, rel=1e-5)


def test_max_error_does_not_pass_what_it_cannot_measure(case):
    case.tensors[f"{EXPERTS}.3.down_proj.weight"][:] = 0
    case.rows["ids"][-TOKENS // 16 :] = 3
    assert "cannot judge" in case.write().refusal(*W4A8, "--max-error", 0.5)


def test_zeros_are_no_samples(case):
    case.rows["x"][20:] = 0
    assert f"Another {TOKENS - 20} are all zeros" in case.write().refusal(*SPARSE)


def test_samples_that_were_zeroed_on_the_disk_are_refused(case):
    (file,) = case.write().samples.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1000] + bytes(1000))
    assert "does not match its checksum" in case.refusal(*SPARSE)


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_probe_that_shows_nothing_is_refused(case, value):
    case.probe = np.full_like(case.probe, value)
    assert "from another model" in case.write().refusal(*W4A8)


@pytest.mark.parametrize("is_own", [True, False])
def test_a_fused_layers_samples_are_checked_though_its_first_part_is_left_out(case, rng, is_own):
    write_source(case.source, case.tensors, case.config)
    q = case.tensors[f"{LAYER}.self_attn.q_proj.weight"][:8]
    with Writer(case.samples) as writer:
        name, probe = f"{LAYER}.self_attn.qkv_proj", q if is_own else rng.normal(size=q.shape)
        writer.introduce(name, Origin((48, HIDDEN), probe))
        writer.add(name, {"x": case.rows["x"]})
    options = "--format", "w4a8", "--include", "[kv]_proj"
    if is_own:
        case.convert(*options)
    else:
        assert "k_proj are from another model" in case.refusal(*options)


@pytest.mark.parametrize(
    ("config", "recorded", "message"),
    [
        ({"hidden_act": "gelu"}, ("swiglu", None), "was recorded with activation='swiglu'"),
        ({"hidden_act": "silu"}, ("swiglu", 7), "limit=7, but the source has 'swiglu' and None"),
        ({"swiglu_limit": 7}, ("swiglu", None), "limit=None, but the source has None and 7"),
        ({}, ("relu", None), "was recorded with activation='relu'"),
        ({"hidden_act": "relu2"}, (), "cannot compute"),
    ],
)
def test_a_recording_of_another_formula_is_refused(case, config, recorded, message):
    case.config |= config
    assert message in case.write(*recorded).refusal(*W4A8)


def test_the_formula_comes_from_the_source_or_else_from_the_recording(case):
    def error(name, *recorded):
        return case.write(*recorded).convert(*W4A8, dest=case.dest / name)["output_error"]

    plain, recorded = error("plain"), error("recorded", "geglu_tanh", 0.1)
    case.config |= {"hidden_act": "gelu", "swiglu_limit": 0.1}
    assert error("stated") == error("both", "geglu_tanh", 0.1) == recorded != plain


def test_listed_biases_count_in_a_folder_that_was_converted_before(case):
    for expert in range(COUNT):
        case.tensors[f"{EXPERTS}.{expert}.up_proj.bias"] = np.full(INNER, 4 + expert, BF16)
    wanted = case.write().convert(*W4A8, dest=case.dest.with_name("direct"))["output_error"]
    convert(case.source, served := case.dest.with_name("fp8"), "--format", "fp8")
    case.source = served
    assert case.convert(*W4A8)["output_error"] == pytest.approx(wanted, rel=0.1)


def test_a_layers_size_is_not_summed_for_each_expert(case, monkeypatch):
    """That took minutes for a model of thousands of experts."""
    calls, nbytes = [], Target.nbytes.fget
    monkeypatch.setattr(Target, "nbytes", property(lambda t: calls.append(t) or nbytes(t)))
    case.meanwhile = lambda: counts.append(len(calls))
    counts = []
    case.write().convert(*W4A8)
    assert len(counts) == COUNT and len(set(counts)) == 1


@pytest.mark.parametrize(("environment", "threads"), [({}, 3), ({"OPENBLAS_NUM_THREADS": "1"}, 1)])
def test_the_solvers_do_not_inherit_paddles_single_thread(case, environment, threads):
    script = """
import sys, threadpoolctl
from paddle_qgemm.calibration import threads
from paddle_qgemm.cli.main import app
from paddle_qgemm.convert.calibrated import solving
compress, threads.usable_cores = solving.compress, lambda: 3
def watched(*arguments):
    print(threadpoolctl.threadpool_info()[0]["num_threads"], file=sys.stderr)
    return compress(*arguments)
solving.compress = watched
app()
"""
    case.write()
    others = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    command = "convert", case.source, case.dest, *W4A8, "--calibration", case.samples
    done = subprocess.run(
        [sys.executable, "-c", script, *command],
        env=others | {"OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert [line for line in done.stderr.split("\n") if line.isdigit()] == [f"{threads}"] * COUNT
