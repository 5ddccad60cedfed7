import json

import numpy as np
import pytest
from typer.testing import CliRunner

from paddle_qgemm import formats
from paddle_qgemm.cli.main import app
from paddle_qgemm.cli.measure import method, operands, timing
from paddle_qgemm.operators.tensors import to_numpy, to_paddle


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments])


def test_every_format_is_checked_and_timed(device):
    result = bench("576x1076", "3x80x200", "--rows", "5", "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["device"] == device
    assert [(each["shape"], each["format"]) for each in report["results"]] == [
        (shape, name) for shape in ([576, 1076], [3, 80, 200]) for name in formats.NAMES
    ]
    for each in report["results"]:
        assert each["us"] > 0
        assert 0.001 < each["error"] < method.ERROR_BOUND[each["format"]]
        if device == "cpu":
            assert each["share_of_limit"] is None and each["host_us"] is None
        else:
            assert each["share_of_limit"] > 0 and each["host_us"] > 0


@pytest.mark.host
def test_table_has_a_line_for_each_row_count():
    result = bench("16X128", "--rows", "1", "--rows", "9", "--format", "w4a8")
    lines = [line.split()[:3] for line in result.stdout.splitlines()[2:]]
    assert lines == [["w4a8", "16x128", "1"], ["w4a8", "16x128", "9"]]


@pytest.mark.host
@pytest.mark.parametrize("spoil", [lambda y: y[::-1].copy(), lambda y: np.full_like(y, np.nan)])
def test_wrong_result_gets_no_time(monkeypatch, spoil):
    matmul = operands.matmul
    monkeypatch.setattr(
        operands, "matmul", lambda *a, **k: to_paddle(spoil(to_numpy(matmul(*a, **k))))
    )
    result = bench("2x128x128", "--format", "fp8", "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "wrong result for 8 rows by a fp8 weight of shape [2, 128, 128]" in result.stderr


@pytest.mark.host
def test_a_gpu_that_cannot_run_the_kernels_gets_no_traceback(monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("use a Hopper GPU")

    monkeypatch.setattr(operands, "matmul", refuse)
    result = bench("16x16", "--json")
    assert (result.exit_code, result.stderr) == (1, "error: use a Hopper GPU\n")


@pytest.mark.host
@pytest.mark.parametrize(
    "arguments, message",
    [
        (["4096"], "NxK or ExNxK"),
        (["2x3x4x5"], "NxK or ExNxK"),
        (["4096,7168"], "got '4096,7168'"),
        (["0x128"], "N must be from 1"),
        (["1000000x1000000"], "too large"),
        (["256x16x16", "--rows", "1000000"], "too large"),
    ],
)
def test_bad_shape_is_refused(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.host
def test_limit_is_the_bytes_in_decode_and_the_arithmetic_in_prefill(rng):
    weight = operands.RandomWeight("sparse_fp8", (2, 1024, 4096), rng)
    decode, prefill = (operands.RandomGemm(weight, np.array([m, 0]), rng) for m in (1, 2048))
    assert decode.limit_us == pytest.approx((1024 * 4096 * 5 / 8 + 4096 + 2 * 1024) / 3.13e6)
    assert prefill.limit_us == pytest.approx(2 * 2048 * 1024 * 4096 / 2600e6)


@pytest.mark.host
def test_time_of_a_replay_leaves_out_the_wait(monkeypatch):
    now = [0.0]

    def spend(us):
        now[0] += us / 1e6

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    monkeypatch.setattr(timing.paddle.device, "synchronize", lambda: spend(30))
    assert timing._replay_us(lambda: spend(80)) == pytest.approx(80)
    assert timing.host_us(lambda: spend(12)) == pytest.approx(12)
