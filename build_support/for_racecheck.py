"""Builds the kernels with every lane arriving at its barriers, so that racecheck can follow."""

import shutil
import sys

from . import libraries, toolchain

LIBRARY = libraries.ROOT / "build" / "libqgemm_racecheck.so"


def main() -> None:
    kernels = libraries.kernels(toolchain.find_cuda() or sys.exit("error: this build needs nvcc"))
    kernels.flags.append("-DQGEMM_RACECHECK")
    shutil.copy(kernels.build(), LIBRARY)


if __name__ == "__main__":
    main()
