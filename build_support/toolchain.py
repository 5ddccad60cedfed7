"""Finds what the build compiles with and against: nvcc, CUTLASS and Paddle."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CUTLASS_VERSION = "4.2.0.0"
CUTLASS_REQUIREMENT = f"nvidia-cutlass=={CUTLASS_VERSION}"
# Where setup_ops.py unpacks that package, whose own dependencies the headers do not need.
CUTLASS_DOWNLOAD = Path(__file__).resolve().parent.parent / "build" / f"cutlass-{CUTLASS_VERSION}"
OLDEST_CUDA = (12, 6)


class BuildError(Exception):
    """The build cannot go on; the message says what to do."""


def output_of(*command: str) -> str:
    """Everything that a command prints."""
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout + result.stderr


@dataclass(frozen=True)
class Cuda:
    nvcc: str
    version: str
    include_flags: list[str]
    library_flags: list[str]


def find_cuda() -> Cuda | None:
    """The toolkit of $NVCC, or else of the first nvcc found. NVCC=none asks for no toolkit."""
    chosen = os.environ.get("NVCC")
    if chosen == "none":
        return None
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = shutil.which(chosen or "nvcc", path=f"{os.environ['PATH']}:{home}/bin")
    if nvcc is None:
        if chosen:
            raise BuildError(f"NVCC must be the path of nvcc or 'none', got {chosen!r}")
        return None

    version = re.findall(r"release (\d+\.\d+)", output_of(nvcc, "--version"))[0]
    if tuple(map(int, version.split("."))) < OLDEST_CUDA:
        raise BuildError(
            f"{nvcc} is CUDA {version}, but the kernels need 12.6 or later: "
            "set NVCC to a newer nvcc, or to 'none' for a CPU-only build"
        )
    # Toolkits differ in layout, so let nvcc say where its own headers and libraries are.
    steps = output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)

    def flags(setting: str) -> list[str]:
        return shlex.split(" ".join(re.findall(rf"^#\$ {setting}=(.*)", steps, re.MULTILINE)))

    return Cuda(nvcc, version, flags(r"\w*INCLUDES"), flags("LIBRARIES"))


def _package_folders(package: str) -> Iterator[Path]:
    """Where the environment being installed into has `package`, and then the build's own."""
    script = (
        "import importlib.util, sys\n"
        "print(getattr(importlib.util.find_spec(sys.argv[1]), 'origin', None) or '', end='')"
    )
    # pip hides the first from a build through PYTHONPATH, which -E ignores.
    for options in (["-E"], []):
        command = [sys.executable, *options, "-c", script, package]
        if origin := subprocess.check_output(command, text=True):
            yield Path(origin).parent


def find_cutlass() -> Path | None:
    """The folder of CUTLASS's headers."""
    for folder in (CUTLASS_DOWNLOAD / "cutlass_library", *_package_folders("cutlass_library")):
        if (folder.parent / f"nvidia_cutlass-{CUTLASS_VERSION}.dist-info").exists():
            return folder / "source" / "include"
    return None


@dataclass(frozen=True)
class Paddle:
    version: str
    gpu: bool
    folder: Path


def find_paddle() -> Paddle | None:
    for folder in _package_folders("paddle"):
        # Not by importing it: a GPU wheel does not import on a build machine with no driver.
        about = runpy.run_path(str(folder / "version" / "__init__.py"))
        return Paddle(about["full_version"], about["cuda_version"] != "False", folder)
    return None
