"""`make demo` and `make test` run on the CPU where the kernels cannot run on the GPU."""

import runpy
import subprocess

import paddle
import pytest

from build_support import libraries
from paddle_qgemm.operators import devices, native

pytestmark = pytest.mark.host


def test_the_demo_moves_to_the_cpu_and_says_why(monkeypatch, capsys, device):
    def offline(*_):
        raise OSError

    def not_hopper(*_):
        monkeypatch.setattr(native, "run", run)
        raise RuntimeError("(Unavailable) this GPU has compute capability 8.0 (at errors.cc:11)\n")

    run, chosen, set_device = native.run, [], paddle.set_device
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    monkeypatch.setattr("logging.disable", lambda level: None)
    monkeypatch.setattr(devices, "_obstacles", {})
    monkeypatch.setattr(native, "run", not_hopper)
    monkeypatch.setattr(paddle, "set_device", lambda name: chosen.append(name) or set_device(name))
    try:
        runpy.run_path(str(libraries.ROOT / "examples/demo.py"), run_name="__main__")
    finally:
        set_device(device)
    assert chosen == ["cpu"]
    assert ": this GPU has compute capability 8.0\ndevice  cpu\n" in capsys.readouterr().out


@pytest.mark.parametrize("arguments, hidden", [("", True), ("-k gpu", True), ("-x --gpu", False)])
def test_make_test_hides_the_gpus_unless_asked(arguments, hidden):
    command = ["make", "--dry-run", "--no-print-directory", "test", f"ARGS={arguments}"]
    recipe = subprocess.check_output(command, cwd=libraries.ROOT, text=True)
    assert ("CUDA_VISIBLE_DEVICES= " in recipe.splitlines()[-1]) == hidden
