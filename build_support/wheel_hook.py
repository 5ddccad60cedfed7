"""Compiles the libraries when pip builds a wheel or makes an editable install."""

import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Hatchling loads this file by its path, outside any package.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from build_support import libraries, requirements, toolchain


class BuildLibraries(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """With no Paddle installed, build for the one that the `cpu` extra brings."""
        needed = [] if toolchain.find_paddle() else requirements.paddle_wheel(gpu=False)
        if toolchain.find_cuda() and not toolchain.find_cutlass():
            needed.append(toolchain.CUTLASS_REQUIREMENT)
        return needed

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        libraries.require_nvcc_for_gpu_wheel(editable=version == "editable")
        if version == "editable":
            libraries.build()
            return
        self._staging = tempfile.TemporaryDirectory()
        libraries.build(Path(self._staging.name))
        build_data["force_include"][self._staging.name] = "paddle_qgemm/_lib"
        # The libraries use only Python's stable ABI, so one wheel serves every Python.
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
        build_data["pure_python"] = False
