"""What `record` and `evaluate` share: their options and errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from .convert import Layout, Order

MAX_TOKENS = 1 << 22

WindowSize = Annotated[
    int | None, typer.Option(min=2, help="Tokens that the model sees at once. Default: 512.")
]
Device = Annotated[
    str, typer.Option(metavar="cpu|gpu|gpu:1", help="Where PyTorch runs the model, in float32.")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that the model brings.")
]
GivenLayout = Annotated[Layout | None, typer.Option("--layout", help="As for convert.")]
GivenOrder = Annotated[Order | None, typer.Option("--qkv-order", help="As for convert.")]


def tokens_option(how: str, usual: int) -> Any:
    return typer.Option(min=2, max=MAX_TOKENS, help=f"How many to {how}. Default: {usual}.")


@contextmanager
def memory_errors() -> Iterator[None]:
    """PyTorch reports a lack of memory as a RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):
            raise
        raise OSError(
            "out of memory: the device must hold one layer and the embeddings in float32, beside "
            "the tokens; try fewer --tokens, a smaller --window or another --device"
        ) from None
