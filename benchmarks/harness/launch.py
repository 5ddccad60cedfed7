"""Calls the C interface on PyTorch's tensors and stream."""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from build_support.c_interface import Library, dtype_code, enumerator, structure

from .isolation import in_a_child
from .results import OURS
from .weights import Packed

STRIDED = ("fp8", "block_fp8")  # the formats whose scales are found by their strides


@functools.cache
def our_library() -> Library:
    return Library()


def add_library_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--library",
        action="append",
        default=[],
        type=lambda path: Library(Path(path)),
        metavar="PATH",
        help="also time this build of libqgemm.so; may be repeated",
    )


def name_of(library: Library) -> str:
    """The name under which another build competes."""
    return f"{OURS} @{library.path}"


def _name_of_gpu() -> str:
    return torch.cuda.get_device_name()


def use_the_gpu() -> str:
    """Makes it the default device and returns its name, while this process may still fork."""
    torch.set_default_device("cuda")
    return in_a_child(_name_of_gpu)


def raise_if_the_gpu_faulted(suspect: str) -> None:
    """Nothing more can run in a process after that."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as fault:
        raise SystemExit(f"{suspect}: {fault!s:.300}") from None


def multiprocessors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def scales(view: Tensor) -> Any:
    """The qgemm_scales of an [experts, rows, K blocks] view, whose axes of length 1 broadcast."""
    expert, row, block = (view.stride(axis) if view.shape[axis] > 1 else 0 for axis in range(3))
    return structure(
        "scales", data=view.data_ptr(), expert_stride=expert, row_stride=row, block_stride=block
    )


def weight_members(format: str, weights: Packed) -> dict[str, Any]:
    """The members that qgemm_matmul_args and qgemm_projection have in common."""
    data, scale = weights["data"], weights["scale"]
    view = scale[..., None] if format == "fp8" else scale
    return {
        "format": enumerator(format),
        "w": data.data_ptr(),
        "w_pitch": data.shape[-1],
        "w_meta": weights["meta"].data_ptr() if "meta" in weights else None,
        "w_scale": scales(view) if format in STRIDED else structure("scales", data=view.data_ptr()),
        "w_scale_dtype": dtype_code(scale.dtype),
    }


class Launch:
    """Enqueues a C call on the current stream. It holds the tensors that `args` points into."""

    def __init__(
        self, library: Library, function: str, args: Any, held: object, plan: Any = None
    ) -> None:
        self.library, self._function, self.args, self._held = library, function, args, held
        self.plan = plan

    def __call__(self) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        if self.plan is None:
            self.library.call(self._function, self.args, stream)
        else:
            self.library.call(f"{self._function}_planned", self.args, self.plan, stream)
