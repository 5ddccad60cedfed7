"""Builds the plug-in that gives Paddle's CPU wheel a CUDA device, for the GPU tests."""

import shutil
import sys

from . import libraries, toolchain

FOLDER = libraries.ROOT / "build" / "plugin"  # Paddle loads every library in $CUSTOM_DEVICE_ROOT


def main() -> None:
    cuda = toolchain.find_cuda() or sys.exit("error: this build needs nvcc")
    paddle = libraries.require_paddle()
    plugin = libraries.Recipe(
        name="libcuda_plugin",
        sources="unittests/support/cuda_plugin.cc",
        flags=["-std=c++17", "-O2", "-fPIC", "-Wall", "-Wextra"],
        include_flags=["-isystem", str(paddle.folder / "include"), *cuda.include_flags],
        versions=[paddle.version, cuda.version],
        link_flags=[*cuda.library_flags, *libraries.STATIC_CUDART],
    )
    FOLDER.mkdir(parents=True, exist_ok=True)
    shutil.copy(plugin.build(), FOLDER)
    print(f"for Paddle to load the plug-in, set CUSTOM_DEVICE_ROOT to {FOLDER}")


if __name__ == "__main__":
    main()
