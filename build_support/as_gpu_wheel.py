"""Compiles and links the operators as for paddlepaddle-gpu, against the CPU wheel's headers.

It shows that this build compiles. The result is not installed, and cannot be run.
"""

import dataclasses
import sys

from . import libraries, toolchain

if __name__ == "__main__":
    cuda = toolchain.find_cuda() or sys.exit("error: this check needs nvcc")
    paddle = dataclasses.replace(libraries.require_paddle(), gpu=True)
    libraries.operators(paddle, cuda, libraries.kernels(cuda).build()).build()
    print("the operators compile with -DPADDLE_WITH_CUDA")
