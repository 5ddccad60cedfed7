"""`paddle-qgemm check` passes on a sound installation, and on no other."""

from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_qgemm import __version__
from paddle_qgemm.cli import selftest
from paddle_qgemm.operators import native
from support.command import run
from support.tensors import download, overwrite, upload


def test_a_sound_installation_passes(device):
    result = run("check")
    assert result.exit_code == 0, result.output
    checks = 54 if device == "cpu" else 65
    for text in (__version__, paddle.__version__, device, "Driver", f"{checks} of {checks} checks"):
        assert text in result.output
    assert ("\nCUDA graph " in result.output) == (device != "cpu")


@pytest.mark.parametrize("layer", ["QuantMoE", "QuantLinear"])
def test_a_faulty_layer_fails_in_every_kind_of_run(monkeypatch, device, layer):
    real = getattr(selftest, layer)

    def faulty(weight, *others):
        scale = weight.tensors["scale"]
        overwrite(scale, download(scale).astype(np.float32) * 1.125)
        return real(weight, *others)

    monkeypatch.setattr(selftest, layer, faulty)
    monkeypatch.setattr(selftest, "GROUPINGS", [])
    result = run("check")
    failures = [line for line in result.output.splitlines() if "FAILED" in line]
    assert result.exit_code == 1 and len(failures) == (11 if device == "cpu" else 12)
    assert all(f"{layer} is wrong" in line for line in failures)


@pytest.mark.gpu
def test_a_graph_that_replays_nothing_fails(monkeypatch):
    monkeypatch.setattr("paddle.device.cuda.graphs.CUDAGraph.replay", lambda graph: None)
    with pytest.raises(ArithmeticError, match="is wrong for 3 of 3 tokens"):
        selftest.check_cuda_graph()


def one_value_off(out):
    values = download(out)
    values.flat[0] += 8
    overwrite(out, values)


def padding_written(out):
    overwrite(out, np.nan_to_num(download(out).astype(np.float32)))


def unwritten(out):
    overwrite(out, np.full(out.shape, np.nan))


def wrong_gpu(out):
    raise RuntimeError("needs a Hopper GPU")


@pytest.mark.host
@pytest.mark.parametrize(
    "fault, complaint",
    [
        (one_value_off, "1 of 2400 values are outside the accuracy bound"),
        (padding_written, "rows of no expert were written"),
        (unwritten, "2400 of 2400 values are outside the accuracy bound"),
        (wrong_gpu, "needs a Hopper GPU"),
    ],
)
def test_a_faulty_gemm_fails(monkeypatch, fault, complaint):
    matmul = selftest.matmul

    def faulty(x, x_scale, weight, **options):
        out = matmul(x, x_scale, weight, **options)
        if weight.format == "fp8":
            fault(out)

    monkeypatch.setattr(selftest, "matmul", faulty)
    monkeypatch.setattr(selftest, "GROUPINGS", ["offsets"])
    result = run("check")
    assert result.exit_code == 1
    [failure] = [line for line in result.output.splitlines() if "FAILED" in line]
    assert failure.startswith("fp8, offsets") and failure.endswith(complaint)


@pytest.mark.host
def test_a_faulty_quantizer_fails(monkeypatch):
    quantize = selftest.quantize

    def faulty(x, granularity):
        xq, xs = quantize(x, granularity)
        return xq, upload(np.nextafter(download(xs), 0))

    monkeypatch.setattr(selftest, "quantize", faulty)
    monkeypatch.setattr(selftest, "GROUPINGS", [])
    result = run("check")
    assert (result.exit_code, result.output.count("FAILED")) == (1, 3)


@pytest.mark.host
@pytest.mark.parametrize("command", [["check"], ["bench", "16x16"]], ids=["check", "bench"])
def test_a_broken_installation_shows_the_fix(monkeypatch, command):
    def load():
        raise ImportError("not built. Run:\n  python setup_ops.py install")

    monkeypatch.setattr(native, "load", load)
    result = run(*command)
    assert result.exit_code == 1
    assert "\n  python setup_ops.py install" in result.output


@pytest.mark.host
def test_a_device_that_is_not_there_is_named():
    result = run("check", "--device", "abacus")
    assert result.exit_code == 1
    assert "error: --device abacus is not available" in result.output


@pytest.mark.host
def test_the_version_is_the_distributions():
    assert run("--version").output == f"paddle-qgemm {__version__}\n"
    assert (
        f'\nversion = "{__version__}"\n'
        in (Path(__file__).parents[2] / "pyproject.toml").read_text()
    )
