"""`paddle-qgemm check`."""

import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__, formats
from ..operators import native
from .terminal import printable


def check(
    folder: Annotated[
        Path | None, typer.Argument(help="A model: say whether FastDeploy will serve it. No GPU.")
    ] = None,
    tensor_parallel: Annotated[int, typer.Option(min=1, help="Its --tensor-parallel-size.")] = 1,
    expert_parallel: Annotated[
        int, typer.Option(min=1, help="All its ranks, with --enable-expert-parallel.")
    ] = 1,
    quantization: Annotated[str | None, typer.Option(help="Its --quantization.")] = None,
    device: Annotated[
        str | None, typer.Option(help="A Paddle device, such as gpu:1. Default: the current one.")
    ] = None,
) -> None:
    """Check every format, block and graph on the device; or whether FastDeploy takes a model."""
    if folder is None and (tensor_parallel, expert_parallel, quantization) != (1, 1, None):
        raise ValueError("--tensor-parallel, --expert-parallel and --quantization need a FOLDER")
    if folder is not None and device is not None:
        raise ValueError("--device checks the kernels, so it cannot go with a FOLDER")
    _show("paddle-qgemm", __version__)
    _show("Python", platform.python_version())
    native.load()
    if folder is None:
        _check_kernels(device)
    else:
        _check_serving(folder, quantization, tensor_parallel, expert_parallel)


def _check_serving(folder: Path, quantization: str | None, tensor: int, expert: int) -> None:
    from ..engines.fastdeploy import dry_run

    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} has no config.json, which FastDeploy needs")
    if expert > 1 and expert % tensor:
        raise ValueError("--expert-parallel counts all ranks, so --tensor-parallel must divide it")
    is_named = dry_run.is_named()
    with dry_run.imported() as version:
        _show("FastDeploy", version)
        unnamed = "FAILED: FastDeploy will not load the plug-in; export FD_PLUGINS=qgemm"
        _show("FD_PLUGINS", "ok" if is_named else unnamed)
        try:
            lines = dry_run.check(folder, quantization, tensor, expert)
        except Exception as error:  # FastDeploy refuses with assertions, among others
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            _show("Model", f"FAILED: {kind}{' '.join(str(error).split())}")
            raise typer.Exit(1) from None
    _show("Model", f"ok on {max(tensor, expert)} rank(s); the weights' values were not checked")
    for line in lines:
        _show("", line)
    if not is_named:
        raise typer.Exit(1)


def _check_kernels(device: str | None) -> None:
    _show_installation(device)

    from . import selftest
    from .measure.timing import on_gpu

    checks: dict[str, Callable[[], None]] = {
        f"quantize, {granularity}": partial(selftest.check_quantizer, granularity)
        for granularity in selftest.GRANULARITIES
    } | {
        f"{name}, {grouping}": partial(selftest.check_matmul, name, grouping)
        for name in formats.NAMES
        for grouping in selftest.GROUPINGS
    }
    checks |= {f"{name}, MoE block": partial(selftest.check_block, name) for name in formats.NAMES}
    checks["static graph"] = selftest.check_static_graph
    if on_gpu():
        for name in formats.NAMES:
            checks[f"{name}, packing"] = partial(selftest.check_packing, name)
        # It comes last, as a broken capture spoils a stream.
        checks["CUDA graph"] = selftest.check_cuda_graph
    failures = 0
    typer.echo()
    for label, run in checks.items():
        try:
            run()
            _show(label, "ok")
        except (ArithmeticError, RuntimeError, OSError, ValueError) as error:
            failures += 1
            _show(label, f"FAILED: {' '.join(str(error).split())}")
    typer.echo(f"\n{len(checks) - failures} of {len(checks)} checks passed.")
    if failures:
        raise typer.Exit(1)


def _show_installation(device: str | None) -> None:
    import paddle

    from ..operators import devices

    if device is not None:
        try:
            paddle.set_device(device)
        except ValueError as error:
            raise ValueError(f"--device {device} is not available: {error}") from None
    cuda, build = paddle.version.cuda_version, native.build_info()
    _show("Paddle", f"{paddle.__version__}, {'CPU' if cuda == 'False' else f'CUDA {cuda}'} wheel")
    kernels = f"sm_90a, CUDA {build['cuda']}, CUTLASS {build['cutlass']}"
    _show("Build", kernels if build["cuda"] else "CPU only (built without nvcc)")
    if not native.has_eager_entry():
        _show("Eager calls", "through the registered operators, which is slower")
    driver = devices.driver_cuda_version()
    _show("Driver", f"supports CUDA up to {driver}" if driver else "no NVIDIA driver")
    description = paddle.get_device()
    if description.startswith("gpu"):
        gpu = paddle.device.cuda.get_device_properties()
        description += f", {gpu.name}, sm_{gpu.major}{gpu.minor}"
    elif description == "cpu":
        description += " (no GPU kernel or CUDA graph is checked)"
    _show("Device", description)


def _show(label: str, text: str) -> None:
    typer.echo(f"{label:<25} {printable(text)}")
