"""The `paddle-qgemm` command: one module a subcommand. Only those that need Paddle import it."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Import `app` on first use: the benchmarks import `measure` where there is no Typer."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .main import app

    return app
