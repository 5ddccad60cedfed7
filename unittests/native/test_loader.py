"""Under the wrong Paddle, or none, loading gives the command that fixes it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import lazy_loader
import pytest

from paddle_qgemm import _requirements
from paddle_qgemm.operators import native

pytestmark = pytest.mark.host

PIP = _requirements.pip()
REBUILD = f"{PIP} install --force-reinstall --no-deps --no-cache-dir"
UNINSTALL = f"{PIP} uninstall -y paddlepaddle paddlepaddle-gpu"
GPU_WHEEL = (
    "paddlepaddle-gpu==3.3.1 --index-url https://www.paddlepaddle.org.cn/packages/stable/cu126/"
)


class Environment:
    """A site-packages with the loader, built for the CPU wheel 3.3.1, and stand-ins for Paddle."""

    def __init__(self, folder):
        self.folder, self.site = folder, folder / "site"
        package, built = Path(native.__file__).parents[1], shutil.ignore_patterns("_lib")
        shutil.copytree(package, self.site / "paddle_qgemm", ignore=built)
        (self.site / "lazy_loader").symlink_to(Path(lazy_loader.__file__).parent)
        self.write("paddle_qgemm/_lib/build.json", '{"paddle": "3.3.1", "paddle_gpu": false}')
        self.write("paddle_qgemm-0.1.0.dist-info/METADATA", "Name: paddle-qgemm\n")

    def write(self, name, text):
        path = self.site / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def install_paddle(self, version, cuda="False"):
        self.write("paddle/__init__.py", "")
        self.write("paddle/version.py", f"full_version = {version!r}\ncuda_version = {cuda!r}\n")

    def import_error(self):
        script = "import paddle_qgemm; paddle_qgemm.register_operators()"
        result = subprocess.run(
            [sys.executable, "-S", "-c", script],
            cwd=self.site,
            env={"PATH": str(self.site / "bin")},
            capture_output=True,
            text=True,
        )
        assert "\nImportError: " in result.stderr
        return result.stderr.rpartition("\nImportError: ")[2].strip()


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_no_paddle(environment):
    expected = f"Paddle is not installed. Run:\n  {PIP} install paddlepaddle==3.3.1"
    assert environment.import_error() == expected


def test_no_paddle_on_a_machine_with_a_gpu(environment):
    environment.write("bin/nvidia-smi", "#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n").chmod(0o755)
    assert environment.import_error().endswith(f"{PIP} install {GPU_WHEEL}")


def test_a_paddle_without_fp8(environment):
    environment.install_paddle("2.6.2")
    assert environment.import_error() == (
        "paddle-qgemm needs Paddle 3.3 or later, got 2.6.2. Run:\n"
        f"  {UNINSTALL} && {PIP} install paddlepaddle==3.3.1"
    )


@pytest.mark.parametrize(
    "version, cuda, found",
    [("3.4.0", "False", "paddlepaddle==3.4.0"), ("3.3.1", "12.6", "paddlepaddle-gpu==3.3.1")],
)
def test_another_paddle_than_the_build(environment, version, cuda, found):
    environment.install_paddle(version, cuda)
    message = environment.import_error()
    assert f"built for paddlepaddle==3.3.1, but {found} is installed" in message
    assert message.endswith(f"{UNINSTALL} && {PIP} install paddlepaddle==3.3.1")


@pytest.mark.parametrize(
    "origin, source",
    [
        ({"url": "file:///src", "dir_info": {}}, "file:///src"),
        (
            {"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "ab"}},
            "git+file:///src@ab",
        ),
        ({"url": "file:///a.whl", "archive_info": {}}, "PATH_OF_THE_SOURCE"),
    ],
)
def test_the_rebuild_names_the_source_that_was_installed(environment, origin, source):
    environment.install_paddle("3.4.0")
    environment.write("paddle_qgemm-0.1.0.dist-info/direct_url.json", json.dumps(origin))
    assert f"\n  {REBUILD} {source}\n" in environment.import_error()


def test_a_checkout_that_was_never_built(environment):
    environment.install_paddle("3.3.1")
    shutil.rmtree(environment.site / "paddle_qgemm" / "_lib")
    script = environment.folder / "setup_ops.py"
    script.touch()
    assert environment.import_error().endswith(shlex.join([sys.executable, str(script), "install"]))


def test_the_libraries_hold_no_path_of_the_machine_that_built_them():
    import paddle

    folder = native.KERNEL_LIBRARY.parent
    paths = [folder.parents[2], Path(paddle.__file__).parents[1], "/usr/local/cuda"]
    assert (folder / "libqgemm_ops.so").exists()
    for file in folder.iterdir():
        content = file.read_bytes()
        assert [path for path in paths if f"{path}/".encode() in content] == []
