"""`paddle-qgemm inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from ..convert.report import describe_checkpoint
from .reports import AsJson, print_checkpoint


def inspect(
    dest: Annotated[Path, typer.Argument(help="A folder that convert or pq.save wrote.")],
    as_json: AsJson = False,
) -> None:
    """Show a converted checkpoint's formats, size and largest errors."""
    print_checkpoint(describe_checkpoint(dest), as_json)
