"""The bandwidth of our FP8 quantizers on 256 MB of input, beside SGLang's where it has one.

Our codes and scales must equal PyTorch's bit for bit. The bytes counted are the input, the codes
and the scales; the dynamic per-tensor quantizer reads its input twice, and that counts.
"""

import dataclasses
import math
import sys

import torch
from torch import Tensor

from build_support.c_interface import dtype_code, enumerator, structure

from .harness.contender import PEER_ERROR_BOUND, Call, checked_error
from .harness.launch import Launch, our_library, scales
from .harness.libraries import sgl
from .harness.results import OURS
from .harness.tables import cell, table
from .harness.timing import Rotation, median_us
from .harness.weights import BF16, FP8

INPUT_BYTES = 256 << 20
TARGET_TB_PER_S = 2.5
STATIC_SCALE = 0.011
INPUTS = [(BF16, 7168), (torch.float16, 7168), (torch.float32, 7168), (BF16, 2048), (BF16, 1368)]


@dataclasses.dataclass(frozen=True)
class Mode:
    granularity: str
    column_major: bool = False
    power_of_two: bool = False


MODES = {
    "static tensor": Mode("static_tensor"),
    "dynamic tensor": Mode("per_tensor"),
    "token": Mode("per_token"),
    "block": Mode("per_block"),
    "block, column-major": Mode("per_block", column_major=True),
    "block, power of two": Mode("per_block", power_of_two=True),
}


def spread(scale: Tensor, k: int) -> Tensor:
    return scale if scale.shape[1] == 1 else scale.repeat_interleave(128, 1)[:, :k]


def reference(x: Tensor, mode: Mode) -> tuple[Tensor, Tensor]:
    """Returns the codes as bytes, padded like ours, and the scales as [rows or 1, blocks or 1]."""
    rows, k = x.shape
    if mode.granularity == "per_block":
        amax = torch.nn.functional.pad(x.abs(), (0, -k % 128)).view(rows, -1, 128).amax(2)
    else:
        amax = x.abs().amax(1 if mode.granularity == "per_token" else (0, 1), keepdim=True)
    scale = amax.float() / torch.tensor(448.0)  # by a number, PyTorch multiplies by the inverse
    if mode.granularity == "static_tensor":
        scale.fill_(STATIC_SCALE)
    if mode.power_of_two:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) >> 23 << 23).view(torch.float32)
    codes = (x.float() / spread(scale, k)).clamp(-448, 448).to(FP8).view(torch.uint8)
    return torch.nn.functional.pad(codes, (0, -k % 16)), scale


def outputs_like(codes: Tensor, scale: Tensor, mode: Mode) -> tuple[Tensor, Tensor]:
    """Filled with NaN, which shows what was left unwritten."""
    scale = torch.full_like(
        scale, STATIC_SCALE if mode.granularity == "static_tensor" else math.nan
    )
    return torch.full_like(codes, 0xFF), scale.T.contiguous().T if mode.column_major else scale


def ours(x: Tensor, q: Tensor, scale: Tensor, mode: Mode) -> Launch:
    workspace = torch.empty(enumerator("quantize_workspace"))
    strides = scales(scale[None])
    args = structure(
        "quantize_args",
        granularity=enumerator(mode.granularity),
        power_of_two=mode.power_of_two,
        experts=1,
        capacity=x.shape[0],
        k=x.shape[1],
        x=x.data_ptr(),
        x_dtype=dtype_code(x.dtype),
        q=q.data_ptr(),
        q_pitch=q.shape[1],
        scale=strides.data,
        scale_row_stride=strides.row_stride,
        scale_block_stride=strides.block_stride,
        workspace=workspace.data_ptr(),
    )
    return Launch(our_library(), "quantize", args, (x, q, scale, workspace))


def sglang(x: Tensor, q: Tensor, scale: Tensor, mode: Mode) -> Call:
    def run() -> None:
        if mode.granularity == "per_token":
            sgl().sgl_per_token_quant_fp8(x, q, scale)
        else:
            sgl().sgl_per_token_group_quant_8bit_v2(
                x, q, scale, 128, 1e-10, -448.0, 448.0, False, False, None
            )

    return Call(run, lambda _: q.float() * spread(scale, x.shape[1]))


def measure(x: Tensor, mode: Mode) -> dict[str, float]:
    """Returns TB/s by contender, leaving out one whose result is wrong."""
    codes, scale = reference(x, mode)
    our_codes, our_scale = outputs_like(codes, scale, mode)
    rotations = {OURS: Rotation([ours(x, our_codes, our_scale, mode)])}
    if not (torch.equal(our_codes, codes) and torch.equal(our_scale, scale)):
        wrong = int((our_codes != codes).sum()), int((our_scale != scale).sum())
        print("{} codes and {} scales are wrong:".format(*wrong), mode, file=sys.stderr)
        return {}
    has_peer = mode.granularity in ("per_token", "per_block") and not mode.power_of_two
    if has_peer and x.dtype == BF16 and x.shape[1] % 128 == 0:
        peer_codes, peer_scale = outputs_like(codes, scale, mode)
        peer = sglang(x, peer_codes.view(FP8), peer_scale, mode)
        try:
            checked_error(peer.finish(peer.run()), x.float(), PEER_ERROR_BOUND)
            rotations["sglang"] = Rotation([peer.run])
        except Exception as failure:  # a refusing peer must not hide our figures
            print(f"SGLang failed: {failure!r}", mode, file=sys.stderr)
    moved = x.nbytes * (2 if mode.granularity == "per_tensor" else 1) + codes.nbytes + scale.nbytes
    return {name: moved / us / 1e6 for name, us in median_us(rotations).items()}


def main() -> None:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    columns = {}
    for dtype, k in INPUTS:
        rows = INPUT_BYTES // (k * dtype.itemsize)
        x = (torch.randn(rows, k) * (torch.rand(rows, 1) + 0.5)).to(dtype)
        title = f"{str(dtype).removeprefix('torch.')}, K {k}"
        columns[title] = [measure(x, mode) for mode in MODES.values()]

    def entry(rates: dict[str, float]) -> str:
        peer = f" ({rates['sglang']:.2f})" if "sglang" in rates else ""
        return cell(rates.get(OURS), ".2f") + peer

    print(f"TB/s on {torch.cuda.get_device_name()}; SGLang's in brackets.\n")
    lines = zip(MODES, *(map(entry, column) for column in columns.values()), strict=True)
    print(table(["Scales", *columns], lines))
    rates = [each.get(OURS) for column in columns.values() for each in column]
    if None in rates:
        sys.exit("our quantizers gave wrong results")
    print(f"\nThe lowest is {min(filter(None, rates)):.2f}; the target is {TARGET_TB_PER_S}.")


if __name__ == "__main__":
    main()
