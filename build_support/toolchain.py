"""Finds what the build compiles with and against: nvcc, CUTLASS and Paddle."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

CUTLASS_REQUIREMENT = "nvidia-cutlass==4.2.0.0"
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


@dataclass(frozen=True)
class Cutlass:
    version: str
    include: Path


def find_cutlass() -> Cutlass:
    package = distribution("nvidia-cutlass")
    include = package.locate_file("cutlass_library/source/include")
    return Cutlass(package.version, Path(str(include)))


@dataclass(frozen=True)
class Paddle:
    version: str
    gpu: bool
    folder: Path


# Reads Paddle's version without importing it: a GPU wheel cannot be imported without a driver.
_DESCRIBE_PADDLE = """
import importlib.util, json, os, runpy
spec = importlib.util.find_spec("paddle")
if spec and spec.origin:
    folder = os.path.dirname(spec.origin)
    about = runpy.run_path(os.path.join(folder, "version", "__init__.py"))
    print(json.dumps([about["full_version"], about["cuda_version"] != "False", folder]))
"""


def find_paddle() -> Paddle | None:
    """The Paddle of the environment being installed into, or else of the build's environment."""
    # pip hides the first from a build through PYTHONPATH, which -E ignores.
    for options in (["-E"], []):
        command = [sys.executable, *options, "-c", _DESCRIBE_PADDLE]
        if found := subprocess.check_output(command, text=True):
            version, gpu, folder = json.loads(found)
            return Paddle(version, gpu, Path(folder))
    return None
