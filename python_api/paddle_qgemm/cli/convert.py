"""`paddle-qgemm convert`."""

from contextlib import nullcontext
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from rich import progress
from rich.console import Console

from .. import formats
from ..convert import report, run
from ..convert.model.orientation import LAYOUTS
from ..convert.plan import Options, Plan, make_plan
from ..convert.sources.source import open_source
from ..storage.destination import check_free
from ..storage.selection import Selection
from .reports import AsJson, print_checkpoint, print_plan

Format = Enum("Format", {name: name for name in formats.NAMES})  # type: ignore[misc]
Layout = Enum("Layout", {name: name for name in LAYOUTS})  # type: ignore[misc]
Pruning = Enum("Pruning", {"magnitude": "magnitude"})


def convert(
    source: Annotated[
        str, typer.Argument(help="A folder, a .safetensors or .pdparams file, or a hub name.")
    ],
    dest: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[Format, typer.Option(help="The format of the packed weights.")],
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
    requantize: Annotated[
        bool, typer.Option("--requantize", help="Round weights of another format a second time.")
    ] = False,
    layout: Annotated[
        Layout | None,
        typer.Option(help="How the source's weights lie: nk as in PyTorch, kn as in Paddle."),
    ] = None,
    tensor_parallel: Annotated[int, typer.Option(min=1, help="Ranks that split channels.")] = 1,
    expert_parallel: Annotated[int, typer.Option(min=1, help="Ranks that split experts.")] = 1,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Worker processes. Default: all cores.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the weights in an existing DEST.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Convert a checkpoint to packed weights. Run it again to resume."""
    options = Options(
        Selection(format.value, include or (), exclude or (), _parse_rules(layer_format or [])),
        prune.value if prune else None,
        requantize,
        layout.value if layout else None,
        tensor_parallel,
        expert_parallel,
    )
    if not dry_run:
        check_free(dest, force, "--force")  # before a download that may take hours
    plan = make_plan(open_source(source), options)
    for note in plan.notes:
        typer.echo(f"warning: {note}", err=True)
    if dry_run:
        print_plan(report.describe_plan(plan), as_json)
    else:
        _execute_with_progress(plan, dest, force, jobs)
        print_checkpoint(report.describe_checkpoint(dest), as_json)


def _parse_rules(rules: list[str]) -> dict[str, str]:
    layer_formats: dict[str, str] = {}
    for rule in rules:
        pattern, _, format = rule.rpartition("=")
        if not pattern:
            raise ValueError(f"--layer-format must be like experts=w4a8; got {rule!r}")
        layer_formats.setdefault(pattern, format)
    return layer_formats


def _execute_with_progress(plan: Plan, dest: Path, force: bool, jobs: int | None) -> None:
    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=sum(batch.nbytes for batch in plan.batches))
    with bar if console.is_terminal else nullcontext():
        run.execute(plan, dest, force, jobs, lambda done: bar.advance(task, done))
