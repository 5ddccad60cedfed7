"""`paddle-qgemm bench`."""

import itertools
import json
import math
import re
from typing import Annotated, Any

import typer

from .. import formats
from ..formats.checks import MAX_ROWS, check_shape
from ..formats.tiling import Shape
from ..operators import native
from .convert import Format
from .reports import AsJson

_MAX_VALUES = 1 << 34  # of an operand, which is also held in the host's memory
_LINE = "{:<10} {:>17}{:>7}{:>11}{:>10}{:>9}{:>9}"


def bench(
    shapes: Annotated[
        list[str], typer.Argument(help="Weights as NxK, or as ExNxK for experts: 32x4096x7168.")
    ],
    rows: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Tokens; for experts, the mean of each. Default: 4, 64, 512."),
    ] = None,
    format: Annotated[list[Format] | None, typer.Option(help="Default: all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check and time matmul on random data, in a CUDA graph. Options may be repeated.

    The limit is the time that an H100 needs for the bytes or the arithmetic, whichever is longer.
    Host is how long an eager call holds the CPU. Without a GPU, the CPU path is timed.
    """
    row_counts = rows or [4, 64, 512]
    weights = [_parse_shape(shape, max(row_counts)) for shape in shapes]
    names = [each.value for each in format] if format else formats.NAMES

    native.load()
    import paddle

    from .measure.gemm import measure

    if not as_json:
        typer.echo(f"Device: {paddle.get_device()}")
        typer.echo(_LINE.format("Format", "Weight", "Rows", "us", "Of limit", "Host us", "Error"))
    results = []
    try:
        for shape, name in itertools.product(weights, names):
            for result in measure(name, shape, row_counts):
                results.append(result)
                if not as_json:
                    typer.echo(_line(result))
    except (ArithmeticError, RuntimeError, MemoryError) as error:  # wrong result, GPU or size
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps({"device": paddle.get_device(), "results": results}, indent=2))


def _parse_shape(text: str, rows_per_expert: int) -> Shape:
    if not re.fullmatch(r"(\d+x){1,2}\d+", text.lower()):
        raise ValueError(f"a shape must be NxK or ExNxK, like 4096x7168; got {text!r}")
    shape = tuple(map(int, text.lower().split("x")))
    check_shape("the weight", shape)
    rows = rows_per_expert * math.prod(shape[:-2])
    if rows > MAX_ROWS or max(math.prod(shape), rows * max(shape[-2:])) > _MAX_VALUES:
        raise ValueError(
            f"{text} with --rows {rows_per_expert} is too large: "
            "the limits are 2^26 rows in all and 2^34 values in an operand"
        )
    return shape


def _line(result: dict[str, Any]) -> str:
    specs = {"us": ".1f", "share_of_limit": ".0%", "host_us": ".1f", "error": ".4f"}
    figures = ("-" if result[key] is None else f"{result[key]:{specs[key]}}" for key in specs)
    shape = "x".join(map(str, result["shape"]))
    return _LINE.format(result["format"], shape, result["rows"], *figures)
