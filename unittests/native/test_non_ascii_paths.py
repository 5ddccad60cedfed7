"""The package works from a folder such as a Chinese user's home, where Paddle's tracer crashes."""

import os
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

import paddle_qgemm

pytestmark = pytest.mark.host

SCRIPT = """
import sys, numpy as np, paddle, paddle_qgemm as pq, paddle_qgemm.compat
layer = pq.QuantLinear(pq.pack_weight(np.ones((4, 16)), "fp8"))
print(layer(paddle.ones([16])).tolist(), pq.__file__.isascii(), "paddle.jit.sot" in sys.modules)
"""


@pytest.mark.parametrize("with_paddle", [False, True])
def test_a_layer_runs(tmp_path, with_paddle):
    site = tmp_path / "环境 é"
    site.mkdir()
    for package in (paddle_qgemm, paddle)[: 1 + with_paddle]:
        (site / package.__name__).symlink_to(Path(package.__file__).parent)
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    tracer_loaded = not with_paddle and (paddle.__file__ + os.__file__).isascii()
    assert run.stdout.strip().endswith(f"{[16.0] * 4} False {tracer_loaded}"), run.stderr
