"""Quantized GEMM operators for PaddlePaddle on Hopper GPUs.

__init__.pyi lists the public names. Each is imported on first use, so that converting a checkpoint
never loads Paddle.
"""

from importlib import import_module

import lazy_loader

__version__ = "0.3.0"

_import_name, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "compat"]


def __getattr__(name: str) -> object:
    if name in __all__ and name != "Shard":
        # Before the name's module imports Paddle, since this error says how to get the right one.
        import_module(".operators.native", __name__).load()
    return _import_name(name)
