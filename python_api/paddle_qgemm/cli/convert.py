"""`paddle-qgemm convert`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from .. import formats
from ..calibration.tuning import STEPS
from ..convert import report, run
from ..convert.calibrated.devices import find_gpus
from ..convert.calibrated.layers import Calibration
from ..convert.plan import Options, make_plan
from ..sources.source import open_source
from ..storage.destination import check_free
from ..storage.manifest import LAYOUTS
from ..storage.names import ORDERS
from ..storage.selection import OWN, Selection
from .interrupts import advising
from .progress import showing_progress
from .reports import AsJson, print_checkpoint, print_plan
from .terminal import say

FormatName = Enum("FormatName", {name: name for name in formats.NAMES})  # type: ignore[misc]
Layout = Enum("Layout", {name: name for name in LAYOUTS})  # type: ignore[misc]
Order = Enum("Order", {name: name for name in ORDERS})  # type: ignore[misc]
Pruning = Enum("Pruning", {"magnitude": "magnitude", "calibrated": "calibrated"})


def convert(
    source: Annotated[
        str, typer.Argument(help="A folder, a .safetensors or .pdparams file, or a hub name.")
    ],
    dest: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[
        FormatName | None,
        typer.Option(help="Of the packed weights. A quantized source keeps its own by default."),
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Pack only these layers.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Copy these layers unchanged.")
    ] = None,
    layer_format: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN=FORMAT", help="Give these layers another format."),
    ] = None,
    prune: Annotated[
        Pruning | None, typer.Option(help="Prune dense weights to 2:4. Costs much quality.")
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="A recording, to solve int4 weights and pruning on."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=10_000,
            help=f"The most gradient steps for a pruned expert. Default: {STEPS}.",
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(help="Keep in 8 bits a solved layer whose output error is larger, as 0.1."),
    ] = None,
    device: Annotated[
        str,
        typer.Option(
            metavar="cpu|gpu|gpu:0,1",
            help="Where to calibrate: each GPU gets a worker. Needs CuPy.",
        ),
    ] = "cpu",
    requantize: Annotated[
        bool, typer.Option("--requantize", help="Round weights of another format a second time.")
    ] = False,
    layout: Annotated[
        Layout | None,
        typer.Option(help="Where the source does not show it: nk as in PyTorch, kn as in Paddle."),
    ] = None,
    qkv_order: Annotated[
        Order | None,
        typer.Option(
            help="A fused qkv holds all of q, k and v in turn, or one KV group after another."
        ),
    ] = None,
    tensor_parallel: Annotated[int, typer.Option(min=1, help="Ranks that split channels.")] = 1,
    expert_parallel: Annotated[int, typer.Option(min=1, help="Ranks that split experts.")] = 1,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1024,
            help="Worker processes. Default: one a core, as memory allows; one to calibrate.",
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Only show each decision and its reason. A hub model is downloaded."
        ),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the weights in an existing DEST.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Convert a checkpoint to packed weights. Run it again to resume.

    \b
    Formats for 16-bit activations:
      w4a16       int4 with zero points, in groups of 128
      w4a16_g64   the same in groups of 64
      w4a16_g32   the same in groups of 32, the most accurate of the three
      w8a16       int8 with zero points, in groups of 128
      nvfp4       FP4 with an FP8 scale for each 16

    \b
    Formats for FP8 activations:
      fp8         FP8 with a scale for each channel; half the size of bf16
      block_fp8   FP8 with a scale for each 128x128 block, as DeepSeek's
      w4a8        int4 in groups of 128; a quarter of the size
      mxfp4       FP4 with a power-of-two scale for each 32, as gpt-oss ships
      sparse_fp8  2:4-sparse FP8; dense weights need --prune

    \b
    A PATTERN is a glob for any run of whole, dot-separated parts of a name:
      q_proj      that projection in every layer
      layers.1    all of layer 1, but not layer 10
      '?_proj'    q_proj, k_proj, v_proj and o_proj
    Embeddings, norms, routers, the output head, vision towers and what a
    quantized source left alone are copied, unless a pattern names them.

    \b
    Examples:
      paddle-qgemm convert AWQ out
      paddle-qgemm convert MODEL out --format fp8 --dry-run
      paddle-qgemm convert MODEL out --format fp8 --exclude layers.0
      paddle-qgemm convert MODEL out --format fp8 --layer-format experts=w4a8
      paddle-qgemm convert MODEL out --format w4a8 --tensor-parallel 4
    """
    options = Options(
        Selection(
            format.value if format else OWN,
            include or (),
            exclude or (),
            _parse_rules(layer_format or []),
        ),
        prune.value if prune else None,
        requantize,
        layout.value if layout else None,
        tensor_parallel,
        expert_parallel,
        qkv_order.value if qkv_order else None,
        _calibration(calibration, steps, max_error, device, prune is Pruning.calibrated),
    )
    if not dry_run:
        check_free(dest, force, "--force")  # before a download that may take hours
    plan = make_plan(open_source(source), options)
    for note in plan.notes:
        say("warning", note)
    if dry_run:
        print_plan(report.describe_plan(plan), as_json)
    else:
        with (
            advising("the conversion resumes if you run it again"),
            showing_progress(plan.nbytes, in_bytes=True) as advance,
        ):
            run.execute(plan, dest, force, jobs, advance)
        print_checkpoint(report.describe_checkpoint(dest, verify=False), as_json)


def _calibration(
    folder: Path | None, steps: int | None, max_error: float | None, device: str, prunes: bool
) -> Calibration | None:
    if steps is not None and not prunes:
        raise ValueError("--steps is for --prune calibrated")
    if max_error is not None and folder is None:
        raise ValueError("--max-error needs --calibration, whose rows it is measured on")
    if max_error is not None and not 0 < max_error < 1:
        raise ValueError(f"--max-error must be between 0 and 1, as 0.1 for 10%; got {max_error}")
    if folder is None:
        if device != "cpu":
            raise ValueError("--device is for --calibration; all other work is done on the CPU")
        return None
    return Calibration(folder, STEPS if steps is None else steps, max_error, find_gpus(device))


def _parse_rules(rules: list[str]) -> dict[str, str]:
    layer_formats: dict[str, str] = {}
    for rule in rules:
        pattern, _, format = rule.rpartition("=")
        if not pattern:
            raise ValueError(f"--layer-format must be like experts=w4a8; got {rule!r}")
        layer_formats.setdefault(pattern, format)
    return layer_formats
