"""`pq.record` and `convert --calibration`, from an FP8 model to a calibrated one."""

import json
import shutil

import numpy as np
import paddle
import pytest
from checkpoints import (
    DATA,
    EXPERTS,
    LAYER,
    assert_same_weights,
    contents,
    convert,
    moe_model,
    read,
    reassemble,
    refusal,
    stacked,
    write_source,
)
from paddle import nn

import paddle_qgemm as pq
from paddle_qgemm.calibration.expert import Expert
from paddle_qgemm.convert.calibrated import stage
from paddle_qgemm.convert.plan import Options, make_plan
from paddle_qgemm.sources.source import open_source
from paddle_qgemm.storage import samples as sample_files
from paddle_qgemm.storage.names import layer_of, parent_of
from paddle_qgemm.storage.samples import Origin, Writer, read_samples
from paddle_qgemm.storage.selection import Selection
from support.command import run

pytestmark = pytest.mark.host

HIDDEN, TOKENS = 160, 2048
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj.weight", f"{EXPERTS}.down_proj.weight"
Q = f"{LAYER}.self_attn.q_proj.weight"
CHOSEN = "--include", "experts", "--include", "q_proj"
W4A8 = "--format", "w4a8", *CHOSEN
SPARSE = "--format", "sparse_fp8", "--prune", "calibrated", "--steps", 20, *CHOSEN


def traffic(seed, tokens=TOKENS):
    """Correlated inputs, routed to the first two experts. The third stays idle."""
    mixing = np.random.default_rng(0).normal(size=(12, HIDDEN))
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(tokens, 12)) @ mixing + 0.5 * rng.normal(size=(tokens, HIDDEN))
    weights = rng.uniform(0.1, 1, (tokens, 1))
    return x.astype(np.float32), rng.integers(0, 2, (tokens, 1)), weights.astype(np.float32)


def nested(layers):
    model = nn.Layer()
    for name, layer in layers.items():
        *parents, last = name.split(".")
        home = model
        for part in parents:
            home = home._sub_layers.get(part) or home.add_sublayer(part, nn.Layer())
        home.add_sublayer(last, layer)
    return model


def record(served, folder, batch, linear="q_proj", **options):
    weights = pq.load(served)
    moe, q = pq.QuantMoE(weights[GATE_UP], weights[DOWN], **options), pq.QuantLinear(weights[Q])
    with pq.record(nested({EXPERTS: moe, f"{LAYER}.self_attn.{linear}": q}), folder):
        for piece in zip(*(np.array_split(array, 4) for array in batch), strict=True):
            x, ids, routing = map(paddle.to_tensor, piece)
            moe(x, ids, routing), q(x)
    return folder


class Case:
    def __init__(self, folder, seed=1, **sizes):
        self.tensors, config = moe_model(np.random.default_rng(seed), **sizes)
        self.source = write_source(folder / "source", self.tensors, config)
        convert(self.source, folder / "fp8", "--format", "block_fp8")
        self.fp8 = folder / "fp8"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sample_files, "_FILE_BYTES", 300_000)
            self.samples = record(self.fp8, folder / "samples", traffic(1))
        self.options = "--calibration", self.samples

    def errors(self, folder, batch, experts=(0, 1), ranks=1, **options):
        """Those of the linear layer's output, and of the experts' weighted outputs."""
        (x, ids, routing), weights = batch, reassemble(folder, ranks)
        exact = {
            Q: self.tensors[Q].astype(np.float32),
            GATE_UP: stacked(self.tensors, "gate_proj", "up_proj").astype(np.float32),
            DOWN: stacked(self.tensors, "down_proj").astype(np.float32),
        }

        def outputs(w):
            own = (Expert(w[GATE_UP][e], w[DOWN][e], **options) for e in experts)
            return x @ w[Q].T, sum(f(x) * routing * (ids == i) for i, f in enumerate(own))

        pairs = zip(outputs(weights), outputs(exact), strict=True)
        return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("case"))


def by_name(report):
    return {weight["name"]: weight for weight in report["weights"]}


@pytest.mark.parametrize("source", ["source", "fp8"])
@pytest.mark.parametrize(
    ("options", "methods"), [(W4A8, ["gptq"] * 3), (SPARSE, ["sparsegpt", "admm", "admm"])]
)
def test_calibration_beats_rounding_on_new_inputs(case, tmp_path, source, options, methods):
    plain = ["--prune", "magnitude"] if options is SPARSE else []
    convert(case.source, tmp_path / "plain", *options[:2], *plain, *CHOSEN)
    if source == "fp8":  # what is packed already cannot be left out
        others = "--layer-format", "[kvo]_proj=block_fp8"
        options = *options[: -len(CHOSEN)], *others
    report = by_name(convert(getattr(case, source), tmp_path / "out", *options, *case.options))
    assert [report[name]["method"] for name in (Q, GATE_UP, DOWN)] == methods
    for experts in (0, 1), (2, 2):  # the idle expert borrows
        before, after = (case.errors(tmp_path / f, traffic(2), experts) for f in ("plain", "out"))
        assert (after < 0.6 * before).all()


def test_the_reported_errors_are_those_of_the_last_sixteenth(case, tmp_path):
    samples = record(case.fp8, tmp_path / "samples", traffic(1), activation="swiglu_oai", limit=1)
    report = by_name(convert(case.source, tmp_path / "out", *SPARSE, "--calibration", samples))
    held_out = [array[-TOKENS // 16 :] for array in traffic(1)]
    wanted = case.errors(tmp_path / "out", held_out, activation="swiglu_oai", limit=1)
    got = [report[name]["output_error"] for name in (Q, DOWN)]
    np.testing.assert_allclose(got, wanted, rtol=2e-3)  # the recording is in bfloat16
    exact = case.tensors[Q].astype(np.float32)
    error = np.linalg.norm(read(tmp_path / "out")[0][Q] - exact) / np.linalg.norm(exact)
    assert report[Q]["error"] == pytest.approx(error, rel=1e-4)
    assert f"{got[1]:.2%}" in run("inspect", tmp_path / "out").stdout


def test_held_out_rows_do_not_shape_the_weights(case, tmp_path):
    batch = traffic(1)
    batch[0][-TOKENS // 16 :] *= -3
    other = record(case.fp8, tmp_path / "samples", batch)
    convert(case.source, tmp_path / "a", *W4A8, *case.options)
    convert(case.source, tmp_path / "b", *W4A8, "--calibration", other)
    assert_same_weights(read(tmp_path / "a")[0], read(tmp_path / "b")[0])


def test_the_biases_of_gate_and_up_count(case, tmp_path):
    bias = np.linspace(-2, 2, 384, dtype=np.float32)
    biases = {
        f"{EXPERTS}.{expert}.{name}_proj.bias": half
        for expert in range(3)
        for name, half in zip(("gate", "up"), np.split(bias, 2), strict=True)
    }
    source = write_source(tmp_path / "source", case.tensors | biases)
    report = by_name(convert(source, tmp_path / "out", *W4A8, *case.options))
    wanted = case.errors(tmp_path / "out", [a[-TOKENS // 16 :] for a in traffic(1)], bias=bias)
    assert report[DOWN]["output_error"] == pytest.approx(wanted[1], rel=2e-3)


@pytest.mark.parametrize(
    "options", [W4A8, SPARSE, (*W4A8, "--layer-format", "down_proj=block_fp8")]
)
def test_shards_and_workers_change_no_weight(case, tmp_path, options):
    convert(case.source, tmp_path / "whole", *options, *case.options)
    ranks = "--tensor-parallel", 2, "--expert-parallel", 2, "--jobs", 2 if options is W4A8 else 1
    convert(case.source, tmp_path / "cut", *options, *case.options, *ranks)
    assert_same_weights(reassemble(tmp_path / "cut", 4), reassemble(tmp_path / "whole", 1))


def test_max_error_keeps_only_the_worse_layer_in_fp8(case, tmp_path):
    first = by_name(convert(case.source, tmp_path / "all", *W4A8, *case.options))
    linear, mixture = first[Q]["output_error"], first[DOWN]["output_error"]
    assert linear < mixture
    limit = "--max-error", (linear + mixture) / 2
    report = by_name(convert(case.source, tmp_path / "out", *W4A8, *case.options, *limit))
    assert [report[name]["format"] for name in (Q, GATE_UP, DOWN)] == ["w4a8", "fp8", "fp8"]
    assert report[DOWN]["refused_error"] == mixture and "output_error" not in report[DOWN]
    convert(case.source, tmp_path / "fp8", "--format", "fp8")
    np.testing.assert_array_equal(*(read(tmp_path / f)[0][DOWN] for f in ("out", "fp8")))
    assert "Kept in 8 bits by --max-error: 2" in run("inspect", tmp_path / "out").stdout


@pytest.mark.parametrize(("inner", "format"), [(256, "block_fp8"), (192, "fp8")])
def test_a_refused_layer_keeps_its_blocks_if_it_can(tmp_path, inner, format):
    case = Case(tmp_path, inner=inner)
    options = "--format", "block_fp8", "--layer-format", "experts=w4a8", "--max-error", 1e-4
    cut = "--tensor-parallel", 2
    report = by_name(convert(case.fp8, tmp_path / "out", *options, *case.options, *cut))
    assert report[GATE_UP]["format"] == format
    if format == "block_fp8":
        assert_same_weights(reassemble(tmp_path / "out", 2), reassemble(case.fp8, 1))


def test_an_interrupted_run_solves_only_what_is_left(case, tmp_path, monkeypatch):
    convert(case.source, tmp_path / "whole", *W4A8, *case.options)
    solve, calls = stage.solve, []

    def failing_once(task):
        calls.append((task.layer, task.members[0].expert))
        if len(calls) == 3:
            raise OSError("the disk is full")
        return solve(task)

    monkeypatch.setattr(stage, "solve", failing_once)
    command = "convert", case.source, tmp_path / "out", *W4A8, *case.options
    assert "disk is full" in refusal(*command)
    assert "other options" in refusal(*command, "--max-error", 0.5)
    assert run(*command).exit_code == 0
    assert (len(calls), len(set(calls))) == (5, 4)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_fused_layer_lends_its_samples(case, tmp_path):
    samples = record(case.fp8, tmp_path / "samples", traffic(1), linear="qkv_proj")
    options = "--format", "w4a8", "--include", "[qkv]_proj", "--calibration", samples
    plan = convert(case.source, tmp_path / "out", *options, "--dry-run")
    assert [weight["action"] for weight in plan["weights"]] == ["calibrate"] * 3
    report = convert(case.source, tmp_path / "out", *options)
    assert [weight["method"] for weight in report["weights"]] == ["gptq"] * 3


def test_an_engine_may_have_its_own_name_for_what_holds_the_layers(case, tmp_path):
    tensors = {name.replace("model.", "ernie.text.", 1): t for name, t in case.tensors.items()}
    source = write_source(tmp_path / "source", tensors)
    report = convert(source, tmp_path / "out", *W4A8, *case.options)
    assert [weight["method"] for weight in report["weights"]] == ["gptq"] * 3


def test_bad_samples_are_refused_by_layer(case, tmp_path):
    def complaint(samples, source=case.source, options=W4A8):
        line = refusal("convert", source, tmp_path / "out", *options, "--calibration", samples)
        assert not (tmp_path / "out").exists()
        return line

    assert "is not a recording" in complaint(case.source)
    assert f"no samples of {LAYER}.self_attn.k_proj" in complaint(case.samples, options=W4A8[:2])
    assert "would go unused" in complaint(case.samples, options=("--format", "fp8"))
    assert "pack its gate, up and down" in complaint(
        case.samples, options=(*W4A8, "--exclude", "down_proj")
    )
    few = record(case.fp8, tmp_path / "few", traffic(1, 100))
    assert "q_proj has 100 rows of samples" in complaint(few)
    for position, fault in (0, np.nan), (2, np.inf):
        batch = traffic(1)
        batch[position][-1, 0] = fault
        line = complaint(record(case.fp8, tmp_path / str(fault), batch))
        assert f"{'experts' if position else 'q_proj'} hold NaN or Inf" in line
    for name, sizes in {"weights": {}, "sizes": {"hidden": 128}}.items():
        other = write_source(tmp_path / name, *moe_model(np.random.default_rng(9), **sizes))
        assert "q_proj are from another model" in complaint(case.samples, other)
    damaged = shutil.copytree(case.samples, tmp_path / "damaged")
    index = json.loads((damaged / "recording.json").read_text())
    (damaged / index["files"][1]).write_bytes(b"short")
    assert "truncated" in complaint(damaged)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "sparse_fp8", "--prune", "calibrated"], "needs --calibration"),
        (["--format", "w4a8", "--max-error", 0.1], "needs --calibration"),
        (["--format", "w4a8", "--calibration", "x", "--max-error", 10], "between 0 and 1"),
        (["--format", "w4a8", "--calibration", "x", "--steps", 5], "is for --prune calibrated"),
    ],
)
def test_options_that_cannot_apply_are_refused(case, tmp_path, options, message):
    assert message in refusal("convert", case.source, tmp_path / "out", *options)


def test_rows_are_found_across_files(case):
    samples, (x, ids, _) = read_samples(case.samples)[EXPERTS], traffic(1)
    rows = np.arange(3, TOKENS, 7)
    assert len(samples.chunks["x"]) > 1
    taken = np.concatenate([*samples.pieces(rows)], dtype=np.float32)
    np.testing.assert_allclose(taken, x[rows], rtol=2**-8)
    np.testing.assert_array_equal(samples.read("ids"), ids)


@pytest.mark.parametrize("format", ["w4a16", "w4a16_g64", "w4a16_g32"])
def test_the_weight_only_formats_are_solved_and_cut(case, tmp_path, format):
    options = "--format", format, *CHOSEN
    convert(case.source, tmp_path / "plain", *options)
    report = convert(case.source, tmp_path / "out", *options, *case.options, "--tensor-parallel", 2)
    assert {(w["format"], w["method"]) for w in report["weights"]} == {(format, "gptq")}
    before = case.errors(tmp_path / "plain", traffic(2))
    assert (case.errors(tmp_path / "out", traffic(2), ranks=2) < 0.6 * before).all()


def test_a_refused_weight_only_layer_keeps_its_activations_in_16_bits(case, tmp_path):
    options = "--format", "w4a16", *CHOSEN, *case.options, "--max-error", 1e-3
    report = convert(case.source, tmp_path / "out", *options)
    assert {weight["format"] for weight in report["weights"]} == {"w8a16"}


@pytest.mark.parametrize(
    ("name", "is_held"),
    [
        ("written/awq", False),
        ("written/ct_mxfp8", False),
        ("written/modelopt_nvfp4", False),
        ("compressed_tensors/int8", False),
        ("compressed_tensors/mxfp4", False),
        ("gptq/desc_act", False),
        ("gptq/asymmetric", True),
    ],
)
def test_any_source_that_can_be_read_as_floats_is_solved(tmp_path, rng, name, is_held):
    source = open_source(str(DATA / name))
    plan = make_plan(source, Options(Selection("fp8"), requantize=True))
    with Writer(tmp_path / "samples") as writer:
        for target in plan.targets:
            shape, probe = target.stack.shape, target.stack.experts[0][0].floats(range(1))[:8]
            rows, layer = {"x": rng.normal(size=(1024, shape[-1]))}, layer_of(target.name)
            if len(shape) == 3:
                rows |= {
                    "ids": rng.integers(shape[0], size=(1024, 1)),
                    "weights": np.ones((1024, 1)),
                }
                layer = parent_of(target.name)
            if len(shape) == 2 or "gate_up" in target.name:
                writer.introduce(layer, Origin(shape, probe))
                writer.add(layer, rows)
    command = (
        DATA / name,
        tmp_path / "out",
        "--format",
        "w4a16",
        "--calibration",
        tmp_path / "samples",
    )
    if is_held:
        assert "would go unused" in refusal("convert", *command)
        return
    report = convert(*command)
    solved = [weight for weight in report["weights"] if weight["method"] == "gptq"]
    assert {weight["format"] for weight in report["weights"]} == {"w4a16"}
    assert solved and all(0 < weight["output_error"] < 0.25 for weight in solved)
