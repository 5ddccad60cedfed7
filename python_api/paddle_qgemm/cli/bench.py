"""`paddle-qgemm bench`."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import formats
from ..convert.report import describe_checkpoint
from ..formats.checks import MAX_ROWS, check_shape
from ..formats.tiling import Shape
from ..operators import native
from ..sources.config import Config
from ..storage.manifest import read_manifest
from ..storage.names import some
from .convert import FormatName
from .measure.folder import TimedLayer, dtype_of, read_rank, top_k_of
from .reports import AsJson, dimensions, largest_rank_line, uneven_warning
from .terminal import printable, say

_MAX_VALUES = 1 << 34  # of an operand, which is also held in the host's memory
_MAX_TOKENS = 1 << 17
_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
_BALANCE_KEYS = ("largest_rank", "largest_rank_bytes", "uneven_cost", "most_uneven")
_SHAPE_LINE = "{:<10} {:>17}{:>7}{:>11}{:>10}{:>9}{:>9}"
_SPECS = {"us": ".1f", "share_of_limit": ".0%", "host_us": ".1f", "error": ".4f"}


def bench(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="FOLDER | SHAPE...",
            help="A converted folder; or weights as NxK, or as ExNxK for experts: 32x4096x7168.",
        ),
    ],
    rows: Annotated[
        list[int] | None,
        typer.Option(
            "--tokens",
            "--rows",
            min=1,
            help="For a folder, 1 to 4,096 by default. For shapes, the mean rows of each expert: "
            "4, 64 and 512 by default.",
        ),
    ] = None,
    format: Annotated[
        list[FormatName] | None, typer.Option(help="For shapes. Default: all.")
    ] = None,
    rank: Annotated[int | None, typer.Option(help="Of a folder. Default: the largest.")] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Experts for each token. Default: the config's.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show a folder's layers and its ranks' sizes.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check and time a folder's layers and blocks, or matmul on shapes, in a CUDA graph.

    The limit is the time that an H100 needs for the bytes or the arithmetic, whichever is longer.
    Host is how long an eager call holds the CPU. Without a GPU, the CPU path is timed.
    --tokens and --format may be repeated.
    """
    if len(targets) == 1 and not _is_shape(targets[0]) and Path(targets[0]).exists():
        if format:
            raise ValueError("--format is for shapes; a folder's layers have their own")
        _bench_folder(Path(targets[0]), rows or list(_TOKENS), rank, top_k, dry_run, as_json)
        return
    row_counts = rows or [4, 64, 512]
    shapes = [_parse_shape(target, max(row_counts)) for target in targets]
    if dry_run or top_k or rank is not None:
        raise ValueError("--rank, --top-k and --dry-run are for a folder")
    names = [each.value for each in format] if format else list(formats.NAMES)
    _bench_shapes(shapes, row_counts, names, as_json)


def _bench_shapes(shapes: list[Shape], rows: list[int], names: list[str], as_json: bool) -> None:
    device = _device()
    from .measure.gemm import measure

    if not as_json:
        headers = "Format", "Weight", "Rows", "us", "Of limit", "Host us", "Error"
        typer.echo(f"Device: {device}\n{_SHAPE_LINE.format(*headers)}")
    results = []
    with _measuring():
        for shape, name in itertools.product(shapes, names):
            for result in measure(name, shape, rows):
                results.append(result)
                if not as_json:
                    cells = name, dimensions(shape), result["rows"], *_figures(result)
                    typer.echo(_SHAPE_LINE.format(*cells))
    if as_json:
        typer.echo(json.dumps({"device": device, "results": results}, indent=2))


def _bench_folder(
    folder: Path,
    tokens: list[int],
    rank: int | None,
    top_k: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    if max(tokens) > _MAX_TOKENS:
        raise ValueError(f"--tokens must be at most {_MAX_TOKENS:,}; got {max(tokens):,}")
    manifest, whole = read_manifest(folder), describe_checkpoint(folder, verify=False)
    rank = whole["largest_rank"] if rank is None else rank
    own = read_rank(folder, manifest, rank)
    report = {"rank": rank, "ranks": manifest.ranks, **{key: whole[key] for key in _BALANCE_KEYS}}
    report["layers"] = [layer.describe() for layer in own.layers]
    if warning := uneven_warning(whole):
        say("warning", warning)
    if own.left_out:
        say("warning", f"not timed: {some(own.left_out)}: {own.left_out[min(own.left_out)]}")
    if not own.layers:
        raise ValueError(f"{folder} has no packed layer or block to time")
    show = (lambda line: None) if as_json else typer.echo
    show(f"{largest_rank_line(whole)} These are the layers of rank {rank}.")
    if dry_run:
        for layer in own.layers:
            show(_heading(layer))
    else:
        config = Config.read(folder / "config.json").of_text_model()
        top_k = top_k or (top_k_of(config) if any(each.is_block for each in own.layers) else 1)
        report["device"] = _device()
        show(f"Device: {report['device']}")
        report |= _time_layers(own.layers, tokens, top_k, dtype_of(config), show)
    if as_json:
        typer.echo(json.dumps(report, indent=2))


def _time_layers(
    layers: list[TimedLayer], tokens: list[int], top_k: int, dtype: str, show: Callable[[str], None]
) -> dict[str, Any]:
    from .measure.layers import measure

    line, results, tokens = "{:>8}{:>12}{:>10}{:>9}".format, [], list(dict.fromkeys(tokens))
    with _measuring():
        for layer in layers:
            show(f"\n{_heading(layer)}\n{line('Tokens', 'us', 'Of limit', 'Error')}")
            for result in measure(layer, tokens, top_k, dtype):
                results.append(result)
                show(line(result["tokens"], *_figures(result)))
    totals = [_total([each for each in results if each["tokens"] == count]) for count in tokens]
    show(f"\nAll of these, in one step\n{line('Tokens', 'us', 'Of limit', '')}".rstrip())
    for total in totals:
        show(line(total["tokens"], *_figures(total), "").rstrip())
    return {"results": results, "totals": totals}


def _total(results: list[dict[str, Any]]) -> dict[str, Any]:
    us = sum(each["count"] * each["us"] for each in results)
    limit = sum(each["count"] * each["us"] * (each["share_of_limit"] or 0) for each in results)
    return {"tokens": results[0]["tokens"], "us": us, "share_of_limit": limit / us or None}


def _device() -> str:
    native.load()
    import paddle

    return paddle.get_device()


@contextmanager
def _measuring() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, RuntimeError, MemoryError) as error:  # wrong result, GPU or size
        say("error", str(error))
        raise typer.Exit(1) from None


def _is_shape(text: str) -> bool:
    return re.fullmatch(r"(\d+x){1,2}\d+", text.lower()) is not None


def _parse_shape(text: str, rows_per_expert: int) -> Shape:
    if not _is_shape(text):
        raise ValueError(
            f"give one folder that exists, or shapes as NxK or ExNxK, like 4096x7168; got {text!r}"
        )
    shape = tuple(map(int, text.lower().split("x")))
    check_shape("the weight", shape)
    rows = rows_per_expert * math.prod(shape[:-2])
    if rows > MAX_ROWS or max(math.prod(shape), rows * max(shape[-2:])) > _MAX_VALUES:
        raise ValueError(
            f"{text} with --rows {rows_per_expert} is too large: "
            "the limits are 2^26 rows in all and 2^34 values in an operand"
        )
    return shape


def _heading(layer: TimedLayer) -> str:
    facts = layer.describe()
    kind = "block of ExHxI" if layer.is_block else "linear layer of NxK"
    shape = dimensions(facts["shape"])
    return f"{layer.count} x {printable(layer.name)}: {facts['format']} {kind} = {shape}"


def _figures(result: dict[str, Any]) -> list[str]:
    present = [key for key in _SPECS if key in result]
    return ["-" if result[key] is None else f"{result[key]:{_SPECS[key]}}" for key in present]
