"""Other libraries' calls on our kernels: fastdeploy, sglang, flashinfer and deep_gemm.

Each function takes Paddle tensors in its namesake's order, names and layouts: see docs/peers.md.
"""

from ..operators import native

native.load()  # before the modules import Paddle: its error says how to get the right one

from . import deep_gemm, fastdeploy, flashinfer, sglang  # noqa: E402

__all__ = ["deep_gemm", "fastdeploy", "flashinfer", "sglang"]
