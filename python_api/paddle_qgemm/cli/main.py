"""The `paddle-qgemm` command, put together from its subcommands."""

import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .. import __version__
from .bench import bench
from .check import check
from .convert import convert
from .evaluate import evaluate
from .inspect import inspect
from .record import record
from .terminal import printable, say


class _OneLineErrors(TyperGroup):
    """Bad input and failed reads or writes are the user's to fix: no traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: say("warning", message)
                return super().invoke(ctx)
        except BrokenPipeError:  # a reader such as `head` has had enough; Typer ends quietly
            raise
        except (ValueError, OSError) as error:
            say("error", error)
        except MemoryError:
            say("error", "out of memory; raise `ulimit -v`, or try fewer --jobs")
        except ImportError as error:  # its lines hold the command that fixes it
            typer.echo("\n".join(map(printable, f"error: {error}".splitlines())), err=True)
        raise typer.Exit(1)


app = typer.Typer(
    cls=_OneLineErrors, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"paddle-qgemm {__version__}")
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Quantized GEMM operators for PaddlePaddle on Hopper GPUs."""


app.command()(convert)
app.command()(inspect)
app.command()(record)
app.command()(evaluate)
app.command()(check)
app.command()(bench)
