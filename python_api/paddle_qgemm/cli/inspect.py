"""`paddle-qgemm inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from ..convert.report import describe_checkpoint
from .reports import AsJson, print_checkpoint


def inspect(
    dest: Annotated[Path, typer.Argument(help="A folder that convert or pq.save wrote.")],
    every_layer: Annotated[
        bool, typer.Option("--all", help="List every layer, with its format and method.")
    ] = False,
    verify: Annotated[bool, typer.Option(help="Read all the data and check its checksums.")] = True,
    as_json: AsJson = False,
) -> None:
    """Check that a converted checkpoint is whole; show its formats, size and largest errors.

    \b
    Examples:
      paddle-qgemm inspect model-fp8
      paddle-qgemm inspect model-fp8 --all --no-verify
    """
    print_checkpoint(describe_checkpoint(dest, verify), as_json, every_layer)
