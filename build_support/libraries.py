"""Compiles the kernels and the operators, each into its own shared library."""

import fcntl
import hashlib
import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import eager_entry, requirements, toolchain
from .toolchain import BuildError, Cuda, Paddle

ROOT = Path(__file__).resolve().parent.parent
IN_TREE = ROOT / "python_api" / "paddle_qgemm" / "_lib"
RULES = Path(__file__).resolve().with_name("compile.mk")
EXPORTS = RULES.with_name("exports.map")
EAGER_ENTRY = "custom_ops/eager.cc"
CXX = os.environ.get("CXX", "g++")

# A private copy of the CUDA runtime, so that Paddle's own may be of any version.
STATIC_CUDART = ["-lcudart_static", "-ldl", "-lrt", "-pthread", "-Wl,--exclude-libs,ALL"]


@dataclass
class Recipe:
    """How one shared library is built."""

    name: str
    sources: str  # a glob
    flags: list[str]
    # Headers that are not ours. Their versions, not their paths, decide what must be recompiled.
    include_flags: list[str]
    versions: list[str]
    link_flags: list[str]
    nvcc: str = ""
    left_out: tuple[str, ...] = ()  # of the sources

    def build(self) -> Path:
        """Brings the library up to date, in a folder that belongs to this configuration."""
        identity = repr(
            [self.flags, self.versions, toolchain.output_of(*shlex.split(CXX), "--version")]
        )
        folder = Path("build", f"{self.name}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}")
        (ROOT / folder).mkdir(parents=True, exist_ok=True)
        sources = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(self.sources))
        sources = [source for source in sources if source not in self.left_out]
        variables = {
            "FOLDER": folder,
            "LIBRARY": f"{self.name}.so",
            "SOURCES": " ".join(sources),
            "CXX": CXX,
            "NVCC": _for_make([self.nvcc]),
            "FLAGS": _for_make(self.flags + self.include_flags),
            "LINK_FLAGS": _for_make(self.link_flags),
        }
        command = ["make", "-s", f"-j{_jobs()}", "-f", str(RULES)]
        command += [f"{name}={value}" for name, value in variables.items()]
        with open(ROOT / folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # A removed source makes nothing newer, yet the library must be linked again.
            _write_if_changed(ROOT / folder / "link_inputs", repr(sources).encode())
            if subprocess.run(command, cwd=ROOT, env=os.environ | {"MAKEFLAGS": ""}).returncode:
                raise BuildError(f"{self.name}.so did not build; the compiler's errors are above")
        return ROOT / folder / f"{self.name}.so"


def kernels(cuda: Cuda) -> Recipe:
    cutlass = toolchain.find_cutlass()
    if cutlass is None:
        command = requirements.pip("install", toolchain.CUTLASS_REQUIREMENT)
        raise BuildError(f"the kernels need CUTLASS's headers. Run:\n  {command}")
    return Recipe(
        name="libqgemm",
        sources="gpu_kernels/**/*.cu",
        flags=[
            *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Igpu_kernels"),
            *("-gencode", "arch=compute_90a,code=sm_90a", "-Xcompiler", "-fPIC"),
            *(["-lineinfo"] if os.environ.get("LINEINFO") == "1" else []),
        ],
        include_flags=["-isystem", str(cutlass)],
        versions=[cuda.version, toolchain.CUTLASS_VERSION],
        link_flags=[*cuda.library_flags, *STATIC_CUDART, f"-Wl,--version-script={EXPORTS}"],
        nvcc=cuda.nvcc,
    )


def operators(paddle: Paddle, cuda: Cuda | None, kernel_library: Path | None) -> Recipe:
    headers = paddle.folder / "include"
    paddle_libraries = [paddle.folder / "base" / "libpaddle.so"]
    for pattern in ("libphi*.so", "libcommon.so"):
        paddle_libraries += sorted((paddle.folder / "libs").glob(pattern))
    library = Recipe(
        name="libqgemm_ops",
        sources="custom_ops/**/*.cc",
        flags=[
            *("-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
            *("-fno-math-errno", "-fno-trapping-math", "-Icustom_ops", "-Igpu_kernels"),
            "-DPADDLE_NO_PYTHON",
        ],
        include_flags=["-isystem", str(headers), f"-ffile-prefix-map={headers}/="],
        versions=[paddle.version],
        # No path to Paddle is kept: its libraries are loaded before ours.
        link_flags=["-pthread", "-ldl", "-Wl,--as-needed", *map(str, paddle_libraries)],
    )
    source = (ROOT / EAGER_ENTRY).read_text()
    if difference := eager_entry.difference(source, headers, paddle_libraries, CXX):
        print(f"eager calls will take Paddle's slower way into an operator, as {difference}")
        library.left_out = (EAGER_ENTRY,)
    if cuda:
        # The CPU wheel reaches a GPU through Paddle's custom-device interface.
        wheel = "-DPADDLE_WITH_CUDA" if paddle.gpu else "-DPADDLE_WITH_CUSTOM_DEVICE"
        library.flags += ["-DQGEMM_WITH_KERNELS", wheel]
        library.include_flags += cuda.include_flags
        library.versions.append(cuda.version)
        library.link_flags += [str(kernel_library), "-Wl,-rpath,$ORIGIN"]
        library.link_flags += [*cuda.library_flags, *STATIC_CUDART]
    return library


def require_paddle() -> Paddle:
    paddle = toolchain.find_paddle()
    if problem := requirements.unusable_paddle(paddle.version if paddle else None):
        raise BuildError(problem)
    assert paddle
    return paddle


def last_build() -> dict[str, Any]:
    """What the tree's libraries were built for; empty if there are none."""
    record = IN_TREE / "build.json"
    return json.loads(record.read_text()) if record.exists() else {}


def require_nvcc_for_gpu_wheel(editable: bool) -> None:
    """pip hides what a build prints, so there a CPU-only build for a GPU must be asked for."""
    if not require_paddle().gpu or toolchain.find_cuda() or os.environ.get("NVCC") == "none":
        return
    if editable and (built := last_build()) and built["paddle_gpu"] and built["cuda"] is None:
        return  # setup_ops.py built it so, and has said so
    raise BuildError(
        "paddlepaddle-gpu is installed, but there is no nvcc to compile the kernels: put that of "
        "CUDA 12.6 or later on PATH, or set NVCC=none for a build that runs on the CPU alone"
    )


def build(destination: Path = IN_TREE) -> None:
    """Puts the libraries, and a record of what they were built for, in `destination`."""
    if shutil.which("make") is None or shutil.which(shlex.split(CXX)[0]) is None:
        raise BuildError(f"the build needs make and {CXX} on PATH")
    paddle, cuda = require_paddle(), toolchain.find_cuda()
    kernel_library = kernels(cuda).build() if cuda else None
    operator_library = operators(paddle, cuda, kernel_library).build()

    destination.mkdir(parents=True, exist_ok=True)
    if kernel_library is None:
        (destination / "libqgemm.so").unlink(missing_ok=True)
    for library in filter(None, (kernel_library, operator_library)):
        _write_if_changed(destination / library.name, library.read_bytes())
    record = {
        "paddle": paddle.version,
        "paddle_gpu": paddle.gpu,
        "cuda": cuda.version if cuda else None,
        "cutlass": toolchain.CUTLASS_VERSION if cuda else None,
    }
    _write_if_changed(destination / "build.json", json.dumps(record).encode())
    kind = (
        f"with CUDA {cuda.version}" if cuda else "CPU-only (no nvcc): GPU tensors will be refused"
    )
    print(f"paddle-qgemm is built for Paddle {paddle.version}, {kind}")


def _jobs() -> int:
    """One for each core, as far as memory allows: nvcc takes about 1 GB."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // (2 << 30)))


def _for_make(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _write_if_changed(path: Path, content: bytes) -> None:
    """Replaces the file whole, since a running process may have the old one mapped."""
    if path.exists() and path.read_bytes() == content:
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)
