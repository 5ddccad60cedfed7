"""Printing the converter's reports."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from ..convert.report import Report
from ..storage.names import without_numbers
from .terminal import printable

_WORST_SHOWN = 8
_TOLERATED_COST = 0.1  # of uneven shards

AsJson = Annotated[bool, typer.Option("--json", help="Print the full report as JSON.")]


def print_plan(report: Report, as_json: bool) -> None:
    """Layers that differ only in their number share a line."""
    lines: Counter[tuple[str, ...]] = Counter()
    for item in (*report["weights"], *report["copied"]):
        action = f"{item['action']} to {item['format']}" if "action" in item else "copy"
        name = without_numbers(item["name"])
        lines[name, dimensions(item["shape"]), action, item["reason"]] += 1
    rows = [(name, str(count), *cells) for (name, *cells), count in lines.items()]
    _print(report, as_json, ("Count", "Shape", "Action", "Reason"), rows)
    for draft in _drafts(report, as_json):
        print_plan(draft, as_json)


def print_checkpoint(report: Report, as_json: bool, every_layer: bool = False) -> None:
    """Show every tensor in order, or else the packed weights with the largest error."""
    weights = report["weights"]
    is_calibrated = any("output_error" in weight for weight in weights)
    if not every_layer:
        key = "output_error" if is_calibrated else "error"
        weights = sorted(weights, key=lambda weight: -(weight.get(key) or 0))[:_WORST_SHOWN]
    rows = [
        (
            weight["name"],
            weight["format"],
            dimensions(weight["shape"]),
            weight["method"] or "unknown",
            "unknown" if weight["error"] is None else f"{weight['error']:.2%}",
            f"{weight['output_error']:.2%}" if "output_error" in weight else "",
        )
        for weight in weights
    ]
    for tensor in report["copied"] if every_layer else ():
        rows.append((tensor["name"], tensor["dtype"], dimensions(tensor["shape"]), "copy", "", ""))
    errors: tuple[str, ...] = ("Error" if every_layer else "Largest error",)
    if is_calibrated:
        errors = "Error", "Output error" if every_layer else "Largest output error"
    headers = "Format", "Shape", "Method", *errors
    _print(report, as_json, headers, [row[: 1 + len(headers)] for row in rows])
    for draft in _drafts(report, as_json):
        print_checkpoint(draft, as_json, every_layer)


def _drafts(report: Report, as_json: bool) -> Iterator[Report]:
    """Print a heading for each draft model, and yield its report. JSON has held them already."""
    for name, draft in () if as_json else report["drafts"].items():
        typer.echo(f"\nThe draft model in {name}/:")
        yield draft


def _print(
    report: Report, as_json: bool, headers: tuple[str, ...], rows: Sequence[tuple[str, ...]]
) -> None:
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    columns = (Column(header, no_wrap=header != "Reason") for header in headers)
    table = Table(Column("Layer", overflow="fold"), *columns, box=None, pad_edge=False)
    for cells in rows:
        table.add_row(*map(printable, cells))
    # Names are the user's text, and a file or a pipe has no width to fold them to.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(table, "", *_totals(report), sep="\n")


def _totals(report: Report) -> list[str]:
    counts = Counter(weight["format"] for weight in report["weights"])
    packed = ", ".join(f"{count} in {format}" for format, count in counts.items()) or "none"
    before, after = report["bytes_before"], report["bytes_after"]
    size = f"{decimal(before)} before, {decimal(after)} after" if before else decimal(after)
    unchecked = ", with no checksums" if report.get("checksums") is False else ""
    refused = [w["refused_error"] for w in report["weights"] if w.get("refused_error")]
    spared = ""
    if refused:
        spared = f" Kept in 8 bits by --max-error: {len(refused)}, with up to {max(refused):.2%}."
    return [
        f"Packed weights: {packed}. Other tensors: {len(report['copied'])}.{spared}",
        *_rounded_groups(report),
        f"Ranks: {report['tensor_parallel']} tensor-parallel x "
        f"{report['expert_parallel']} expert-parallel. "
        f"Format version {report['version']}{unchecked}.",
        f"Size: {size}.",
        *_balance(report),
    ]


def largest_rank_line(report: Report) -> str:
    ranks = report["tensor_parallel"] * report["expert_parallel"]
    size = decimal(report["largest_rank_bytes"])
    return f"Largest rank: {size}, on rank {report['largest_rank']} of {ranks}."


def uneven_warning(report: Report) -> str | None:
    if report["uneven_cost"] <= _TOLERATED_COST:
        return None
    return (
        f"uneven shards cost {report['uneven_cost']:.0%}: every layer waits for the rank with "
        f"most of its weights, above all in {report['most_uneven']}; another --tensor-parallel "
        "or --expert-parallel may divide them evenly"
    )


def _balance(report: Report) -> list[str]:
    if report["tensor_parallel"] * report["expert_parallel"] == 1:
        return []
    warning = uneven_warning(report)
    return [largest_rank_line(report), *([f"Warning: {printable(warning)}."] if warning else [])]


def _rounded_groups(report: Report) -> list[str]:
    counts = [count for weight in report["weights"] if (count := weight.get("rounded_groups"))]
    if not counts:
        return []
    return [
        "MXFP4 groups rounded, for lying below the 15 exponents of their channel: "
        f"{sum(counts):,}, in {len(counts)} of the weights."
    ]


def dimensions(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
