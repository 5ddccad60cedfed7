"""`convert --calibration --device`: with CuPy under --gpu, and always with a strict stand-in."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest
from busy_mixture import BusyMixture
from checkpoints import BF16, EXPERTS, LAYER, convert, moe_model, read, refusal, write_source

from paddle_qgemm.calibration import methods
from paddle_qgemm.calibration.balancing import balanced
from paddle_qgemm.calibration.expert import Expert
from paddle_qgemm.calibration.routing import Rows
from paddle_qgemm.calibration.sweep import sweep
from paddle_qgemm.convert import workers
from paddle_qgemm.convert.calibrated import devices, solving, stage
from paddle_qgemm.storage.samples import Origin, Writer

HIDDEN, INNER, TOKENS, COUNT = 160, 136, 2048, 5
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj.weight", f"{EXPERTS}.down_proj.weight"
Q = f"{LAYER}.self_attn.q_proj.weight"
CHOSEN = "--include", "experts", "--include", "q_proj"
W4A8 = "--format", "w4a8"
SPARSE = "--format", "sparse_fp8", "--prune", "calibrated", "--steps", 8
BIAS = np.linspace(-0.2, 0.2, 2 * INNER, dtype=np.float32)
ACTIVATION = "swiglu_oai", 1.0


def inputs(rng, tokens):
    mixing = np.random.default_rng(0).normal(size=(12, HIDDEN))
    return rng.normal(size=(tokens, 12)) @ mixing + 0.5 * rng.normal(size=(tokens, HIDDEN))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The folder of a source and its samples. The last expert is idle."""
    folder, rng = tmp_path_factory.mktemp("case"), np.random.default_rng(1)
    tensors, config = moe_model(rng, HIDDEN, INNER, COUNT, heads=1, kv_heads=1)
    for expert in range(COUNT):
        for name, half in zip(("gate", "up"), np.split(BIAS, 2), strict=True):
            tensors[f"{EXPERTS}.{expert}.{name}_proj.bias"] = half
    write_source(folder / "source", tensors, config)
    writer, x = Writer(folder / "samples"), inputs(rng, TOKENS).astype(BF16)
    probe = tensors[f"{EXPERTS}.0.gate_proj.weight"][:8].astype(np.float32)
    writer.introduce(EXPERTS, Origin((COUNT, 2 * INNER, HIDDEN), probe, *ACTIVATION))
    ids = rng.integers(0, COUNT - 1, (TOKENS, 2), np.int32)
    writer.add(EXPERTS, {"x": x, "ids": ids, "weights": rng.random((TOKENS, 2), np.float32)})
    linear = Q.removesuffix(".weight")
    writer.introduce(linear, Origin(tensors[Q].shape, tensors[Q][:8].astype(np.float32)))
    writer.add(linear, {"x": x})
    writer.flush()
    convert(folder / "source", folder / "exact", "--format", "fp8", *CHOSEN)
    return folder


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "support/no_gpu")
    for name in "cupy", "cupyx":
        monkeypatch.setitem(sys.modules, name, None)  # so that the end of the test restores it
        del sys.modules[name]
    return __import__("cupy")


@pytest.fixture(params=["stand-in", pytest.param("cupy", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "stand-in":
        return request.getfixturevalue("stand_in")
    return pytest.importorskip("cupy")


def command(case, dest, options, device):
    samples = "--calibration", case / "samples", "--device", device
    return case / "source", dest, *options, *CHOSEN, *samples


def errors(case, folder):
    """Those of the linear layer and of each expert, on new inputs."""
    x = inputs(np.random.default_rng(2), 512)

    def outputs(w):
        experts = (Expert(w[GATE_UP][e], w[DOWN][e], BIAS, *ACTIVATION) for e in range(COUNT))
        return x @ w[Q].T, *(expert(x) for expert in experts)

    pairs = zip(outputs(read(folder)[0]), outputs(read(case / "exact")[0]), strict=True)
    return np.array(
        [np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]
    )


@pytest.mark.parametrize(
    ("options", "device"), [(W4A8, "gpu"), (SPARSE, "gpu:0"), (W4A8, "gpu:0,0")], ids=str
)
def test_a_gpu_solves_as_well_as_the_cpu(case, tmp_path, cupy, options, device):
    cpu, gpu = (convert(*command(case, tmp_path / d[:3], options, d)) for d in ("cpu", device))
    # Sums in another order break a few ties the other way, and the rest of such a row follows.
    for on_cpu, on_gpu in zip(cpu["weights"], gpu["weights"], strict=True):
        assert on_gpu["method"] == on_cpu["method"]
        for key in "error", "output_error":
            assert on_gpu[key] == pytest.approx(on_cpu[key], rel=0.03)
    got = errors(case, tmp_path / "gpu")
    np.testing.assert_allclose(got, errors(case, tmp_path / "cpu"), rtol=0.05)
    plain = ["--prune", "magnitude"] if options is SPARSE else []
    convert(case / "source", tmp_path / "plain", *options[:2], *plain, *CHOSEN)
    assert (got < 0.8 * errors(case, tmp_path / "plain")).all()


@pytest.mark.parametrize("softness", [0, 0.06, 0.6])
@pytest.mark.parametrize("shape", [(1, 32, 1), (3, 128, 130), (2, 64, 256)], ids=str)
def test_every_value_of_a_sweep_follows_from_those_before_it(rng, cupy, shape, softness):
    wanted = rng.uniform(-10, 10, shape).astype(np.float32)
    earlier = np.tril(rng.normal(0, 0.05, (*shape[:2], shape[1])), -1).astype(np.float32)
    on_gpu = (cupy.asarray(np.asfortranarray(a)) for a in (wanted, earlier))
    cpu, gpu = sweep(wanted, earlier, softness, (-8, 7)), sweep(*on_gpu, softness, (-8, 7)).get()
    risers = np.arange(-8, 7)[:, None] + 0.5 + np.array([-0.5, 0.5]) * max(softness, 1e-9)
    for got in cpu, gpu:
        exact = wanted - earlier.astype(np.float64) @ got
        # A sum in float32 may land a little to either side, which matters on a riser.
        low, high = (
            np.interp(exact + slack, risers.ravel(), np.arange(-8, 8).repeat(2)[1:-1])
            for slack in (-1e-4, 1e-4)
        )
        assert ((low <= got) & (got <= high)).all()


def test_experts_make_up_for_one_another_on_a_gpu_as_on_the_cpu(tmp_path, cupy):
    case, errors = BusyMixture(tmp_path), {}
    for device in "cpu", "gpu":
        convert(case.source, tmp_path / device, *case.options, "--device", device)
        errors[device] = case.error(tmp_path / device, case.unseen)
    assert errors["gpu"] == pytest.approx(errors["cpu"], rel=0.03)


def test_a_gpu_finds_zero_points_as_the_cpu_does(cupy, rng):
    weight, hessian = rng.normal(1, 1, (8, 100)), np.eye(100, dtype=np.float32)
    expected = methods.calibrate(weight, "w4a16_g32", "gptq", methods.Inputs(100, hessian))
    with devices.own_device(devices.find_gpus("gpu")):
        inputs = methods.Inputs(100, cupy.asarray(hessian))
        got = methods.calibrate(weight, "w4a16_g32", "gptq", inputs).dequantize(cupy).get()
    np.testing.assert_array_equal(got, expected.weight.dequantize(), strict=True)


def test_a_gpu_balances_an_expert_as_the_cpu_does(cupy, rng):
    gate_up = rng.normal(0, 0.05, (2 * INNER, HIDDEN)).astype(np.float32)
    down = (rng.normal(size=(HIDDEN, INNER)) * rng.lognormal(0, 0.4, INNER)).astype(np.float32)
    x, gptq = inputs(rng, TOKENS).astype(np.float32), {"gate_up": "gptq", "down": "gptq"}
    rows = Rows(np.arange(TOKENS), np.ones(TOKENS, np.float32))
    wanted = balanced(Expert(gate_up, down), rows, gptq, lambda tokens: x[tokens])
    assert not np.allclose(wanted.down, down, rtol=0.1)
    with devices.own_device(devices.find_gpus("gpu")):
        expert = Expert(cupy.asarray(gate_up), cupy.asarray(down))
        got = balanced(expert, rows, gptq, lambda tokens: cupy.asarray(x[tokens]))
        np.testing.assert_allclose(got.gate_up.get(), wanted.gate_up, rtol=1e-3)
        np.testing.assert_allclose(got.down.get(), wanted.down, rtol=1e-3)


def test_a_gpu_falls_back_as_the_cpu_does(cupy, rng):
    weight, indefinite = rng.normal(size=(4, 2)), np.float32([[1, 2], [2, 1]])
    with devices.own_device(devices.find_gpus("gpu")):
        outcome = methods.calibrate(
            weight, "w4a8", "gptq", methods.Inputs(9, cupy.asarray(indefinite))
        )
    assert outcome.note == "gptq could not factor the inputs' Hessian, and fell back to rounding"


def test_a_small_gpu_takes_small_groups_and_the_cpu_can_resume(
    case, tmp_path, stand_in, monkeypatch
):
    stand_in.state.memory, solve, groups = 110 << 20, stage.solve, []

    def failing_at_the_second_group(task):
        if "down" in task.methods:
            groups.append([member.expert for member in task.members])
        with monkeypatch.context() as patch:
            if len(groups) == 2:
                patch.setattr(solving, "compress", out_of_memory)
            return solve(task)

    def out_of_memory(*_):
        raise stand_in.cuda.memory.OutOfMemoryError

    monkeypatch.setattr(stage, "solve", failing_at_the_second_group)
    line = refusal("convert", *command(case, tmp_path / "out", W4A8, "gpu:1"))
    assert "gpu:1 is out of memory" in line
    assert stand_in.state.used == {1}
    convert(*command(case, tmp_path / "out", W4A8, "cpu"))
    assert groups == [[0, 1], [2, 3, 4], [2], [3], [4]]


def device_of_worker(meeting):
    """Waits for the other worker, so that one cannot take both tasks."""
    (meeting / str(workers.own_number())).touch()
    deadline = time.monotonic() + 120
    while len([*meeting.iterdir()]) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    with devices.own_device(devices.find_gpus("gpu:1,0")) as xp:
        return workers.own_number(), xp.state.device


def test_each_worker_has_its_own_gpu(tmp_path, stand_in):
    assert set(workers.ordered_map(device_of_worker, [tmp_path] * 2, 2)) == {(0, 1), (1, 0)}


def test_a_device_that_cannot_be_used_is_refused(case, tmp_path, stand_in, monkeypatch):
    def complaint(device):
        line = refusal("convert", *command(case, tmp_path / "out", W4A8, device))
        assert not (tmp_path / "out").exists()
        return line

    def no_driver():
        raise stand_in.cuda.runtime.CUDARuntimeError("cudaErrorInsufficientDriver")

    for device in "cuda", "gpu:", "gpu:0,", "gpu:-1":
        assert "must be cpu, gpu or like gpu:0,1" in complaint(device)
    assert "the last GPU here is gpu:1" in complaint("gpu:0,2")
    monkeypatch.setattr(stand_in.cuda.runtime, "getDeviceCount", no_driver)
    assert "finds no GPU (cudaErrorInsufficientDriver)" in complaint("gpu")
    sys.modules["cupy"] = None
    assert "needs CuPy: pip install" in complaint("gpu")
    plain = "convert", case / "source", tmp_path / "out", *W4A8, "--device", "gpu"
    assert "--device is for --calibration" in refusal(*plain)
